# The model in this folder has followed this recipe. Saving it again replaces this file.
version: 1.1.0
modifiers:
- !GMPruningModifier
  start_epoch: 0.0
  end_epoch: 2.0
  update_frequency: 0.5
  params:
  - __ALL_PRUNABLE__
  init_sparsity: 0.25
  final_sparsity: 0.75
