# Prunes a trained YOLO to 75% and ends with INT8 training, in Ultralytics' trainer. It leaves the
# learning rate to the trainer. On generated shapes, YOLOv8n reached an mAP50-95 of 78.3, from
# 79.6. See docs/figures.md.
#
#   RecipeCallback("yolo").attach(model)

num_epochs: 40
sparsity: 0.75
pruning_end: eval(num_epochs * 0.5)
quantization_start: eval(num_epochs * 0.8)

training_modifiers:
  - !EpochRangeModifier
    start_epoch: 0
    end_epoch: eval(num_epochs)

pruning_modifiers:
  # Each layer alone: a global ranking would leave the early layers, which are slow, dense.
  - !GMPruningModifier
    # Not the first layer, the depthwise ones of YOLO11, or the last of each branch of the head.
    params: ['re:model\.(?!0\.|.*(cv3\.\d\.\d\.0|attn\.pe)\.).*\.conv\.weight']
    init_sparsity: eval(min(0.1, sparsity))
    final_sparsity: eval(sparsity)
    start_epoch: 0
    end_epoch: eval(pruning_end)
    update_frequency: eval(num_epochs / 80)

quantization_modifiers:
  - !QuantizationModifier
    start_epoch: eval(quantization_start)
    disable_quantization_observer_epoch: eval((quantization_start + num_epochs) / 2)
    freeze_bn_stats_epoch: eval((quantization_start + num_epochs) / 2)
