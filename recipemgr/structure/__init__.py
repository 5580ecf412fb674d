"""Changing the shapes of a model: cutting out channels and layers."""
