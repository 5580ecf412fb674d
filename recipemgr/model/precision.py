"""Which devices compute faster in 16 bits than in 32, and which models can afford to."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from recipemgr.model.calibration import Calibration
from recipemgr.model.calling import device_of, map_tensors, tensors_in
from recipemgr.model.outputs import Reference
from recipemgr.model.torch_compat import cpu_has_bfloat16

_LEAST_WEIGHTS, _ROUGH_ERROR = 1_000_000, 0.03

Precision = Callable[[], AbstractContextManager[Any]]


def has_fast_bfloat16(device: torch.device) -> bool:
    """Tell whether the device has instructions for bfloat16. Emulating it is slower than floats."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type != "cpu" or cpu_has_bfloat16()


def fastest(data: Calibration) -> tuple[Calibration, Precision]:
    """Give a large model channels-last batches and the fastest type, if its outputs bear that."""
    device, is_plain = device_of(data.model), not data.function and not data.device
    is_large = sum(param.numel() for param in data.model.parameters()) >= _LEAST_WEIGHTS
    if not (is_large and is_plain and device and device.type == "cpu"):
        return data, nullcontext
    autocast = partial(torch.autocast, "cpu", torch.bfloat16, cache_enabled=False)
    precisions: list[Precision] = [autocast] if has_fast_bfloat16(device) else []
    if any(tensor.dim() == 4 for tensor in tensors_in(data.batches[0])):
        precisions.append(nullcontext)
    fast = replace(data, batches=map_tensors(list(data.batches), _channels_last))
    for precision in precisions:
        reference = Reference.of(data.samples(0, 2))
        with suppress(RuntimeError, TypeError), precision():
            found = replace(reference, calibration=fast.samples(0, 2)).compare(data.model)
            if reference.metrics and found.shapes_match and found.error < _ROUGH_ERROR:
                return fast, precision
    return data, nullcontext


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor
