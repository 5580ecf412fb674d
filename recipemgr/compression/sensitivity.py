"""How much pruning or quantizing each layer would change a model's outputs.

The harm is the squared change of the outputs over their variance, to first order. The gradient of
a random mix of the outputs, times a change of the weights, has that as its mean square. So a few
backward passes serve for all layers and all sparsities, and over layers the harm adds up.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from recipemgr.compression.plan import BLOCK4, CHANNEL, UNSTRUCTURED
from recipemgr.compression.samples import Samples, float_outputs
from recipemgr.errors import UserError
from recipemgr.layerwise.layers import Layer, layers_of
from recipemgr.layerwise.pipeline import walk
from recipemgr.layerwise.pruning import Reconstruction
from recipemgr.layerwise.statistics import Statistics
from recipemgr.model.calibration import Calibration
from recipemgr.model.calling import evaluating
from recipemgr.model.layers import Conv
from recipemgr.model.names import Targets
from recipemgr.pruning import patterns
from recipemgr.quantization.control import rounding_by
from recipemgr.quantization.forward import Quantizer
from recipemgr.quantization.install import quantizers
from recipemgr.quantization.rounding import Rounding

# The sparsities at which the harm is measured, by pattern.
PROBES = {UNSTRUCTURED: (0.5, 0.75, 0.9, 0.97), BLOCK4: (0.5, 0.75, 0.92), CHANNEL: (0.2, 0.5, 0.8)}
_PASSES, _SAMPLES_A_PASS = 16, 4
_ROWS = 64  # a layer is judged by so many of its outputs
_LEAST = 1e-12


def check_variances(variances: Sequence[float]) -> None:
    if not any(variances):
        raise UserError(
            "nothing to measure: the model's outputs are not floats, not finite, or all alike"
        )


def pruning_harms(
    model: nn.Module,
    samples: Samples,
    variances: Sequence[float],
    wanted: Mapping[str, Sequence[str]],
    on_layer: Callable[[], object] = lambda: None,
) -> dict[str, dict[str, list[float]]]:
    """For each weight and each of its ``wanted`` patterns, the harm at the ``PROBES``.

    The weights that remain are refitted, as ``SparseGPTModifier`` does. A layer that the batches
    do not reach is left out.
    """
    layers = [layer for name, layer in layers_of(Targets(model)).items() if name in wanted]
    rows = {layer.name: _some_rows(layer) for layer in layers}
    gradients = _gradients(model, samples, variances, layers, rows)
    harms: dict[str, dict[str, list[float]]] = {}

    def visit(layer: Layer, statistics: Statistics) -> None:
        own = rows[layer.name]
        weight, (of_weight, of_bias) = layer.read()[own], gradients.pop(layer.name)
        is_centred = layer.bias is not None or statistics.gains is not None
        if statistics.gains is not None:
            statistics = dataclasses.replace(statistics, gains=statistics.gains[own])
        solver = Reconstruction(weight, statistics)

        def harm(pattern: str, sparsity: float) -> float:
            pruned, _ = solver.prune(patterns.parse(pattern) or patterns.Unstructured(), sparsity)
            effects = (of_weight * (pruned - weight)).flatten(2).sum(2)
            if is_centred:
                effects += of_bias * statistics.bias_change(weight, pruned)
            first_order = float(effects.square().mean()) * layer.shape[0]
            # What is lost counts against what remains, or cutting a layer through would look cheap.
            return first_order / max(1 - statistics.error(weight, pruned), 0.01)

        harms[layer.name] = {p: [harm(p, s) for s in PROBES[p]] for p in wanted[layer.name]}
        on_layer()

    walk(
        Calibration(model, samples.fitting), layers, visit, changes_weights=False, title="Measuring"
    )
    return harms


def interpolated(
    pattern: str, harms: Sequence[float], sparsities: Sequence[float]
) -> NDArray[np.float64]:
    """Between the probes, the harm is close to a power of the odds that a weight is pruned."""
    probed, asked = (np.log(s) - np.log1p(-s) for s in map(np.array, (PROBES[pattern], sparsities)))
    logs = np.log(np.maximum.accumulate(np.maximum(harms, _LEAST)))
    beyond = np.maximum(asked - probed[-1], 0) + 1.5 * np.minimum(asked - probed[0], 0)
    result: NDArray[np.float64] = np.exp(np.interp(asked, probed, logs) + beyond)
    return result


def _some_rows(layer: Layer) -> Tensor:
    """Evenly spaced outputs, the same number from each group."""
    by_group = torch.arange(layer.shape[0]).view(layer.groups, -1)
    count = min(by_group.shape[1], math.ceil(_ROWS / layer.groups))
    return by_group[:, torch.arange(count) * by_group.shape[1] // count].flatten()


def _gradients(
    model: nn.Module,
    samples: Samples,
    variances: Sequence[float],
    layers: Sequence[Layer],
    rows: Mapping[str, Tensor],
) -> dict[str, tuple[Tensor, Tensor]]:
    """By layer, the gradients of some rows of its weight and of its bias, in each pass."""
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
        for mix in _random_mixes(model, samples, variances):
            gradient = dict(zip(params, _gradient_of(mix, params), strict=True))
            for layer in layers:
                weight = layer.oriented(gradient[layer.weight])
                bias = weight.new_zeros(len(weight)) if layer.bias is None else gradient[layer.bias]
                found[layer.name].append([t[rows[layer.name]].float() for t in (weight, bias)])
    return {
        name: (torch.stack([weight for weight, _ in own]), torch.stack([bias for _, bias in own]))
        for name, own in found.items()
    }


def _gradient_of(mix: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    if not mix.requires_grad:
        raise UserError("the harm to a layer cannot be measured: no output has a gradient")
    gradients = torch.autograd.grad(mix, tensors, materialize_grads=True)
    return [gradient.to_dense().nan_to_num(0, 0, 0) for gradient in gradients]


def _random_mixes(
    model: nn.Module, samples: Samples, variances: Sequence[float]
) -> Iterator[Tensor]:
    """Sums of the outputs with random weights, scaled so that a change's square is its harm."""
    random, varying = torch.Generator().manual_seed(0), sum(map(bool, variances))
    pieces = itertools.cycle(samples.held_out_inputs(_SAMPLES_A_PASS))
    for inputs in itertools.islice(pieces, _PASSES):
        with evaluating(model), torch.enable_grad():
            terms = [
                (output * torch.randn(output.shape, generator=random).to(output)).sum()
                / math.sqrt(variance * output.numel() * varying)
                for output, variance in zip(float_outputs(model, inputs), variances, strict=False)
                if variance and output.numel()
            ]
            mix = sum(terms, torch.zeros(()))
        yield mix


