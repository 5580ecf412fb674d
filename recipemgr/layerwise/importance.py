"""How much an error in each output of a layer moves the outputs of the whole model."""

from __future__ import annotations

from collections.abc import Sequence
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
_LEAST = 1e-25  # the squared size of a gradient that is more than an underflow
_MOST_CORRELATED = 1024  # outputs. A wider layer's matrix would take too much memory and time
_TRUST = 0.9  # in a correlation, at the most, as the gradients tell only of small errors


class Importance(NamedTuple):
    """What the gradients of the model's outputs say about one layer.

    Attributes:
        outputs: For each output, the mean squared gradient. That times the output's mean squared
            error estimates the distance which the error causes.
        first_token: The share of that which falls on each sample's first token. A classifier reads
            only that token, so its last layers matter little elsewhere.
        correlation: Of the outputs' gradients, as far as the samples show it, [outputs, outputs].
            The rest of the model reads only some mixes of the outputs, so errors can cancel.
    """

    outputs: Tensor
    first_token: float
    correlation: Tensor | None = None

    @property
    def say_of_first_token(self) -> float:
        """The least share that first tokens are to have among the rows of the layer's fit."""
        return min(self.first_token, _MOST_FIRST) if self.first_token > _LEAST_FIRST else 0.0


def importance_of(calibration: Calibration, layers: Sequence[Layer]) -> dict[str, Importance]:
    """Measure it by a few backward passes. The result is empty if the model allows none."""
    if not calibration.batches or not layers:
        return {}
    for samples in (4, 1):  # in a pass, as memory allows
        with suppress(UserError, RuntimeError), torch.inference_mode(False), in_float(calibration):
            return _measured(calibration, layers, samples)
    return {}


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
    return {name: sums.importance(passes) for name, sums in watching.sums.items() if sums.total}


class _Sums:
    """Sums over the gradients of one layer's outputs, each as [sample, place, output]."""

    def __init__(self, is_correlated: bool) -> None:
        self.total = self._first = self._own_products = 0.0
        self._is_correlated = is_correlated
        self._squares = self._products = torch.zeros(())

    def add(self, gradient: Tensor, has_tokens: bool) -> None:
        if not _LEAST < (size := float(gradient.square().sum())) < torch.inf:
            return
        # All passes get the same say among the outputs, or a close call would decide alone.
        rows = gradient.flatten(0, 1) / size**0.5
        self.total += size
        self._first += has_tokens * float(gradient[:, 0].square().sum())
        self._squares = self._squares + rows.square().sum(0)
        if self._is_correlated:
            products = (rows.T @ rows).fill_diagonal_(0)
            self._own_products += float(products.square().sum())
            self._products = self._products + products

    def importance(self, passes: int) -> Importance:
        squares = self._squares + _FLOOR * self._squares.mean()
        correlation = None
        if size := float(self._products.square().sum()):
            # What the passes have in common is signal, and the rest is the noise of a few samples.
            signal = (1 - self._own_products / size) * passes / (passes - 1)
            trust, scales = _TRUST * min(max(signal, 0), 1), squares.rsqrt()
            correlation = (trust * self._products * scales * scales[:, None]).fill_diagonal_(1)
        outputs = squares * (self.total / passes / self._squares.sum())
        return Importance(outputs, self._first / self.total, correlation)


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
    """Sums the gradients that reach each watched layer's outputs."""

    def __init__(self, calibration: Calibration, layers: Sequence[Layer]) -> None:
        weights = Weights(calibration, {layer.name: layer.weight for layer in layers})
        super().__init__(weights, self._note)
        # It is added to every output, so that its gradient needs theirs and none of a weight.
        self.anchor = torch.zeros((), requires_grad=True)
        self.sums = {
            layer.name: _Sums(layer.groups == 1 and layer.shape[0] <= _MOST_CORRELATED)
            for layer in layers
        }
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
        if gradient.shape[-1 - len(kernel)] != outputs or not gradient.numel():
            return
        rows = torch.atleast_2d(gradient.movedim(-1 - len(kernel), -1)).float().nan_to_num(0, 0, 0)
        self.sums[name].add(rows.reshape(len(rows), -1, outputs), not kernel and rows.dim() == 3)
