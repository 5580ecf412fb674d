"""How much of an error in each output of a layer gets through the activation function after it.

A channel that a ReLU nearly always shuts off can lose more of its weights than a busy one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from recipemgr.layerwise.inputs import Sampling, Use, token_rows
from recipemgr.layerwise.layers import Layer
from recipemgr.layerwise.passes import Watching, Weights, in_float
from recipemgr.model.calibration import Calibration
from recipemgr.model.calling import tensors_in

_ACTIVATIONS = {
    *(F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_),
    *(F.relu6, F.hardtanh, F.leaky_relu, F.elu, F.gelu, F.silu, F.mish, F.hardswish),
}
# What may stand between a layer and its activation function.
_TRANSPARENT = {F.batch_norm, F.dropout, torch.add, Tensor.add, Tensor.add_}
_STRIDE = 4  # one batch in so many is enough
_NUDGE = 2**-7


def squared_slopes(calibration: Calibration, layers: Sequence[Layer]) -> dict[str, Tensor]:
    """For each output, the mean squared slope of the activation function that it goes through.

    A layer is left out unless nothing else reads its outputs.
    """
    watching = _Slopes(calibration, layers)
    with in_float(calibration):
        for batch in calibration.batches[::_STRIDE]:
            watching.sampling = Sampling(calibration.token_masks(batch))
            with watching:
                calibration.run(batch)
            if not watching.gated():
                break
    # With its uncertainty added, an output that was never seen active still counts.
    return {
        name: watching.sums[name] / rows + rows**-0.5
        for name in watching.gated()
        if (rows := watching.rows[name])
    }


class _Slopes(Watching):
    """Follows each layer's outputs to an activation function, and sums its squared slopes there."""

    def __init__(self, calibration: Calibration, layers: Sequence[Layer]) -> None:
        weights = Weights(calibration, {layer.name: layer.weight for layer in layers})
        super().__init__(weights, self._note)
        self.sampling = Sampling()
        self.sums: dict[str, Tensor] = {}
        self.rows: Counter[str] = Counter()
        self._shapes = {layer.name: layer.shape for layer in layers}
        self._makers = WeakIdKeyDictionary()  # by tensor, the layers whose outputs it holds
        self._read_otherwise: set[str] = set()
        self._current: list[str] = []

    def gated(self) -> set[str]:
        return self.sums.keys() - self._read_otherwise

    def _note(self, uses: dict[str, Use]) -> None:
        self._current = list(uses)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._current = []
        makers = {name for t in tensors_in((args, kwargs)) for name in self._makers.get(t, ())}
        is_activation = func in _ACTIVATIONS and bool(args)
        if makers and is_activation:  # first, as it may work in place
            self._add(makers, _slopes_of(func, args, kwargs or {}))
        result = super().__torch_function__(func, types, args, kwargs)
        if next(tensors_in(result), None) is None:  # it only asked for a shape or the like
            return result
        if func in _TRANSPARENT:
            self._makers[result] = makers
            return result
        if not is_activation:
            self._read_otherwise |= makers
        if isinstance(result, Tensor):
            self._makers[result] = set(self._current)
        return result

    def _add(self, names: set[str], slopes: Tensor) -> None:
        for name in names:
            outputs, _, *kernel = self._shapes[name]
            axis = -1 - len(kernel)
            if slopes.dim() > len(kernel) and slopes.shape[axis] == outputs:
                rows = token_rows(slopes.movedim(axis, -1), self.sampling)
                self.sums[name] = rows.square().sum(0) + self.sums.get(name, 0)
                self.rows[name] += len(rows)


def _slopes_of(activation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """By a central difference, which works where gradients are switched off for good."""
    above, below = (activation(args[0].float() + h, *args[1:], **kwargs) for h in (_NUDGE, -_NUDGE))
    slopes: Tensor = above.sub_(below).div_(2 * _NUDGE)
    return slopes.nan_to_num_(0, 0, 0)
