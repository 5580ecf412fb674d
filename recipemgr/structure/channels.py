"""The channels of single layers: ranking them, masking them and cutting them out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.model.dtypes import accumulation_dtype
from recipemgr.model.layers import (
    Conv,
    RunningNorm,
    Side,
    is_depthwise,
    is_frozen_norm,
    is_linear,
    output_axis,
    width_attribute,
)

_PER_CHANNEL = ("weight", "bias", "running_mean", "running_var")


@dataclass(frozen=True)
class Port:
    """Where the channels of a group enter or leave one layer."""

    layer: str
    side: Side
    # [channels, k]: a channel has k positions, as after a flatten, and a cat shifts them.
    positions: Tensor


@dataclass(frozen=True)
class Group:
    """Channels that several layers share, and so can only lose together."""

    ports: tuple[Port, ...]
    # The channels form this many equal sections, and each section must lose the same number,
    # because a grouped convolution reads them.
    sections: int = 1

    @property
    def width(self) -> int:
        return len(self.ports[0].positions)

    def lowest(self, scores: Tensor, count: int) -> Tensor:
        """Which channels to keep so that each section loses its ``count`` lowest scores."""
        order = scores.cpu().view(self.sections, -1).argsort(dim=1, stable=True)
        keep = torch.ones_like(order, dtype=torch.bool)
        return keep.scatter_(1, order[:, :count], False).flatten()


def mixes_channels(layer: nn.Module) -> bool:
    """Whether it has an "in" side. Other layers pass each channel through on its own."""
    return _has_matrix(layer) and not is_depthwise(layer)


def _has_matrix(layer: nn.Module) -> bool:
    return isinstance(layer, Conv) or is_linear(layer)


def size_attributes(layer: nn.Module) -> dict[Side, str]:
    """The attribute that holds the width of each side; none if the layer cannot be resized."""
    if isinstance(layer, nn.PReLU):
        return {"out": "num_parameters"}
    if is_frozen_norm(layer):
        return {"out": "num_features"}
    if not _has_matrix(layer) and not isinstance(layer, RunningNorm):
        return {}
    sides: tuple[Side, ...] = ("in", "out") if mixes_channels(layer) else ("out",)
    return {side: name for side in sides if (name := width_attribute(layer, side))}


def widths(layer: nn.Module) -> dict[Side, int]:
    if is_frozen_norm(layer):  # which need not state its width
        return {"out": len(layer.get_buffer("running_mean"))}
    return {side: getattr(layer, name) for side, name in size_attributes(layer).items()}


def sections(layer: nn.Module) -> int:
    return getattr(layer, "groups", 1) if mixes_channels(layer) else 1


def _is_rows(layer: nn.Module, side: Side) -> bool:
    """Whether ``side`` is the first axis of the weight."""
    transposed = mixes_channels(layer) and output_axis(layer) == 1
    return (side == "out") != transposed


def magnitudes(layer: Any, side: Side) -> Tensor:
    """The L2 norm of the weights at each position of one side."""
    weight = layer.weight.detach()
    dtype = accumulation_dtype(weight.dtype)
    norms: Tensor
    if _is_rows(layer, side):
        norms = torch.linalg.vector_norm(weight.reshape(len(weight), -1), dim=1, dtype=dtype)
    else:
        blocks = weight.unflatten(0, (sections(layer), -1))
        norms = torch.linalg.vector_norm(blocks, dim=(1, *range(3, blocks.dim())), dtype=dtype)
    return norms.flatten().cpu()


def _plane(layer: Any, side: Side, keep: Tensor) -> Tensor:
    """``keep`` as a mask of the weight's first axis, or of its first two."""
    keep = keep.to(layer.weight.device)
    if _is_rows(layer, side):
        return keep
    runs = keep.view(sections(layer), -1)
    return runs.repeat_interleave(len(layer.weight) // len(runs), dim=0)


def masks(layer: Any, kept: Mapping[Side, Tensor]) -> dict[str, Tensor]:
    """For each parameter of ``layer`` that ``kept`` touches, a mask that broadcasts to it."""
    if layer.weight is None or isinstance(layer, nn.PReLU) or is_frozen_norm(layer):
        return {}
    found = {"weight": torch.ones((), dtype=torch.bool, device=layer.weight.device)}
    for side, keep in kept.items():
        plane = _plane(layer, side, keep)
        plane = plane.view(*plane.shape, *[1] * (layer.weight.dim() - plane.dim()))
        found["weight"] = found["weight"] & plane
    if "out" in kept and layer.bias is not None:
        found["bias"] = kept["out"].to(layer.bias.device)
    return found


def by_layer(
    layers: Mapping[str, nn.Module], choices: Iterable[tuple[Group, Tensor]]
) -> dict[str, dict[Side, Tensor]]:
    """The positions that each layer keeps, given the channels that each group keeps."""
    kept: dict[str, dict[Side, Tensor]] = {}
    for group, keep in choices:
        for port in group.ports:
            everything = torch.ones(widths(layers[port.layer])[port.side], dtype=torch.bool)
            positions = kept.setdefault(port.layer, {}).setdefault(port.side, everything)
            positions[port.positions[~keep]] = False
    return kept


def cut(layer: Any, kept: Mapping[Side, Tensor]) -> None:
    """Drop the positions that ``kept`` does not mark. Parameters keep their identity."""
    attributes, depthwise = size_attributes(layer), is_depthwise(layer)
    for side, keep in kept.items():
        if _has_matrix(layer):
            weight, plane = layer.weight.detach(), _plane(layer, side, keep)
            smaller = weight[plane]
            if plane.dim() == 2:
                smaller = smaller.unflatten(0, (len(weight), -1))
            if weight.dim() == 4 and not weight.is_contiguous():
                smaller = smaller.contiguous(memory_format=torch.channels_last)
            _replace(layer.weight, smaller)
        for name in _PER_CHANNEL if side == "out" else ():
            tensor = getattr(layer, name, None)
            if tensor is not None and tensor.dim() == 1:
                _replace(tensor, tensor.detach()[keep.to(tensor.device)])
    for side, keep in kept.items():
        setattr(layer, attributes[side], int(keep.sum()))
    if depthwise:
        layer.in_channels = layer.groups = layer.out_channels


def _replace(tensor: Tensor, data: Tensor) -> None:
    tensor.grad = None
    tensor.data = data
