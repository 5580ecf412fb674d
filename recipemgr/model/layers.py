"""The kinds of layer: which parameters are weights, and where inputs and outputs lie."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from torch import Tensor, nn

from recipemgr.model.torch_compat import BatchNorm, Conv, RunningNorm

__all__ = ["BatchNorm", "Conv", "RunningNorm"]

Side = Literal["in", "out"]

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)

# The attributes that state a layer's input and output widths, and the axis of a batch of
# activations that they count. Other libraries' layers use the same names, or Conv1D's.
_WIDTH_ATTRIBUTES: dict[type, tuple[str, str, int]] = {
    Conv: ("in_channels", "out_channels", 1),
    RunningNorm: ("num_features", "num_features", 1),
    nn.GroupNorm: ("num_channels", "num_channels", 1),
    nn.Linear: ("in_features", "out_features", -1),
    nn.Embedding: ("", "embedding_dim", -1),
    nn.LayerNorm: ("normalized_shape", "normalized_shape", -1),
}
_CONV1D_WIDTHS = ("nx", "nf", -1)
_NOT_MULTIPLIED = re.compile("bias|emb|pos|token|table")


class Width(NamedTuple):
    """How many channels an activation has, and the axis that they lie on."""

    axis: int
    channels: int


def class_names(layer: nn.Module) -> list[str]:
    """Its own class first, then the bases: FSDP2, for one, gives a layer a subclass."""
    return [cls.__name__ for cls in type(layer).__mro__ if cls not in (nn.Module, object)]


def _is_transformers_conv1d(layer: nn.Module) -> bool:
    """A Linear with a transposed weight. Told by name, as transformers may not be installed."""
    return "Conv1D" in class_names(layer)


def is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or _is_transformers_conv1d(layer)


def is_depthwise(layer: nn.Module | None, *, any_multiplier: bool = False) -> bool:
    """A convolution with a group for each input: with one filter each, or ``any_multiplier``."""
    if not isinstance(layer, Conv) or not 1 < layer.groups == layer.in_channels:
        return False
    return any_multiplier or layer.out_channels == layer.in_channels


def is_prunable(layer: nn.Module, attribute: str) -> bool:
    """Whether ``__ALL_PRUNABLE__`` takes the parameter that ``layer`` holds as ``attribute``."""
    if isinstance(layer, nn.MultiheadAttention):
        return attribute.endswith("_proj_weight")
    if attribute != "weight" or is_box_decoder(layer):
        return False
    return isinstance(layer, (Conv, *EMBEDDINGS)) or is_linear(layer)


def is_box_decoder(layer: nn.Module) -> bool:
    """Whether it has the constant weights 0, 1, 2, ..., which turn bins into a box's distance.

    YOLO's heads end in such a convolution. Any change to it moves every box.
    """
    weight = layer._parameters.get("weight") if isinstance(layer, Conv) else None
    if type(weight) is not nn.Parameter or weight.is_meta or layer.bias is not None:
        return False
    bins = weight.shape[1]
    return weight.numel() == bins > 2 and weight.flatten().tolist() == list(range(bins))


def is_frozen_norm(layer: nn.Module) -> bool:
    """A batch norm with only buffers, as in detectors. Each library has its own class for it."""
    return any("FrozenBatchNorm" in name for name in class_names(layer))


def is_weight(layer: nn.Module, attribute: str, param: Tensor) -> bool:
    """A prunable weight, another matrix that a layer multiplies by, or what one is made from."""
    holders = (nn.RNNBase, nn.RNNCellBase, nn.Bilinear, nn.utils.parametrize.ParametrizationList)
    other = isinstance(layer, holders) or attribute.endswith(("weight_orig", "weight_v"))
    if is_prunable(layer, attribute) or (other and param.dim() > 1):
        return True
    is_own_weight = attribute == "weight" and _is_matrix(layer, param)  # such as a router's
    return is_own_weight or is_fused_experts(layer, attribute, param)


def is_fused_experts(layer: nn.Module, attribute: str, param: Tensor) -> bool:
    """Whether a parameter holds the matrices of several experts, with no Linear for each."""
    if isinstance(layer, (Conv, nn.Bilinear)) or _NOT_MULTIPLIED.search(attribute):
        return False
    stacked = param.dim() == 3 and min(param.shape) > 1 and not attribute.startswith("original")
    return _is_matrix(layer, param) and (stacked or "Expert" in type(layer).__name__)


def _is_matrix(layer: nn.Module, param: Tensor) -> bool:
    is_norm = any("Norm" in name for name in class_names(layer))
    return not is_norm and sum(size > 1 for size in param.shape) > 1


def output_axis(layer: nn.Module) -> int:
    """The axis of the weight that counts outputs: 1 for ConvTranspose and Conv1D, else 0.

    An embedding's rows count as outputs, as they do in a head that is tied to it.
    """
    return int(getattr(layer, "transposed", False) is True or _is_transformers_conv1d(layer))


def input_axis(layer: nn.Module) -> int:
    """The axis of the weight that counts inputs."""
    return 1 - output_axis(layer)


def width_attribute(layer: nn.Module, side: Side) -> str | None:
    """The name of the attribute in which ``layer`` states the width of ``side``."""
    return next((name for name, _ in _stated_widths(layer, side)), None)


def width_of(layer: nn.Module, side: Side) -> Width | None:
    """The channels of the layer's input or output. None if the layer does not state them."""
    if isinstance(layer, nn.MultiheadAttention):
        return Width(-1, layer.embed_dim)
    if isinstance(layer, (nn.RNNBase, nn.RNNCellBase)):
        directions = 2 if getattr(layer, "bidirectional", False) else 1
        outputs = directions * (getattr(layer, "proj_size", 0) or layer.hidden_size)
        return Width(-1, outputs if side == "out" else layer.input_size)
    return next((width for _, width in _stated_widths(layer, side)), None)


def channel_axis(layer: nn.Module) -> int:
    """For a convolution or a Linear, counted from the end, since the batch axis may be absent."""
    return -1 - len(getattr(layer, "kernel_size", ()))


def _stated_widths(layer: nn.Module, side: Side) -> Iterator[tuple[str, Width]]:
    own = [names for kind, names in _WIDTH_ATTRIBUTES.items() if isinstance(layer, kind)]
    for inputs, outputs, axis in own or [*_WIDTH_ATTRIBUTES.values(), _CONV1D_WIDTHS]:
        name = outputs if side == "out" else inputs
        width = getattr(layer, name, None)
        if isinstance(width := width[-1] if isinstance(width, tuple) else width, int):
            yield name, Width(channel_axis(layer) if isinstance(layer, Conv) else axis, width)
