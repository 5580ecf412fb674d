# Prunes and quantizes a trained model with no training, from a few batches of its data.
# Each layer of the model's body is pruned to `sparsity`, and refitted to give its dense outputs.
# Embeddings, the stem, the head and depthwise layers stay dense, unless `params` names them.
#
#   manager = ScheduledModifierManager.from_yaml("one-shot")
#   manager.apply(model, calibration_dataloader=loader)

sparsity: 0.5
params: __ALL_PRUNABLE__
calibration_batches: 32

pruning_modifiers:
  - !SparseGPTModifier
    targets: eval(params)
    sparsity: eval(sparsity)
    start_epoch: 0
    num_calibration_steps: eval(calibration_batches)

quantization_modifiers:
  - !QuantizationModifier
    start_epoch: 0
    num_calibration_steps: eval(calibration_batches)
