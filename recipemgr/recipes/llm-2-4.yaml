# Prunes a language model's blocks to 2:4 with no training. Sparse tensor cores can use that
# pattern. A small model loses much by it, and should be fine-tuned afterwards.
# DistilBERT reached 90.4 on SST-2, from 91.1, and SmolLM2-135M a perplexity of 37.8 on
# WikiText-2, from 19.4. See docs/figures.md.
#
#   manager = ScheduledModifierManager.from_yaml("llm-2-4")
#   manager.apply(model, calibration_dataloader=batches)

calibration_batches: 128

pruning_modifiers:
  - !SparseGPTModifier
    sparsity: 0.5
    mask_structure: "2:4"
    num_calibration_steps: eval(calibration_batches)
