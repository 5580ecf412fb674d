# Trains a convolutional model or an MLP, and prunes half its channels so that they can be cut out.
# small_cnn reached 99.3 on the digits with a quarter of its weights, and 99.7 with all.
# See docs/figures.md.
#
#   recipemgr train --recipe shrink --dataset digits --arch-key small_cnn --output-dir run
#   recipemgr export --checkpoint-path run/checkpoint.pth --shrink

num_epochs: 12
init_lr: 0.1
sparsity: 0.5
pruning_start: eval(num_epochs / 6)
pruning_end: eval(num_epochs / 2)

training_modifiers:
  - !EpochRangeModifier
    start_epoch: 0
    end_epoch: eval(num_epochs)

  - !LearningRateFunctionModifier
    lr_func: cosine
    init_lr: eval(init_lr)
    final_lr: 0
    start_epoch: 0
    end_epoch: eval(num_epochs)

pruning_modifiers:
  - !StructuredPruningModifier
    param_groups: auto
    init_sparsity: eval(min(0.05, sparsity))
    final_sparsity: eval(sparsity)
    start_epoch: eval(pruning_start)
    end_epoch: eval(pruning_end)
    update_frequency: eval(num_epochs / 48)
