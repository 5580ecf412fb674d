"""Modifiers that distil a teacher into the model."""
