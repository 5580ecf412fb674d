"""How much of an error in each output of a layer gets through the activation function after it.

A channel that a ReLU nearly always shuts off can lose more of its weights than a busy one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from recipemgr.layerwise.dataflow import Dataflow, Operation, beyond
from recipemgr.layerwise.layers import Layer
from recipemgr.layerwise.passes import Weights, in_float
from recipemgr.model.calibration import Calibration, without_padding

_ACTIVATIONS = {
    *(F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_),
    *(F.relu6, F.hardtanh, F.leaky_relu, F.elu, F.gelu, F.silu, F.mish, F.hardswish),
}
# What may stand between a layer and its activation function.
_TRANSPARENT = {F.batch_norm, F.dropout, torch.add, Tensor.add, Tensor.add_}
_STRIDE = 4  # one batch in so many is enough
_NUDGE = 2**-7


def squared_slopes(calibration: Calibration, layers: Sequence[Layer]) -> dict[str, Tensor]:
    """Measure, for each output, the mean squared slope of the activation function after it.

    A layer is left out unless nothing else reads its outputs.
    """
    sums: dict[str, Tensor] = {}
    rows: Counter[str] = Counter()
    gated = {layer.name: layer for layer in layers}
    with in_float(calibration):
        for batch in calibration.batches[::_STRIDE]:
            with _Slopes(calibration, gated, calibration.token_masks(batch)) as flow:
                calibration.run(batch)
            for name, squares, count in flow.found:
                sums[name] = squares + sums.get(name, 0)
                rows[name] += count
            gated = {name: layer for name, layer in gated.items() if _is_gated(flow, name)}
            if not gated.keys() & sums.keys():
                break
    # With its uncertainty added, an output that was never seen active still counts.
    return {name: sums[name] / rows[name] + rows[name] ** -0.5 for name in gated if rows[name]}


def _is_gated(flow: Dataflow, name: str) -> bool:
    """Tell whether nothing but activation functions read a layer's outputs."""
    readers = (reader for user in flow.users_of(name) for reader in user.readers)
    ends = beyond(readers, lambda operation: operation.readers, _TRANSPARENT)
    return all(end.function in _ACTIVATIONS for end in ends)


class _Slopes(Dataflow):
    """Sums the squared slopes of each activation function, for the layers that feed it."""

    def __init__(
        self, calibration: Calibration, layers: Mapping[str, Layer], masks: Sequence[Tensor]
    ) -> None:
        super().__init__(Weights(calibration, {n: layer.weight for n, layer in layers.items()}))
        self.found: list[tuple[str, Tensor, int]] = []  # a layer, its sums, and their rows
        self._shapes, self._masks = {name: layer.shape for name, layer in layers.items()}, masks

    def before(self, operation: Operation, args: Any, kwargs: dict[str, Any]) -> None:
        if operation.function not in _ACTIVATIONS or not args:
            return
        feeding = beyond(operation.inputs, lambda each: each.inputs, _TRANSPARENT)
        if not (names := [each.weights[-1] for each in feeding if each.weights]):
            return
        slopes = _slopes_of(operation.function, args, kwargs)
        for name in names:
            outputs, _, *kernel = self._shapes[name]
            axis = -1 - len(kernel)
            if slopes.dim() > len(kernel) and slopes.shape[axis] == outputs:
                rows = without_padding(slopes.movedim(axis, -1), self._masks)
                self.found.append((name, rows.square().sum(0), len(rows)))


def _slopes_of(activation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Differentiate by a central difference, which works even in inference mode."""
    above, below = (activation(args[0].float() + h, *args[1:], **kwargs) for h in (_NUDGE, -_NUDGE))
    slopes: Tensor = above.sub_(below).div_(2 * _NUDGE)
    return slopes.nan_to_num_(0, 0, 0)
