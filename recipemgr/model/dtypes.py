"""Choosing the floating-point type of a computation."""

import torch


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """A type in which many small values of ``dtype`` can be summed."""
    return torch.promote_types(dtype, torch.float32)
