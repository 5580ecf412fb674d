"""Preparing a model for a short, fast spell of training, and undoing that afterwards."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from recipemgr.model.calibration import Calibration
from recipemgr.model.dtypes import accumulation_dtype
from recipemgr.model.layers import EMBEDDINGS, Conv, is_box_decoder, is_linear


@contextmanager
def trainable(calibration: Calibration) -> Iterator[list[nn.Parameter]]:
    """Yield the parameters to train, in at least float32. Afterwards they are stored as before.

    Lookup tables are left alone, as few of their rows would be seen. So is what the user has
    frozen, unless that is everything.
    """
    model = calibration.model
    fixed = (m for m in model.modules() if isinstance(m, EMBEDDINGS) or is_box_decoder(m))
    left_alone = {param for module in fixed for param in module.parameters()}
    floats = (
        t for t in itertools.chain(model.parameters(), model.buffers()) if t.is_floating_point()
    )
    before = {tensor: (tensor.data, tensor.requires_grad, tensor.grad) for tensor in floats}
    params = [p for p in model.parameters() if p in before and p not in left_alone]
    params = [param for param in params if param.requires_grad] or params
    try:
        _to_channels_last(calibration)
        for tensor in before:
            tensor.grad, tensor.data = None, tensor.data.to(accumulation_dtype(tensor.dtype))
            tensor.requires_grad_(False)
        for param in params:
            param.requires_grad_()
        yield params
    finally:
        for tensor, (stored, requires_grad, grad) in before.items():
            tensor.grad = None
            if tensor.data_ptr() != stored.data_ptr():
                tensor.data = stored.copy_(tensor.data)
            tensor.requires_grad_(requires_grad).grad = grad


def store_for_speed(calibration: Calibration, in_bfloat16: bool) -> None:
    """Store a teacher's weights as they are computed with, to save converting them each step."""
    modules = list(calibration.model.modules())
    tables = {module.weight for module in modules if isinstance(module, EMBEDDINGS)}
    _to_channels_last(calibration)
    for layer in modules if in_bfloat16 else ():
        if (isinstance(layer, Conv) or is_linear(layer)) and layer.weight not in tables:
            layer.weight.data = layer.weight.data.bfloat16()


def _to_channels_last(calibration: Calibration) -> None:
    """Lay the kernels out as convolutions are fastest, unless the model then fails in ``view``."""
    layers = (module for module in calibration.model.modules() if isinstance(module, nn.Conv2d))
    if not (kernels := {layer.weight: layer.weight.data for layer in layers}):
        return
    for weight, values in kernels.items():
        weight.data = values.contiguous(memory_format=torch.channels_last)
    try:
        with calibration.inference():
            calibration.run(calibration.first(2).batches[0])
    except RuntimeError:
        for weight, values in kernels.items():
            weight.data = values
