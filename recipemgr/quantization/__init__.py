"""Tensor mechanics of quantization, which know nothing of recipes."""
