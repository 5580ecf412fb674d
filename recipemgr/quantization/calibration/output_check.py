"""Comparing a quantized model with the float one, and naming the layers that do the harm."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import warn
from recipemgr.model.calling import map_tensors, tensors_in
from recipemgr.model.layers import is_linear
from recipemgr.quantization.control import rounding_by, suspended
from recipemgr.quantization.forward import Quantizer
from recipemgr.quantization.install import quantizers
from recipemgr.quantization.rounding import Rounding

_WRECKED = 0.5  # an output's error, relative to the float model's output
_MOST_NAMED = 5
_MOST_VALUES = 2**22
_CANDIDATES = 3

_Call = tuple[Any, Any]  # the positional and the keyword arguments


class TypicalCall:
    """Keeps the model's first call on each of the first batches, to judge the outputs by.

    It takes the one whose inputs are of median magnitude. A dark image would give a false alarm,
    and the outlier that has stretched the ranges is the one batch that they suit.
    """

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._is_waiting = False

    def begin_batch(self) -> None:
        self._is_waiting = len(self._calls) < _CANDIDATES

    def hook(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_waiting and math.isfinite(_magnitude((args, kwargs))):
            self._calls.append(_copied((args, kwargs)))
        self._is_waiting = False

    def chosen(self) -> _Call | None:
        return sorted(self._calls, key=_magnitude)[len(self._calls) // 2] if self._calls else None


def _magnitude(call: _Call) -> float:
    """The mean size of the first float input. Later ones may be masks that hold infinities."""
    floats = (t for t in tensors_in(call) if t.is_floating_point() and t.numel())
    return next((float(tensor.float().abs().mean()) for tensor in floats), 0.0)


def _copied(call: _Call) -> _Call:
    """A model may write to its arguments, as to a cache of keys and values."""
    cloned: _Call = map_tensors(call, Tensor.clone)
    try:
        return copy.deepcopy(cloned, {id(tensor): tensor for tensor in tensors_in(cloned)})
    except Exception:  # an object of the user's may refuse in any way, and is then shared
        return cloned


class _Measuring(Rounding):
    """Rounds as usual, and keeps each module's largest error: of its weight or its activations."""

    def __init__(self) -> None:
        self.losses: dict[Quantizer, tuple[float, str]] = defaultdict(lambda: (0.0, ""))

    def weight(self, quantizer: Quantizer, path: str, weight: Tensor) -> Tensor:
        rounded = super().weight(quantizer, path, weight)
        self._note(quantizer, "weight", _loss(weight, rounded, 1))
        return rounded

    def activation(self, quantizer: Quantizer, name: str, values: Tensor) -> Tensor:
        rounded = super().activation(quantizer, name, values)
        axis = -1 if is_linear(quantizer.module) or values.dim() < 2 else 1
        self._note(quantizer, "activations", _loss(values, rounded, axis))
        return rounded

    def _note(self, quantizer: Quantizer, what: str, loss: float) -> None:
        self.losses[quantizer] = max(self.losses[quantizer], (loss, what))


def _loss(exact: Tensor, rounded: Tensor, channel_axis: int) -> float:
    """The relative error of a typical channel or position. A total would show only the largest."""
    exact, rounded = (
        torch.atleast_1d(t).float().movedim(channel_axis, 0) for t in (exact, rounded)
    )
    error, power = ((t.square().reshape(len(t), -1)) for t in (rounded - exact, exact))
    shares = ((error.sum(axis) / power.sum(axis)).clamp(max=1).nanmean() for axis in (0, 1))
    return max(float(share.nan_to_num().sqrt()) for share in shares)


def _sample(output: Tensor) -> Tensor:
    """Enough rows to judge by: a language model's logits may fill the memory."""
    rows: Tensor = torch.atleast_2d(output).flatten(0, -2)
    rows = rows[:: 1 + rows.numel() // _MOST_VALUES].float().nan_to_num(torch.nan, 0, 0)
    # An offset that all logits share changes no prediction, and would hide the error.
    return rows - rows.mean(1, keepdim=True) if output.dim() <= 3 and rows.shape[1] > 1 else rows


def _error(exact: Tensor, rounded: Tensor) -> float:
    if exact.shape != rounded.shape or not exact.any() or exact.isnan().any():
        return 0.0
    return float(((rounded - exact).norm() / exact.norm()).nan_to_num(torch.inf))


def warn_if_wrecked(model: nn.Module, call: _Call) -> None:
    """Call the model, which must be in eval mode, with and without its quantizers."""

    def outputs() -> list[Tensor]:
        given, named = _copied(call)
        with torch.random.fork_rng(devices=[]):
            found = tensors_in(model(*given, **named))
            return [_sample(output) for output in found if output.is_floating_point()]

    with suspended(model):
        exact = outputs()
    with rounding_by(model, measuring := _Measuring()):
        error = max(map(_error, exact, outputs()), default=0.0)
    if error <= _WRECKED:
        return
    losses = sorted(((*measuring.losses[q], name) for name, q in quantizers(model)), reverse=True)
    worst = [entry for entry in losses[:_MOST_NAMED] if entry[0] >= losses[0][0] / 3]
    names = ", ".join(f"{name or 'the model'} ({what}, {loss:.0%})" for loss, what, name in worst)
    warn(
        f"quantization changes the model's output by {error:.0%} on a calibration batch. The "
        f"layers that lose the most are {names}. List them under `ignore`, give them more bits "
        "or a dynamic range under `scheme_overrides`, or train with quantization"
    )
