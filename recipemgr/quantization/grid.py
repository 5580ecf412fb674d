"""The arithmetic: ranges, grids, and rounding with a straight-through gradient.

Nothing here reads a value back from the device.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from recipemgr.quantization.policy import Format

EPSILON = torch.finfo(torch.float32).eps


class Grid(NamedTuple):
    """A scale and a zero point: the values ``(code - zero) * scale``, ``least <= code <= most``."""

    scale: Tensor
    zero: Tensor
    least: int
    most: int

    def steps(self, values: Tensor) -> Tensor:
        """The signed distance from zero of the nearest point, in units of ``scale``."""
        return (values / self.scale).round_().clamp_(self.least - self.zero, self.most - self.zero)


def _grid(low: Tensor, high: Tensor, form: Format) -> Grid:
    least, most = -(2 ** (form.bits - 1)), 2 ** (form.bits - 1) - 1
    low, high = low.clamp(max=0), high.clamp(min=0)
    span = 2 * torch.maximum(-low, high) if form.symmetric else high - low
    scale = (span / (most - least)).clamp(min=EPSILON)
    zero = torch.zeros_like(scale) if form.symmetric else least - (low / scale).round()
    return Grid(scale, zero, least, most)


def extremes(values: Tensor, axis: int | None) -> tuple[Tensor, Tensor]:
    """The least and greatest value, of all or at each index of ``axis``, in float32."""
    if axis is None:
        low, high = torch.aminmax(values)
    elif values.dim() == 1:
        low = high = values
    else:
        # On a CPU, aminmax along an axis is several times slower than these two.
        others = [d for d in range(values.dim()) if d != axis % values.dim()]
        low, high = values.amin(others, keepdim=True), values.amax(others, keepdim=True)
    return low.float(), high.float()


def weight_grid(weight: Tensor, form: Format, axis: int, gain: Tensor | None = None) -> Grid:
    """A grid that spans the present weights.

    ``gain`` is what a fused batch norm multiplies each channel by. It matters only to a
    per-tensor grid, whose channels must share one scale after the batch norm is folded in.
    """
    low, high = extremes(weight, axis)
    if form.per_channel:
        return _spanning(low, high, form)
    if gain is None:
        return _spanning(low.amin(), high.amax(), form)
    gain = gain.view(low.shape)
    ends = torch.stack((low * gain, high * gain))
    folded, own = _spanning(ends.amin(), ends.amax(), form), _spanning(low, high, form)
    # A channel whose gain is zero keeps its weights, or that gain could never learn.
    dead = gain.abs() < EPSILON
    scale = torch.where(dead, own.scale, folded.scale / gain)
    return folded._replace(scale=scale, zero=torch.where(dead, own.zero, folded.zero))


def _spanning(low: Tensor, high: Tensor, form: Format) -> Grid:
    if not form.symmetric:
        return _grid(low, high, form)
    most = 2 ** (form.bits - 1) - 1
    scale = (torch.maximum(-low, high) / most).clamp(min=EPSILON)
    return Grid(scale, torch.zeros_like(scale), -most, most)


class _RoundWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, grid: Grid, symmetric: bool) -> Tensor:
        exact = weight.float()
        steps = (exact / grid.scale).round_() if symmetric else grid.steps(exact)
        return steps.mul_(grid.scale).to(weight.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


def round_weight(weight: Tensor, grid: Grid, form: Format) -> Tensor:
    """Fake-quantize weights. None is clamped, so the straight-through gradient needs no mask."""
    rounded: Tensor = _RoundWeight.apply(weight, grid, form.symmetric)
    return rounded


class _RoundActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, scale: Tensor, below: Tensor, above: Tensor) -> Tensor:
        steps = (values.float() / scale).round_()
        clamped = steps.clamp(below, above)
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward((clamped == steps).view(torch.uint8))
        return clamped.mul_(scale).to(values.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (inside,) = ctx.saved_tensors
        return gradient * inside, None, None, None


def round_activation(values: Tensor, grid: Grid) -> Tensor:
    """Fake-quantize activations. The gradient is 1 where nothing was clamped, else 0."""
    below, above = grid.least - grid.zero, grid.most - grid.zero
    rounded: Tensor = _RoundActivation.apply(values, grid.scale, below, above)
    return rounded


# A range is three rows: w * minimum, w * maximum and w, which is 0 until it has seen data and
# then 1. So any average of ranges, over ranks or over time, skips those that have seen none.


def unset_range(channels: int, device: torch.device | None) -> Tensor:
    return torch.zeros(3, channels, dtype=torch.float32, device=device)


def normalized(weighted: Tensor) -> Tensor:
    weighted = weighted.float()
    return weighted / weighted[2].clamp(min=torch.finfo(torch.float32).tiny)


def observe_(
    weighted: Tensor, values: Tensor, form: Format, axis: int | None, fixed: Tensor
) -> None:
    """A moving-average min-max observer. It skips a batch that holds NaN or infinity."""
    low, high = extremes(values.detach(), axis)
    batch = torch.stack((low, high, torch.ones_like(low))).view(3, -1)
    before = normalized(weighted)
    after = torch.where(before[2] > 0, before + form.averaging * (batch - before), batch)
    weighted.copy_(torch.where(batch.isfinite().all() & (fixed == 0), after, weighted))


def activation_grid(weighted: Tensor, form: Format, axis: int | None, rank: int) -> Grid:
    shape = [] if axis is None else [-1] + [1] * (rank - 1 - axis % rank)
    low, high, _ = normalized(weighted)
    return _grid(low.view(shape), high.view(shape), form)
