"""Comparing a quantized model with the float one, and naming the layers that change it most."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError, warn
from recipemgr.model.calibration import Calibration
from recipemgr.model.calling import map_tensors, tensors_in
from recipemgr.model.layers import is_linear
from recipemgr.model.outputs import WRECKED, Reference
from recipemgr.quantization.calibration.sensitivity import rounding_sensitivities
from recipemgr.quantization.control import rounding_by, suspended
from recipemgr.quantization.forward import Quantizer
from recipemgr.quantization.install import quantizers
from recipemgr.quantization.rounding import Rounding

_MOST_NAMED = 5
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
        self.losses: dict[Quantizer, float] = defaultdict(float)

    def weight(self, quantizer: Quantizer, path: str, weight: Tensor) -> Tensor:
        rounded = super().weight(quantizer, path, weight)
        self._note(quantizer, _loss(weight, rounded, 1))
        return rounded

    def activation(self, quantizer: Quantizer, name: str, values: Tensor) -> Tensor:
        rounded = super().activation(quantizer, name, values)
        axis = -1 if is_linear(quantizer.module) or values.dim() < 2 else 1
        self._note(quantizer, _loss(values, rounded, axis))
        return rounded

    def _note(self, quantizer: Quantizer, loss: float) -> None:
        self.losses[quantizer] = max(self.losses[quantizer], loss)


def _loss(exact: Tensor, rounded: Tensor, channel_axis: int) -> float:
    """The relative error of a typical channel or position. A total would show only the largest."""
    exact, rounded = (
        torch.atleast_1d(t).float().movedim(channel_axis, 0) for t in (exact, rounded)
    )
    error, power = ((t.square().reshape(len(t), -1)) for t in (rounded - exact, exact))
    shares = ((error.sum(axis) / power.sum(axis)).clamp(max=1).nanmean() for axis in (0, 1))
    return max(float(share.nan_to_num().sqrt()) for share in shares)


def warn_if_wrecked(model: nn.Module, call: _Call) -> None:
    """Make the call with and without the model's quantizers, and warn if the outputs differ."""

    def run(batch: Any, module: nn.Module) -> Any:
        args, kwargs = _copied(call)
        return module(*args, **kwargs)

    calibration = Calibration(model, [{**dict(enumerate(call[0])), **call[1]}], run)
    with suspended(model):
        reference = Reference.of(calibration)
    if (error := reference.compare(model).error) <= WRECKED:
        return
    losses = sorted(_losses(reference).items(), key=lambda item: -item[1])
    worst = [name for name, loss in losses[:_MOST_NAMED] if loss >= losses[0][1] / 9]
    warn(
        f"quantization changes the model's output by {error:.0%} on a calibration batch. The "
        f"layers that lose the most are {', '.join(name or 'the model' for name in worst)}. List "
        "them under `ignore`, give them more bits or a dynamic range under `scheme_overrides`, or "
        "train with quantization"
    )


def _losses(reference: Reference) -> dict[str, float]:
    """Rank the modules by their effect on the outputs, or by their own error if that is unknown."""
    calibration = reference.calibration
    with suppress(UserError, RuntimeError):  # the model has no gradients
        if any((found := rounding_sensitivities(calibration, reference.metrics, 4)).values()):
            return found
    with rounding_by(calibration.model, measuring := _Measuring()):
        reference.compare(calibration.model)
    return {name: measuring.losses[q] ** 2 for name, q in quantizers(calibration.model)}
