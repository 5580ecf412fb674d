# Trains LeNet-300-100 on Fashion-MNIST from scratch, to 98% sparsity, with the default flags.
# It was chosen on 10,000 of the training images, and then reached 89.3 on the test set.
# The dense model reaches 90.0. See docs/figures.md.
#
#   recipemgr train --recipe lenet-98 --dataset fashion-mnist --arch-key lenet_300_100
#
# Strong weight decay and a rate that stays high let the layers reorganize while they are pruned.
# Each layer has its own target, because a global ranking leaves the first too few weights.

num_epochs: 20
init_lr: 0.025
weight_decay: 0.00055

training_modifiers:
  - !EpochRangeModifier
    start_epoch: 0
    end_epoch: eval(num_epochs)

  - !LearningRateFunctionModifier
    lr_func: linear
    init_lr: eval(init_lr / 10)
    final_lr: eval(init_lr)
    start_epoch: 0
    end_epoch: eval(num_epochs / 20)

  - !LearningRateFunctionModifier
    lr_func: linear
    init_lr: eval(init_lr)
    final_lr: 0
    start_epoch: eval(num_epochs / 2)
    end_epoch: eval(num_epochs)

  - !SetWeightDecayModifier
    start_epoch: 0
    weight_decay: eval(weight_decay)

pruning_modifiers:
  - !GMPruningModifier
    params: []
    init_sparsity: 0.05
    final_sparsity:
      0.982: [fc1.weight]
      0.972: [fc2.weight]
      0.75: [fc3.weight]
    start_epoch: eval(num_epochs * 0.15)
    end_epoch: eval(num_epochs * 0.85)
    update_frequency: eval(num_epochs / 80)
