"""How much an error in each output of a layer moves the outputs of the whole model."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from recipemgr.errors import UserError
from recipemgr.layerwise.inputs import Use
from recipemgr.layerwise.layers import Layer
from recipemgr.layerwise.passes import Watching, Weights, in_float
from recipemgr.model.calibration import Calibration
from recipemgr.model.outputs import Reference
from recipemgr.model.sensitivity import PASSES, gradients_of, random_mixes

_SAMPLES = 32  # from which the kind of the model's outputs is guessed


def output_importance(calibration: Calibration, layers: Sequence[Layer]) -> dict[str, Tensor]:
    """Measure, for each output of each layer, the mean squared gradient of the model's outputs.

    That times the output's mean squared error estimates the distance which the error causes. The
    result is empty for a model that has no gradients, and where it computes on another device.
    """
    if calibration.device is not None or not calibration.batches or not layers:
        return {}
    with suppress(UserError, RuntimeError), in_float(calibration), torch.inference_mode(False):
        watching = _Gradients(calibration, layers)
        first = replace(calibration, batches=calibration.batches[:2])
        metrics = Reference.of(
            first if first.function else calibration.samples(0, _SAMPLES)
        ).metrics
        mixes = random_mixes(calibration, metrics)
        for _ in range(PASSES):
            with watching:
                mix = next(mixes)
            gradients_of(mix, [watching.anchor])
        return {name: sums / PASSES for name, sums in watching.sums.items() if sums.any()}
    return {}


class _Gradients(Watching):
    """Sums the squared gradients that reach each watched layer's outputs."""

    def __init__(self, calibration: Calibration, layers: Sequence[Layer]) -> None:
        weights = Weights(calibration, {layer.name: layer.weight for layer in layers})
        super().__init__(weights, self._note)
        # It is added to every output, so that its gradient needs theirs and none of a weight.
        self.anchor = torch.zeros((), requires_grad=True)
        self.sums: dict[str, Tensor] = {}
        self._shapes = {layer.name: layer.shape for layer in layers}
        self._current: str | None = None

    def _note(self, uses: dict[str, Use]) -> None:
        self._current = next(reversed(uses))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._current = None
        result = super().__torch_function__(func, types, args, kwargs)
        if self._current is None or not torch.is_grad_enabled():
            return result
        first, *others = result if isinstance(result, tuple) else [result]  # attention has two
        first = first + self.anchor
        first.register_hook(partial(self._add, self._current))
        return (first, *others) if isinstance(result, tuple) else first

    def _add(self, name: str, gradient: Tensor) -> None:
        outputs, _, *kernel = self._shapes[name]
        if gradient.shape[-1 - len(kernel)] == outputs:
            rows = gradient.movedim(-1 - len(kernel), -1).reshape(-1, outputs).float()
            self.sums[name] = rows.square().sum(0).nan_to_num_(0, 0) + self.sums.get(name, 0)
