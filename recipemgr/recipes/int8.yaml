# Quantizes a trained model to INT8 with no training. It calibrates on every batch that it is given:
# a few hundred samples are enough. Its accuracy was measured on ResNets, DistilBERT and SmolLM2.
#
#   manager = ScheduledModifierManager.from_yaml("int8")
#   manager.apply(model, calibration_dataloader=loader)

quantization_modifiers:
  - !QuantizationModifier
    start_epoch: 0
