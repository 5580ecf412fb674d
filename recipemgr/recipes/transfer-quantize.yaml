# Fine-tunes a sparse model on new data, keeps every zero that it has, and ends with INT8
# training. It has the rates of `transfer`, and integrations/torchvision/sparse_transfer.ipynb
# runs it on flowers, where an 85% sparse ResNet-18 reached 90.6 in 5 epochs. See docs/figures.md.
#
#   recipemgr train --recipe transfer-quantize --checkpoint-path SPARSE --dataset-path FOLDER

__metadata__:
  train_flags: {opt: relative_adamw, crop_scale: 0.3}

num_epochs: 10
init_lr: 0.02
quantization_start: eval(num_epochs * 0.8)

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

quantization_modifiers:
  - !QuantizationModifier
    start_epoch: eval(quantization_start)
    disable_quantization_observer_epoch: eval((quantization_start + num_epochs) / 2)
    freeze_bn_stats_epoch: eval((quantization_start + num_epochs) / 2)
