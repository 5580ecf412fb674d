"""The layers to compress: each as a matrix, and which of them form the body of a model."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from recipemgr.model.dtypes import accumulation_dtype
from recipemgr.model.layers import EMBEDDINGS, Conv, is_depthwise, output_axis
from recipemgr.model.names import Targets
from recipemgr.pruning.patterns import swap_axes


@dataclass(frozen=True, eq=False)
class Layer:
    """A prunable weight, by its name, and the module that holds it."""

    name: str
    weight: nn.Parameter
    module: nn.Module

    @property
    def path(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def is_table(self) -> bool:
        return isinstance(self.module, EMBEDDINGS)

    @property
    def groups(self) -> int:
        return self.module.groups if isinstance(self.module, Conv) else 1

    @property
    def bias(self) -> nn.Parameter | None:
        bias = getattr(self.module, "bias", None)
        return bias if isinstance(bias, nn.Parameter) else None

    @property
    def shape(self) -> torch.Size:
        """[outputs, inputs of a group, kernel...]"""
        return self.oriented(torch.empty(self.weight.shape, device="meta")).shape

    def oriented(self, tensor: Tensor) -> Tensor:
        """A tensor that is laid out like the weight as [outputs, inputs, kernel...], or back."""
        return swap_axes(tensor, self.groups) if output_axis(self.module) else tensor

    def read(self, device: torch.device | None = None) -> Tensor:
        """The weight as [outputs, inputs, kernel...], in at least single precision."""
        weight = self.weight.detach().to(device, accumulation_dtype(self.weight.dtype))
        return self.oriented(weight).clone(memory_format=torch.contiguous_format)

    def write(self, weight: Tensor) -> None:
        self.weight.detach().copy_(self.oriented(weight))


def layers_of(targets: Targets) -> dict[str, Layer]:
    """Every prunable weight of a model, by name, in the model's order."""
    return {
        name: Layer(name, weight, targets.modules[name.rpartition(".")[0]])
        for name, weight in targets.prunable.items()
    }


def body_of(targets: Targets) -> dict[str, Layer]:
    """The layers but for the embeddings, the stem, the head and the depthwise convolutions.

    A model that has nothing else keeps its stem and head in the body, and failing those, all.
    """
    tables = {id(m.weight) for m in targets.modules.values() if isinstance(m, EMBEDDINGS)}
    every = layers_of(targets)
    layers = {
        name: layer
        for name, layer in every.items()
        if id(layer.weight) not in tables and not is_depthwise(layer.module, any_multiplier=True)
    }
    if not layers:
        return every
    first = next(iter(every.values()))
    stem = {first.name} if isinstance(first.module, Conv) else set()
    head = _head(targets, layers)
    for spared in (stem | head, head):
        if body := {name: layer for name, layer in layers.items() if name not in spared}:
            return body
    return layers


def _head(targets: Targets, layers: Mapping[str, Layer]) -> set[str]:
    """What a Hugging Face model adds to its base model. Otherwise the last layer, unless that
    only ends the last of several like blocks."""
    model = targets.modules[""]
    if isinstance(base := getattr(model, "base_model", None), nn.Module):
        inside = set(base.modules())
        if outside := {name for name, layer in layers.items() if layer.module not in inside}:
            return outside
    last = list(layers.values())[-1]
    kinds = Counter(_kind(layer) for layer in layers.values())
    in_block = re.search(r"(^|\.)\d+\.", last.path) and kinds[_kind(last)] > 1
    has_tied_head = getattr(model, "get_output_embeddings", lambda: None)() not in (
        None,
        last.module,
    )
    return set() if in_block or has_tied_head else {last.name}


def _kind(layer: Layer) -> tuple[str, torch.Size]:
    return re.sub(r"\d+\.", "", layer.name), layer.weight.shape
