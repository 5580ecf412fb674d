"""The layers to compress, each seen as a matrix from its inputs to its outputs."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from recipemgr.model.dtypes import accumulation_dtype
from recipemgr.model.layers import EMBEDDINGS, Conv, output_axis
from recipemgr.model.names import Targets
from recipemgr.model.roles import roles_of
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
        """The weight's shape as [outputs, inputs of a group, kernel...]."""
        return self.oriented(torch.empty(self.weight.shape, device="meta")).shape

    def oriented(self, tensor: Tensor) -> Tensor:
        """Turn a tensor from the weight's layout to [outputs, inputs, kernel...], or back."""
        return swap_axes(tensor, self.groups) if output_axis(self.module) else tensor

    def read(self, device: torch.device | None = None) -> Tensor:
        """Copy the weight as [outputs, inputs, kernel...], in at least single precision."""
        weight = self.weight.detach().to(device, accumulation_dtype(self.weight.dtype))
        return self.oriented(weight).clone(memory_format=torch.contiguous_format)

    def write(self, weight: Tensor) -> None:
        self.weight.detach().copy_(self.oriented(weight))


def layers_of(targets: Targets) -> dict[str, Layer]:
    """Return every prunable weight of a model, by name, in the model's order."""
    return {
        name: Layer(name, weight, targets.modules[name.rpartition(".")[0]])
        for name, weight in targets.prunable.items()
    }


def body_of(targets: Targets) -> dict[str, Layer]:
    """Return the layers that are compressed by default, which ``roles_of`` calls the body."""
    every = layers_of(targets)
    return {name: every[name] for name in roles_of(targets).body}
