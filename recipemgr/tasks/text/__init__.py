"""The tasks whose inputs are texts."""
