# Prunes and quantizes a trained model with no training, from a few batches of its data.
# Its accuracy was not measured beyond the digits: check yours.
#
#   manager = ScheduledModifierManager.from_yaml("one-shot")
#   manager.apply(model, calibration_dataloader=loader)

sparsity: 0.5
params: __ALL_PRUNABLE__
calibration_batches: 32

pruning_modifiers:
  - !GlobalMagnitudePruningModifier
    params: eval(params)
    init_sparsity: eval(sparsity)
    final_sparsity: eval(sparsity)
    start_epoch: 0
    end_epoch: 0
    update_frequency: 1

quantization_modifiers:
  - !QuantizationModifier
    start_epoch: 0
    num_calibration_steps: eval(calibration_batches)
