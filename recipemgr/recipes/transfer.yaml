# Fine-tunes a sparse model on new data, and keeps every zero that it has.
# With a dense model it is plain fine-tuning, at the rates that `train` takes without a recipe.
# A dense ResNet-18 reached 92.7 on five kinds of flower. See docs/figures.md.
#
#   recipemgr train --recipe transfer --checkpoint-path SPARSE --dataset-path FOLDER

__metadata__:
  train_flags: {opt: relative_adamw, crop_scale: 0.3}

num_epochs: 10
init_lr: 0.02

training_modifiers:
  - !EpochRangeModifier
    start_epoch: 0
    end_epoch: eval(num_epochs)

  - !LearningRateFunctionModifier
    lr_func: linear
    init_lr: eval(init_lr / 20)
    final_lr: eval(init_lr)
    start_epoch: 0
    end_epoch: eval(num_epochs / 10)

  - !LearningRateFunctionModifier
    lr_func: cosine
    init_lr: eval(init_lr)
    final_lr: 0
    start_epoch: eval(num_epochs / 10)
    end_epoch: eval(num_epochs)

pruning_modifiers:
  - !ConstantPruningModifier
    params: __ALL_PRUNABLE__