class _Gated(Rounding):
    """Adds each rounding error times a gate of zero, whose gradient is then the error's effect."""

    def __init__(self, gates: Mapping[Quantizer, Tensor]) -> None:
        self._gates = gates

    def weight(self, quantizer: Quantizer, path: str, weight: Tensor) -> Tensor:
        return self._gated(quantizer, weight, super().weight(quantizer, path, weight.detach()))

    def activation(self, quantizer: Quantizer, name: str, values: Tensor) -> Tensor:
        return self._gated(quantizer, values, super().activation(quantizer, name, values.detach()))

    def _gated(self, quantizer: Quantizer, exact: Tensor, rounded: Tensor) -> Tensor:
        return exact + self._gates[quantizer] * (rounded - exact.detach()).nan_to_num(0, 0, 0)


def rounding_harms(
    quantized: nn.Module, samples: Samples, variances: Sequence[float]
) -> dict[str, float]:
    """By module, the harm of rounding its weight and its activations."""
    named = dict(quantizers(quantized))
    gates = {quantizer: torch.zeros((), requires_grad=True) for quantizer in named.values()}
    with rounding_by(quantized, _Gated(gates)):
        mixes = _random_mixes(quantized, samples, variances)
        effects = [torch.stack(_gradient_of(mix, list(gates.values()))) for mix in mixes]
    return dict(zip(named, torch.stack(effects).square().mean(0).tolist(), strict=True))
