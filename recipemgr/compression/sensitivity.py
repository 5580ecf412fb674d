"""How far pruning each layer would move a model's outputs.

Each layer is pruned and refitted, for zeros in a few rows only, and the change is multiplied by
the gradients of ``model/sensitivity.py``. The same passes serve all layers and sparsities.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from recipemgr.layerwise.elimination import Elimination, choose_channels
from recipemgr.layerwise.importance import importance_of
from recipemgr.layerwise.layers import Layer, layers_of
from recipemgr.layerwise.pipeline import walk
from recipemgr.layerwise.pruning import Reconstruction
from recipemgr.layerwise.statistics import Statistics
from recipemgr.model.calibration import Calibration
from recipemgr.model.layers import Conv
from recipemgr.model.names import Targets
from recipemgr.model.outputs import Reference, rows_of
from recipemgr.model.precision import fastest
from recipemgr.model.sensitivity import (
    PASSES,
    SAMPLES_A_PASS,
    TEMPERATURE,
    gradients_of,
    random_mixes,
)
from recipemgr.pruning import patterns

UNSTRUCTURED, BLOCK4, CHANNEL = "unstructured", "block4", "channel"
# The sparsities at which the sensitivity is measured, by pattern.
_PROBES = {UNSTRUCTURED: (0.6, 0.85, 0.97), BLOCK4: (0.4, 0.75, 0.94)}
_OF_SHAPES = (0.08, 0.25, 0.5, 0.75)
_MOST_PASSES = 48
_DIRECTLY = 64  # samples, on which a change too large for gradients is tried
_ROWS = 64  # a layer is judged by so many of its outputs
_ITERATIONS = 6  # of the solver, which is enough to rank the layers
_LEAST = 1e-12


class LayerPruning(NamedTuple):
    """How one layer is pruned. ``pattern`` is a recipe's ``mask_type``."""

    pattern: str
    sparsity: float


class _Change(NamedTuple):
    """What pruning does to some ``rows`` of a layer, or to all, and the share that is ``lost``."""

    weight: Tensor
    bias: Tensor
    lost: float
    rows: Tensor | None

    def effects(self, of_weight: Tensor, of_bias: Tensor) -> Tensor:
        """Multiply each row's change by one pass's gradients, which are of the whole layer."""
        rows = slice(None) if self.rows is None else self.rows
        return (of_weight[rows] * self.weight).flatten(1).sum(1) + of_bias[rows] * self.bias

    def distance(self, effects: Tensor, outputs: int) -> float:
        """Estimate how far it moves the model's outputs, from its effects as [pass, row]."""
        squares = effects.double().square()
        unrelated = float(squares.mean()) * outputs
        # Each row has zeros of its own, but all miss a channel at once, and near a classifier's
        # head their errors add up to ten times as much. All passes have the same say in that
        # factor, or the few with a close call would make it noisy.
        together = effects.double().sum(1).square() / squares.sum(1)
        factor = float(together.nanmean().nan_to_num(1)) if self.rows is None else 1
        # What is lost counts against what remains, or cutting a layer through would look cheap.
        return factor * unrelated / max(1 - self.lost, 0.01)


def pruning_sensitivities(
    fitting: Calibration, reference: Reference, wanted: Mapping[str, Sequence[str]]
) -> dict[str, dict[str, list[float]]]:
    """Estimate, for each weight and each of its ``wanted`` patterns, the distance at its probes.

    The weights that remain are refitted on ``fitting``, as the modifiers do, and the gradients are
    taken on the samples of ``reference``. A layer that the batches do not reach is left out.
    """
    every = layers_of(Targets(fitting.model))
    layers = [layer for name, layer in every.items() if name in wanted]
    importance = importance_of(fitting, layers)
    changes: dict[str, dict[str, list[_Change]]] = {}

    def visit(layer: Layer, statistics: Statistics) -> None:
        zeros = [pattern for pattern in wanted[layer.name] if pattern in _PROBES]
        changes[layer.name] = _with_zeros(layer, statistics, zeros) if zeros else {}
        for pattern in (pattern for pattern in wanted[layer.name] if pattern not in zeros):
            changes[layer.name][pattern] = _narrowed(layer, statistics, pattern)

    walk(fitting, layers, visit, changes_weights=False, rough=True, importance=importance)
    effects: dict[tuple[str, str, int], list[Tensor]] = defaultdict(list)
    # All samples count, as a few close calls, or a channel that one class needs, may decide it.
    count = sum(reference.calibration.sizes) // SAMPLES_A_PASS
    reached = [every[name] for name in changes]
    for name, *gradients in _gradients(reference, reached, min(max(count, PASSES), _MOST_PASSES)):
        for pattern, own in changes[name].items():
            for probe, change in enumerate(own):
                effects[name, pattern, probe].append(change.effects(*gradients))
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for (name, pattern, probe), passes in effects.items():
        distance = changes[name][pattern][probe].distance(torch.stack(passes), every[name].shape[0])
        found[name][pattern].append(distance)
    return {name: dict(own) for name, own in found.items()}


