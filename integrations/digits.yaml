# For the examples that train a small network on scikit-learn's digits.
modifiers:
  - !LearningRateFunctionModifier
    lr_func: cosine
    init_lr: 0.1
    final_lr: 0.001
    start_epoch: 0
    end_epoch: 6

  - !GlobalMagnitudePruningModifier
    params: __ALL_PRUNABLE__
    init_sparsity: 0.05
    final_sparsity: 0.8
    start_epoch: 1
    end_epoch: 4
    update_frequency: 0.25

  - !QuantizationModifier
    start_epoch: 5
