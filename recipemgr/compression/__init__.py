"""Writing a recipe for a model and a goal."""
