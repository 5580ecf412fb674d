# Quantizes a trained model to INT8 with no training. It calibrates on every batch that it is given:
# a few hundred samples are enough. ResNet-18 and ResNet-50 kept their top-1 on ImageNet photographs,
# and DistilBERT reached 90.8 on SST-2, from 91.1. See docs/figures.md.
#
#   manager = ScheduledModifierManager.from_yaml("int8")
#   manager.apply(model, calibration_dataloader=loader)

quantization_modifiers:
  - !QuantizationModifier
    start_epoch: 0
