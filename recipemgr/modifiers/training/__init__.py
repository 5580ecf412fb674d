"""Modifiers of the training itself: its length, learning rates and parameters."""
