# Half of the weights of DistilBERT's six blocks go. Its embeddings and classifier stay dense.
modifiers:
  - !LearningRateFunctionModifier
    lr_func: linear
    init_lr: 2e-5
    final_lr: 0
    start_epoch: 0
    end_epoch: 3

  - !GMPruningModifier
    params: ['re:distilbert\.transformer\..*lin\d?\.weight']
    init_sparsity: 0.2
    final_sparsity: 0.5
    start_epoch: 0
    end_epoch: 2
    update_frequency: 0.5
