# The model in this folder has followed this recipe. Saving it again replaces this file.
version: 1.1.0
modifiers:
- !QuantizationModifier
  scheme:
    input_activations: null
    weights:
      num_bits: 4
      symmetric: true
  ignore:
  - Embedding
