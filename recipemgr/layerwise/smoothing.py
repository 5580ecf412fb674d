"""Moving the outliers of activations into weights: SmoothQuant (arXiv:2211.10438)."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.layerwise.dataflow import Dataflow, Operation
from recipemgr.layerwise.layers import Layer
from recipemgr.layerwise.passes import Weights, first_outputs
from recipemgr.layerwise.pipeline import walk
from recipemgr.layerwise.statistics import Statistics
from recipemgr.model.calibration import Calibration
from recipemgr.model.layers import RunningNorm, class_names, input_axis, output_axis


@dataclass(frozen=True)
class Link:
    """A module whose outputs are to be divided, and the layers that are to make up for that."""

    name: str
    source: Any
    readers: Sequence[Layer]
    offset: float = 0.0  # Gemma's norms multiply by 1 + weight

    @property
    def width(self) -> int:
        width: int = self.source.weight.shape[output_axis(self.source)]
        return width

    def rescale(self, scales: Tensor) -> None:
        weight = self.source.weight.detach()
        divisors = _along(scales, weight, output_axis(self.source))
        weight.copy_((weight.to(scales.dtype) + self.offset) / divisors - self.offset)
        if (bias := getattr(self.source, "bias", None)) is not None:
            bias.detach().div_(scales.to(bias.device))
        self._multiply_readers(scales)

    def _multiply_readers(self, scales: Tensor) -> None:
        for reader in self.readers:
            reader.weight.detach().mul_(_along(scales, reader.weight, input_axis(reader.module)))

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """Rescale every other channel by 2, which can be undone exactly."""
        scales = 1.0 + torch.arange(self.width) % 2
        saved = {param: param.detach().clone() for param in self.source.parameters(recurse=False)}
        self.rescale(scales)
        try:
            yield
        finally:
            self._multiply_readers(1 / scales)
            for param, values in saved.items():
                param.detach().copy_(values)


def _along(scales: Tensor, weight: Tensor, axis: int) -> Tensor:
    return scales.to(weight.device).view(-1, *[1] * (weight.dim() - 1 - axis))


def links_after_norms(
    calibration: Calibration, modules: Mapping[str, nn.Module], layers: Sequence[Layer]
) -> list[Link]:
    """Pair each layer norm with those of ``layers`` that read its output."""
    by_name = {layer.name: layer for layer in layers if layer.groups == 1}
    flow = Dataflow(Weights(calibration, {name: layer.weight for name, layer in by_name.items()}))
    norms: dict[Operation | None, str] = {}

    def note_output(name: str, module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor) and (producer := flow.producer_of(output)):
            norms[producer] = name

    with ExitStack() as stack:
        for name, module in modules.items():
            if _is_layer_norm(module):
                stack.enter_context(module.register_forward_hook(partial(note_output, name)))
        first_outputs(calibration, flow)
    readers: dict[str, dict[str, Layer]] = {}
    for operation in flow.operations:
        source = operation.source
        while source and source not in norms and source.is_view:
            source = next(iter(source.inputs), None)
        if source in norms:  # of attention's weights, the first reads its input
            name = operation.weights[0]
            readers.setdefault(norms[source], {})[name] = by_name[name]
    links = (Link(name, modules[name], list(own.values())) for name, own in readers.items())
    return [link for link in links if all(r.shape[1] == link.width for r in link.readers)]


def _is_layer_norm(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    is_norm = any("Norm" in name for name in class_names(module))
    has_gains = isinstance(weight, nn.Parameter) and weight.dim() == 1
    return is_norm and has_gains and not isinstance(module, RunningNorm)


def exact_links(calibration: Calibration, links: Sequence[Link]) -> list[Link]:
    """Find, by trying, the links that can be rescaled without changing the model's outputs.

    That fails where something else reads the source, as the residual stream does in BERT.
    """
    expected = first_outputs(calibration)

    def keeps_outputs(some: Sequence[Link]) -> bool:
        with ExitStack() as stack:
            for link in some:
                stack.enter_context(link.on_trial())
            found = first_outputs(calibration)
        # Halving is exact, but adding an offset rounds.
        rounding = max(torch.finfo(link.source.weight.dtype).eps * link.offset for link in some)
        return all(
            a.shape == b.shape and (a - b).norm() <= (1e-4 + 8 * rounding) * b.norm()
            for a, b in zip(found, expected, strict=True)
        )

    shifted = [replace(link, offset=float(link.source.weight.dim() == 1)) for link in links]
    for candidates in (links, shifted):
        if not candidates or keeps_outputs(candidates):
            return list(candidates)
    return [link for link in links if keeps_outputs([link])]


def smoothing_scales(activations: Tensor, weights: Tensor, strength: float) -> Tensor:
    """Compute the divisors from the largest activation and weight of each input channel."""
    scales: Tensor = activations**strength / weights ** (1 - strength)
    return scales.where((activations > 0) & (weights > 0), 1.0)


def smooth(calibration: Calibration, links: Sequence[Link], strength: float) -> None:
    """Rescale the links, by the peaks of the calibration data."""
    peaks: dict[str, Tensor] = {}

    def note(layer: Layer, statistics: Statistics) -> None:
        assert statistics.peaks is not None
        peaks[layer.name] = statistics.peaks.view(layer.shape[1], -1).amax(1).cpu()

    readers = {reader.name: reader for link in links for reader in link.readers}
    layers = list(readers.values())
    walk(calibration, layers, note, with_gram=False, changes_weights=False, title="Smoothing")
    for link in links:
        if seen := [peaks[reader.name] for reader in link.readers if reader.name in peaks]:
            columns = (r.read().abs().transpose(0, 1).flatten(1).amax(1) for r in link.readers)
            largest = torch.stack([column.cpu() for column in columns]).amax(0)
            link.rescale(smoothing_scales(torch.stack(seen).amax(0), largest, strength))
