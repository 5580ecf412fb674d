"""Tensor mechanics of pruning, which know nothing of recipes."""
