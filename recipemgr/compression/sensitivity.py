"""How far pruning each layer would move a model's outputs.

A few rows of each layer are pruned and refitted, and the change is multiplied by the gradients of
``model/sensitivity.py``. One pass through the model serves all layers, patterns and sparsities.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from recipemgr.layerwise.importance import first_token_shares, importance_of
from recipemgr.layerwise.layers import Layer, layers_of
from recipemgr.layerwise.pipeline import walk
from recipemgr.layerwise.pruning import Reconstruction
from recipemgr.layerwise.statistics import Statistics
from recipemgr.model.calibration import Calibration
from recipemgr.model.layers import Conv
from recipemgr.model.names import Targets
from recipemgr.model.outputs import Reference, rows_of
from recipemgr.model.precision import fastest
from recipemgr.model.sensitivity import PASSES, TEMPERATURE, gradients_of, random_mixes
from recipemgr.pruning import patterns

UNSTRUCTURED, BLOCK4, CHANNEL = "unstructured", "block4", "channel"
# The sparsities at which the sensitivity is measured, by pattern.
_PROBES = {UNSTRUCTURED: (0.6, 0.85, 0.97), BLOCK4: (0.4, 0.75, 0.94)}
_OF_SHAPES = (0.25, 0.5, 0.75)
_DIRECTLY = 64  # samples, on which a change too large for gradients is tried
_ROWS = 64  # a layer is judged by so many of its outputs
_ITERATIONS = 6  # of the solver, which is enough to rank the layers
_LEAST = 1e-12


class LayerPruning(NamedTuple):
    """How one layer is pruned. ``pattern`` is a recipe's ``mask_type``."""

    pattern: str
    sparsity: float


def pruning_sensitivities(
    fitting: Calibration, reference: Reference, wanted: Mapping[str, Sequence[str]]
) -> dict[str, dict[str, list[float]]]:
    """Estimate, for each weight and each of its ``wanted`` patterns, the distance at its probes.

    The weights that remain are refitted on ``fitting``, as ``SparseGPTModifier`` does, and the
    gradients are taken on the samples of ``reference``. A layer that they do not reach is left out.
    """
    every = layers_of(Targets(fitting.model))
    layers = [layer for name, layer in every.items() if name in wanted]
    rows = {layer.name: _some_rows(layer) for layer in layers}
    gradients = _gradients(reference, layers, rows)
    importance = importance_of(fitting, layers)
    found: dict[str, dict[str, list[float]]] = {}

    def visit(layer: Layer, statistics: Statistics) -> None:
        own = rows[layer.name]
        weight, (of_weight, of_bias) = layer.read()[own], gradients.pop(layer.name)
        is_centred = layer.bias is not None or statistics.gains is not None
        if statistics.gains is not None:
            statistics = dataclasses.replace(statistics, gains=statistics.gains[own])
        outputs = importance[layer.name].outputs[own] if layer.name in importance else None
        solver = Reconstruction(weight, statistics, importance=outputs)

        def sensitivity(pattern: str, sparsity: float) -> float:
            parsed = patterns.parse(pattern) or patterns.Unstructured()
            pruned, _ = solver.prune(parsed, sparsity, iterations=_ITERATIONS)
            effects = (of_weight * (pruned - weight)).flatten(2).sum(2)
            if is_centred:
                effects += of_bias * statistics.bias_change(weight, pruned)
            first_order = float(effects.square().mean()) * layer.shape[0]
            # What is lost counts against what remains, or cutting a layer through would look cheap.
            return first_order / max(1 - statistics.error(weight, pruned), 0.01)

        found[layer.name] = {
            p: [sensitivity(p, s) for s in _PROBES.get(p, _OF_SHAPES)] for p in wanted[layer.name]
        }

    first_tokens = first_token_shares(importance)
    walk(fitting, layers, visit, changes_weights=False, rough=True, first_tokens=first_tokens)
    return found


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
    """Interpolate sensitivities, which are close to a power of the odds of being pruned."""
    both = _PROBES.get(pattern, _OF_SHAPES), sparsities
    known, asked = (np.log(s) - np.log1p(-s) for s in map(np.array, both))
    logs = np.log(np.maximum.accumulate(np.maximum(probed, _LEAST)))
    beyond = np.maximum(asked - known[-1], 0) + 1.5 * np.minimum(asked - known[0], 0)
    result: NDArray[np.float64] = np.exp(np.interp(asked, known, logs) + beyond)
    return result


def _some_rows(layer: Layer) -> Tensor:
    """Pick evenly spaced outputs, the same number from each group."""
    by_group = torch.arange(layer.shape[0]).view(layer.groups, -1)
    count = min(by_group.shape[1], math.ceil(_ROWS / layer.groups))
    return by_group[:, torch.arange(count) * by_group.shape[1] // count].flatten()


def _gradients(
    reference: Reference,
    layers: Sequence[Layer],
    rows: Mapping[str, Tensor],
) -> dict[str, tuple[Tensor, Tensor]]:
    """Take, for each layer and pass, the gradients of some rows of its weight and of its bias."""
    found: dict[str, list[list[Tensor]]] = defaultdict(list)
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
        mixes = random_mixes(data, reference.metrics)
        for _ in range(PASSES):
            with precision():
                mix = next(mixes)
            gradient = dict(zip(params, gradients_of(mix, params), strict=True))
            for layer in layers:
                weight = layer.oriented(gradient[layer.weight])
                bias = weight.new_zeros(len(weight)) if layer.bias is None else gradient[layer.bias]
                found[layer.name].append([t[rows[layer.name]].float() for t in (weight, bias)])
    return {
        name: (torch.stack([weight for weight, _ in own]), torch.stack([bias for _, bias in own]))
        for name, own in found.items()
    }
