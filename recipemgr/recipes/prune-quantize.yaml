# Trains a small model from scratch, prunes it to 90% and ends with INT8 training.
# small_cnn reached 99.3 on the digits. See docs/figures.md.
#
#   recipemgr train --recipe prune-quantize --dataset digits --arch-key small_cnn

num_epochs: 12
init_lr: 0.1
sparsity: 0.9
pruning_start: eval(num_epochs / 6)
pruning_end: eval(num_epochs * 7 / 12)
quantization_start: eval(num_epochs * 5 / 6)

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
  - !GlobalMagnitudePruningModifier
    params: __ALL_PRUNABLE__
    init_sparsity: eval(min(0.05, sparsity))
    final_sparsity: eval(sparsity)
    start_epoch: eval(pruning_start)
    end_epoch: eval(pruning_end)
    update_frequency: eval(num_epochs / 48)

quantization_modifiers:
  - !QuantizationModifier
    start_epoch: eval(quantization_start)
    disable_quantization_observer_epoch: eval((quantization_start + num_epochs) / 2)
    freeze_bn_stats_epoch: eval((quantization_start + num_epochs) / 2)
