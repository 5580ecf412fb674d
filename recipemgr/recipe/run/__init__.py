"""One attachment of a recipe to a model and its optimizer."""