def _with_zeros(
    layer: Layer, statistics: Statistics, names: Sequence[str]
) -> dict[str, list[_Change]]:
    """Prune a few rows in each pattern, at its probes."""
    weight = layer.read()[rows := _some_rows(layer)]
    if statistics.gains is not None:
        statistics = dataclasses.replace(statistics, gains=statistics.gains[rows])
    if statistics.importance is not None:
        statistics = statistics.weighted(statistics.importance[rows])
    solver = Reconstruction(weight, statistics)

    def change(name: str, sparsity: float) -> _Change:
        pattern = patterns.parse(name) or patterns.Unstructured()
        pruned, _ = solver.prune(pattern, sparsity, iterations=_ITERATIONS)
        return _change(layer, statistics, weight, pruned, rows)

    return {name: [change(name, sparsity) for sparsity in _PROBES[name]] for name in names}


def _narrowed(layer: Layer, statistics: Statistics, pattern: str) -> list[_Change]:
    """Take ever more channels, or tiles such as ``-1x64``, out of the layer's inputs."""
    weight, width = layer.read(), 1 if pattern == CHANNEL else int(pattern.partition("x")[2])
    solver = Elimination(weight, statistics)
    positions = torch.arange(layer.shape[1] * layer.groups).view(-1, width)
    whole, changes = len(positions), []
    for kept in _probed_widths(whole):
        positions = positions[choose_channels([(solver, positions)], len(positions) - kept)]
        changes.append(_change(layer, statistics, weight, solver.weight(), None))
    return changes


def _probed_widths(whole: int) -> list[int]:
    return [max(whole - math.ceil(sparsity * whole), 1) for sparsity in _OF_SHAPES]


def _change(
    layer: Layer, statistics: Statistics, weight: Tensor, new: Tensor, rows: Tensor | None
) -> _Change:
    is_centred = layer.bias is not None or statistics.gains is not None
    bias = statistics.bias_change(weight, new) * is_centred
    # Those of all layers are held at once, and need no more digits.
    return _Change((new - weight).bfloat16(), bias, statistics.error(weight, new), rows)


def direct_sensitivity(reference: Reference) -> float:
    """Measure how far the reference's own model, which the caller has changed, is from dense."""
    (data, precision), distances, count = fastest(reference.calibration), [], 0
    with data.inference(), precision():
        for batch, expected, size in zip(data.batches, reference.expected, data.sizes, strict=True):
            found = rows_of(data, batch, data.output(batch))
            for name in reference.metrics.keys() & expected.keys():
                theirs, ours = expected[name].values, found[name].values.cpu()
                if theirs.shape != ours.shape:
                    return math.inf
                distances.append(reference.metrics[name].distances(theirs, ours, TEMPERATURE))
            if (count := count + size) >= _DIRECTLY:
                break
    return float(torch.cat(distances).mean().nan_to_num(math.inf, math.inf))


def interpolated(
    pattern: str, probed: Sequence[float], sparsities: Sequence[float]
) -> NDArray[np.float64]:
    """Give the sensitivities to a pattern of zeros, from those at its probes."""
    return _along_odds(_PROBES[pattern], probed, sparsities, 1.5)


def narrowing(probed: Sequence[float], whole: int, kept: Sequence[int]) -> NDArray[np.float64]:
    """Give the sensitivities to keeping so many of ``whole`` channels or heads."""
    probes, sparsities = ([1 - width / whole for width in w] for w in (_probed_widths(whole), kept))
    return _along_odds(probes, probed, sparsities, 1)


def _along_odds(
    probes: Sequence[float], probed: Sequence[float], sparsities: Sequence[float], power: float
) -> NDArray[np.float64]:
    """Interpolate by powers of the odds of being pruned. Below the probes it is ``power``."""
    known, asked = (np.log(s) - np.log1p(-s) for s in map(np.array, (probes, sparsities)))
    logs = np.log(np.maximum.accumulate(np.maximum(probed, _LEAST)))
    beyond = np.maximum(asked - known[-1], 0) + power * np.minimum(asked - known[0], 0)
    result: NDArray[np.float64] = np.exp(np.interp(asked, known, logs) + beyond)
    return result


def _some_rows(layer: Layer) -> Tensor:
    """Pick evenly spaced outputs, the same number from each group."""
    by_group = torch.arange(layer.shape[0]).view(layer.groups, -1)
    count = min(by_group.shape[1], math.ceil(_ROWS / layer.groups))
    return by_group[:, torch.arange(count) * by_group.shape[1] // count].flatten()


def _gradients(
    reference: Reference, layers: Sequence[Layer], passes: int
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield, for each pass and layer, its name and the gradients of its weight and of its bias."""
    with ExitStack() as stack:
        for layer in layers:
            if layer.bias is None and isinstance(layer.module, (Conv, nn.Linear)):
                # Its gradient tells what a batch norm's correction of the mean will gain.
                stack.callback(setattr, layer.module, "bias", None)
                layer.module.bias = nn.Parameter(layer.weight.new_zeros(layer.shape[0]))
        params = [p for layer in layers for p in (layer.weight, layer.bias) if p is not None]
        for param in params:
            stack.callback(param.requires_grad_, param.requires_grad)
            param.requires_grad_()
        data, precision = fastest(reference.calibration)
        mixes = random_mixes(data, reference.metrics, passes)
        for _ in range(passes if layers else 0):
            with precision():
                mix = next(mixes)
            gradient = dict(zip(params, gradients_of(mix, params), strict=True))
            for layer in layers:
                weight = layer.oriented(gradient[layer.weight])
                bias = weight.new_zeros(len(weight)) if layer.bias is None else gradient[layer.bias]
                yield layer.name, weight.float(), bias.float()
