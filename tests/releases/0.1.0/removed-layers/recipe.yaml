# The model in this folder has followed this recipe. Saving it again replaces this file.
version: 1.1.0
modifiers:
- !LayerPruningModifier
  layers:
  - model.layers.0.mlp
