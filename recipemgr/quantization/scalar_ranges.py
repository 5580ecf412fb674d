"""The ranges of ``grid`` once more, for the usual case: one range for a tensor on the CPU.

There, a step of ResNet-18 would spend a twentieth of its time on operations with three numbers.
These use numpy's float32 scalars, and give the same bits.
"""

from __future__ import annotations

import math

import torch
from numpy import float32
from torch import Tensor

from recipemgr.quantization.grid import EPSILON, Grid, code_range, is_tracing
from recipemgr.quantization.policy import Format

_ZERO = float32(0)


def suits(weighted: Tensor, axis: int | None, values: Tensor) -> bool:
    if is_tracing() or axis is not None:
        return False
    return all(type(t) is Tensor and t.is_cpu for t in (weighted, values))


def move_range_(weighted: Tensor, values: Tensor, form: Format) -> None:
    batch = [float32(end.item()) for end in torch.aminmax(values.detach())]
    if all(map(math.isfinite, batch)):
        if (before := _ends(weighted)) is not None:
            rate = float32(form.averaging)
            batch = [old + rate * (new - old) for old, new in zip(before, batch, strict=True)]
        weighted.copy_(torch.tensor([[batch[0]], [batch[1]], [1.0]], device=weighted.device))


def activation_grid(weighted: Tensor, form: Format) -> Grid | None:
    """None for a range that has seen no data."""
    if (ends := _ends(weighted)) is None:
        return None
    least, most = code_range(form)
    low, high = min(ends[0], _ZERO), max(ends[1], _ZERO)
    span = float32(2) * max(-low, high) if form.symmetric else high - low
    scale = max(span / float32(most - least), float32(EPSILON))
    zero = 0 if form.symmetric else least - (low / scale).round()
    return Grid(
        weighted.new_full((), scale.item()), weighted.new_full((), float(zero)), least, most
    )


def _ends(weighted: Tensor) -> tuple[float32, float32] | None:
    (low,), (high,), (weight,) = weighted.tolist()
    return (float32(low) / float32(weight), float32(high) / float32(weight)) if weight > 0 else None
