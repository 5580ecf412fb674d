"""The one walk through a model that every method without training uses.

Each calibration batch makes two forward passes, one through the dense model and one through the
compressed model, and all of them pause before each layer. There the layer's statistics are
gathered, the dense passes go on with the old weight, the layer is compressed, and the other passes
go on with the new one. So every layer sees the true effect of all those before it, whatever the
architecture, for the price of two forward passes and with no copy of the model.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from recipemgr.errors import UserError
from recipemgr.layerwise.dataflow import Dataflow, WeightOrder
from recipemgr.layerwise.importance import Importance
from recipemgr.layerwise.inputs import Sampling, Use
from recipemgr.layerwise.layers import Layer
from recipemgr.layerwise.norms import Correction
from recipemgr.layerwise.passes import Pass, Weights, in_float
from recipemgr.layerwise.statistics import Moments, Statistics
from recipemgr.model.calibration import Calibration
from recipemgr.model.dtypes import accumulation_dtype
from recipemgr.model.layers import BatchNorm
from recipemgr.model.names import named_modules
from recipemgr.model.precision import fastest
from recipemgr.quantization.layers import gain_of

Visit = Callable[[Layer, Statistics], None]

# A convolution is fitted to a sample of its patches: this many, or so many for each input.
_PATCHES, _PATCHES_PER_INPUT = 8192, 6
_LEAST_CORRELATION = 0.25


def walk(
    calibration: Calibration,
    layers: Sequence[Layer],
    visit: Visit,
    *,
    with_gram: bool = True,
    changes_weights: bool = True,
    rough: bool = False,
    importance: Mapping[str, Importance] | None = None,
    title: str = "Compressing",
) -> list[Layer]:
    """Call ``visit`` with each layer and its statistics, in the order of the forward pass.

    Args:
        calibration: The model and its data.
        layers: The layers to visit. Embeddings, and all if there are no batches, get the
            statistics of inputs that are all alike.
        visit: It may write the layer's weight. Where a bias or a batch norm follows, it gets
            centred statistics, and should correct a bias by ``Statistics.bias_change``.
        with_gram: Whether it needs the Gram matrix and the drift.
        changes_weights: If not, one pass is enough, and batch norms are left as they are.
        rough: Whether three digits are enough, as they are for ``Reconstruction``. Large models
            and wide layers then compute in bfloat16, on a CPU that is faster so.
        importance: By weight. It weighs the rows, and becomes a part of the statistics.
        title: For the progress bar.

    Returns:
        The layers that no batch reached, which were not visited.
    """
    blind = [layer for layer in layers if layer.is_table or not calibration.batches]
    for layer in blind:
        visit(layer, Statistics.without_data(layer.read(calibration.device), layer.groups))
    if not (layers := [layer for layer in layers if layer not in blind]):
        return []
    with in_float(calibration), calibration.reporter.bar(title, len(layers)) as advance:
        calibration, precision = fastest(calibration) if rough else (calibration, nullcontext)
        walker = _Walk(calibration, layers, with_gram, changes_weights, rough, importance or {})

        def counted(layer: Layer, statistics: Statistics) -> None:
            visit(layer, statistics)
            advance()

        with precision():
            walker.run(counted)
    return list(walker.layers.values())


@dataclass
class _Batch:
    compressed: Pass
    dense: Pass | None
    tokens: list[Tensor]


class _Walk:
    def __init__(
        self,
        calibration: Calibration,
        layers: Sequence[Layer],
        with_gram: bool,
        changes: bool,
        rough: bool,
        importance: Mapping[str, Importance],
    ) -> None:
        model = calibration.model
        self.layers = {layer.name: layer for layer in layers}  # those still to visit
        self._calibration, self._with_gram = calibration, with_gram
        self._rough, self._importance = rough, importance
        self._first_tokens = {name: own.say_of_first_token for name, own in importance.items()}
        self._modules = dict(named_modules(model))
        self._norms: dict[str, Any] = {
            f"{path}.running_mean".lstrip("."): module
            for path, module in self._modules.items()
            if isinstance(module, BatchNorm) and module.running_mean is not None
        }
        watched: dict[str, Tensor] = {name: layer.weight for name, layer in self.layers.items()}
        watched |= {name: norm.running_mean for name, norm in self._norms.items()}
        with Dataflow(Weights(calibration, watched)) as flow:
            calibration.run(calibration.batches[0])
        self._order = WeightOrder(flow)
        # Nothing changes before the first layer, and a stem's activations are the largest to hold.
        to_correct = [
            n for n in self._order.used_after(self.layers) if changes and n in self._norms
        ]
        stops = {name: watched[name] for name in (*self.layers, *to_correct)}
        self._weights = Weights(calibration, stops)
        self._corrections = {name: Correction(self._norms[name]) for name in to_correct}
        self._follows_dense = changes and (with_gram or bool(to_correct))
        self._moments: dict[str, Moments] = {}
        self._shared = _Shared()

    def run(self, visit: Visit) -> None:
        with ExitStack() as stack:
            batches = [self._start(batch, stack) for batch in self._calibration.batches]
            while paused := [batch for batch in batches if batch.compressed.uses]:
                places = [self._order.place_of(batch.compressed) for batch in paused]
                first = min(places)
                here = [b for b, place in zip(paused, places, strict=True) if place == first]
                self._stop(here, visit)
                if not self.layers and not self._corrections:
                    break
                for batch in here:
                    batch.compressed.advance()
        for name in list(self._moments):  # used less often than in the recorded pass
            self._finish(name, visit)

    def _start(self, batch: Any, stack: ExitStack) -> _Batch:
        def started() -> Pass:
            forward = Pass(self._calibration, batch, self._weights, self._modules)
            stack.callback(forward.abandon)
            forward.advance()
            return forward

        dense = started() if self._follows_dense else None
        return _Batch(started(), dense, self._calibration.token_masks(batch))

    def _stop(self, batches: list[_Batch], visit: Visit) -> None:
        """Gather the inputs that these batches are paused at, and visit the layers then ready."""
        dense_passes = [self._dense_pass(batch) for batch in batches]
        lead = batches[0].compressed
        names = [name for name in lead.uses if name in self.layers or name in self._corrections]
        for name in names:
            self._gather(name, batches, dense_passes)
        for other in filter(None, dense_passes):
            other.advance()
        self._weights.recall()
        for name in names:
            # A weight that is used several times is fitted to all of its uses.
            if lead.seen[name] >= self._order.uses[name]:
                self._finish(name, visit)

    def _dense_pass(self, batch: _Batch) -> Pass | None:
        """Advance the batch's dense pass to the same place, and return it if it gets there."""
        dense, place = batch.dense, self._order.place_of(batch.compressed)
        while dense and dense.uses and self._order.place_of(dense) < place:
            dense.advance()
        return dense if dense and dense.uses and self._order.place_of(dense) == place else None

    def _gather(self, name: str, batches: list[_Batch], dense_passes: list[Pass | None]) -> None:
        if name in self._corrections:
            for rows, dense in self._rows(name, batches, dense_passes, patches=0):
                if dense is not None:
                    self._corrections[name].add(rows, dense)
            return
        layer, uses = self.layers[name], [batch.compressed.uses[name] for batch in batches]
        outputs, inputs = layer.shape[0] // layer.groups, math.prod(layer.shape[1:])
        may_share = uses[0].is_plain and self._order.uses[name] == 1
        may_share &= not self._first_tokens.get(name)
        if may_share and (shared := self._shared.moments_of(uses)):
            self._moments[name] = shared
            return
        only_for = layer.read(uses[0].source.device) if 2 * outputs < inputs else None
        moments = self._moments.setdefault(
            name, Moments(layer.groups, self._with_gram, only_for, self._rough)
        )
        self._shared = _Shared(uses, moments) if may_share and only_for is None else _Shared()
        patches = math.ceil(max(_PATCHES, _PATCHES_PER_INPUT * inputs) / len(batches))
        for rows, dense in self._rows(
            name, batches, dense_passes if self._with_gram else [], patches
        ):
            with torch.autocast(rows.device.type, enabled=False):
                moments.add(rows, dense if dense is not None and _correspond(rows, dense) else None)

    def _rows(
        self, name: str, batches: list[_Batch], dense_passes: list[Pass | None], patches: int
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield each batch's inputs in the compressed model, and in the dense one if as many."""
        for seed, (batch, other) in enumerate(itertools.zip_longest(batches, dense_passes)):
            sampling = Sampling(batch.tokens, patches, seed, self._first_tokens.get(name, 0.0))
            rows = batch.compressed.uses[name].rows(sampling)
            rows = rows.to(accumulation_dtype(rows.dtype))
            dense = other.uses[name].rows(sampling).to(rows.dtype) if other else None
            yield rows, dense if dense is not None and dense.shape == rows.shape else None

    def _finish(self, name: str, visit: Visit) -> None:
        if name in self._corrections:
            self._corrections.pop(name).apply()
            return
        layer, moments = self.layers[name], self._moments.pop(name)
        if not moments.rows:
            return
        weight = layer.read(self._calibration.device)
        with torch.autocast(weight.device.type, enabled=False):
            statistics = moments.statistics(weight)
            if not statistics.squares.isfinite().all():
                raise UserError(f"the calibration data gives {name} infinite or NaN inputs")
            norm = self._norms.get(self._order.only_reader_of(name) or "")
            if norm is not None and norm.num_features == layer.shape[0]:
                statistics = replace(statistics.centred(), gains=gain_of(norm).to(weight))
            elif layer.bias is not None:
                statistics = statistics.centred()
            if own := self._importance.get(name):
                statistics = statistics.weighted(own.outputs, own.correlation)
            del self.layers[name], moments, weight
            visit(layer, statistics)


class _Shared:
    """Keeps the latest moments for layers with the same inputs, as queries and keys have."""

    def __init__(self, uses: Sequence[Use] = (), moments: Moments | None = None) -> None:
        self._sources = [weakref.ref(use.source) for use in uses]
        self._sums = [use.source.sum() for use in uses[:1]]  # shows a change in place
        self._moments = moments

    def moments_of(self, uses: Sequence[Use]) -> Moments | None:
        same = [id(source()) for source in self._sources] == [id(use.source) for use in uses]
        return self._moments if same and uses[0].source.sum() == self._sums[0] else None


def _correspond(rows: Tensor, dense: Tensor) -> bool:
    """Tell whether the rows are of the same things. A detector may reorder its proposals."""
    ours, theirs = (part[:: 1 + len(rows) // 64] for part in (rows, dense))
    ours, theirs = ours - ours.mean(0), theirs - theirs.mean(0)
    return bool((ours * theirs).sum() >= _LEAST_CORRELATION * ours.norm() * theirs.norm())
