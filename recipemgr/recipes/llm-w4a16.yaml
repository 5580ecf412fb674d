# Rounds the weights of a language model's blocks to 4 bits with no training. Activations, the
# embeddings and the head stay in float. Any zeros are kept.
# SmolLM2-135M reached a perplexity of 20.7 on WikiText-2, from 19.4. See docs/figures.md.
#
#   manager = ScheduledModifierManager.from_yaml("llm-w4a16")
#   manager.apply(model, calibration_dataloader=batches)

group_size: 64
calibration_batches: 128

quantization_modifiers:
  - !GPTQModifier
    scheme:
      weights:
        num_bits: 4
        group_size: eval(group_size)
    num_calibration_steps: eval(calibration_batches)
