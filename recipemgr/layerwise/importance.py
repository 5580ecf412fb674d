"""How much an error in each output of a layer moves the outputs of the whole model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recipemgr.errors import UserError
from recipemgr.layerwise.inputs import Use
from recipemgr.layerwise.layers import Layer
from recipemgr.layerwise.passes import Watching, Weights, in_float
from recipemgr.model.calibration import Calibration
from recipemgr.model.outputs import Reference
from recipemgr.model.precision import fastest
from recipemgr.model.sensitivity import PASSES, gradients_of, random_mixes

_SAMPLES = 32  # from which the kind of the model's outputs is guessed
_MOST_SAVED = 4 << 30  # bytes that a backward pass may keep, beyond the model
# First tokens get more say in a layer's fit where they matter more than this, but are too few to
# be given all of it.
_LEAST_FIRST, _MOST_FIRST = 0.2, 0.5
_FLOOR = 0.05  # of the mean, for an output that the few samples happened not to use


class Importance(NamedTuple):
    """What the gradients of the model's outputs say about one layer.

    Attributes:
        outputs: For each output, the mean squared gradient. That times the output's mean squared
            error estimates the distance which the error causes.
        first_token: The share of that which falls on each sample's first token. A classifier reads
            only that token, so its last layers matter little elsewhere.
    """

    outputs: Tensor
    first_token: float


def importance_of(calibration: Calibration, layers: Sequence[Layer]) -> dict[str, Importance]:
    """Measure it by a few backward passes. The result is empty if the model allows none."""
    if not calibration.batches or not layers:
        return {}
    for samples in (4, 1):  # in a pass, as memory allows
        with suppress(UserError, RuntimeError), torch.inference_mode(False), in_float(calibration):
            return _measured(calibration, layers, samples)
    return {}


def first_token_shares(importance: Mapping[str, Importance]) -> dict[str, float]:
    """Give the ``first_tokens`` of ``walk``: how much say they get in each layer's fit."""
    shares = {name: own.first_token for name, own in importance.items()}
    return {name: min(share, _MOST_FIRST) for name, share in shares.items() if share > _LEAST_FIRST}


def _measured(
    calibration: Calibration, layers: Sequence[Layer], samples: int
) -> dict[str, Importance]:
    watching = _Gradients(calibration, layers)
    passes = min(PASSES, max(sum(calibration.sizes) // 8, 4))
    calibration, precision = fastest(calibration)
    with watching, precision():
        metrics = Reference.of(calibration.first(_SAMPLES)).metrics
    if calibration.function is None:
        calibration = calibration.in_batches_of(samples)
    mixes = random_mixes(calibration, metrics, passes)
    for _ in range(passes):
        with watching, precision(), _MemoryLimit(calibration.model):
            mix = next(mixes)
        gradients_of(mix, [watching.anchor])
    return {
        name: Importance((sums + _FLOOR * sums.mean()) / passes, float(first / sums.sum()))
        for name, (sums, first) in watching.sums.items()
        if sums.any()
    }


class _MemoryLimit(torch.autograd.graph.saved_tensors_hooks):
    """Stops a forward pass that keeps too much for its backward pass."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(self._count, lambda tensor: tensor)
        self._seen, self._bytes = {param.data_ptr() for param in model.parameters()}, 0

    def _count(self, tensor: Tensor) -> Tensor:
        if tensor.data_ptr() not in self._seen:
            self._seen.add(tensor.data_ptr())
            self._bytes += tensor.nbytes
        if self._bytes > _MOST_SAVED:
            raise RuntimeError("a backward pass would take too much memory")
        return tensor.detach()


class _Gradients(Watching):
    """Sums the squared gradients that reach each watched layer's outputs."""

    def __init__(self, calibration: Calibration, layers: Sequence[Layer]) -> None:
        weights = Weights(calibration, {layer.name: layer.weight for layer in layers})
        super().__init__(weights, self._note)
        # It is added to every output, so that its gradient needs theirs and none of a weight.
        self.anchor = torch.zeros((), requires_grad=True)
        self.sums: dict[str, tuple[Tensor, Tensor]] = {}  # by output, and of the first tokens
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
        if gradient.shape[-1 - len(kernel)] != outputs:
            return
        squares = torch.atleast_2d(gradient.movedim(-1 - len(kernel), -1)).float().square()
        squares.nan_to_num_(0, 0)
        has_tokens = not kernel and squares.dim() == 3
        sums, first = squares.reshape(-1, outputs).sum(0), squares[..., :1, :].sum() * has_tokens
        earlier = self.sums.get(name, (0, 0))
        self.sums[name] = sums + earlier[0], first + earlier[1]
