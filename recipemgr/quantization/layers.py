"""How quantization treats each kind of layer."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from recipemgr.model.layers import (
    EMBEDDINGS,
    BatchNorm,
    Conv,
    Side,
    Width,
    class_names,
    is_frozen_norm,
    is_linear,
    is_prunable,
    width_of,
)

Kind = Literal[
    "conv", "linear", "attention", "norm", "layer_norm", "relu", "activation", "pool", "max",
    "softmax", "passive", "other",
]  # fmt: skip
POOLS = ("pool", "max")

# These only move, drop or score values. The last three are torchvision's and timm's.
_PASSIVE = {"Identity", "Flatten", "Unflatten", "_DropoutNd", "_Loss"}
_PASSIVE |= {"Permute", "StochasticDepth", "DropPath"}
_POOLS = {"_AvgPoolNd", "_AdaptiveMaxPoolNd", "_AdaptiveAvgPoolNd"}
# The activations that have integer kernels, besides ReLU.
_ACTIVATIONS = (nn.SiLU, nn.Hardswish, nn.Sigmoid, nn.Hardsigmoid, nn.LeakyReLU)
# Each library has its own classes for these, so they are told by name.
_LAYER_NORM = re.compile(r"(layer|rms)norm(\dd)?$", re.IGNORECASE)


def kind_of(module: nn.Module) -> Kind:
    names = set(class_names(module))
    if isinstance(module, Conv):
        return "conv"
    if isinstance(module, BatchNorm) or is_frozen_norm(module):
        return "norm"
    if any(map(_LAYER_NORM.search, names)):
        return "layer_norm"
    if isinstance(module, nn.MultiheadAttention):
        return "attention"
    if isinstance(module, _ACTIVATIONS):
        return "activation"
    if isinstance(module, (nn.ReLU, nn.ReLU6)):
        return "relu"
    if isinstance(module, (nn.Softmax, nn.LogSoftmax)):
        return "softmax"
    if is_linear(module) or "Linear" in names:  # such as peft's
        return "linear"
    if "_MaxPoolNd" in names:
        return "max"
    return "pool" if names & _POOLS else "passive" if names & _PASSIVE else "other"


def is_leaf(module: nn.Module) -> bool:
    if isinstance(module, nn.Sequential):
        return False
    whole = isinstance(module, nn.MultiheadAttention)
    return whole or set(module._modules) <= {"parametrizations"}


def weight_names(module: nn.Module) -> list[str]:
    """The parameters that can be held as integers."""
    if getattr(module, "max_norm", None) is not None:  # it would renormalize the rounded copy
        return []
    names = [n for n, p in module._parameters.items() if p is not None and is_prunable(module, n)]
    return [*names, "out_proj.weight"] if isinstance(module, nn.MultiheadAttention) else names


def holder_of(module: nn.Module, path: str) -> tuple[nn.Module, str]:
    """The module that has the attribute at the end of a dotted ``path``, and its name."""
    *parents, name = path.split(".")
    for parent in parents:
        module = getattr(module, parent)
    return module, name


def input_names(module: nn.Module) -> tuple[str, ...]:
    """The arguments that carry activations. Later ones may be masks, which must stay exact."""
    if isinstance(module, EMBEDDINGS):
        return ()
    count = 3 if isinstance(module, nn.MultiheadAttention) else 1
    return tuple(inspect.signature(type(module).forward).parameters)[1 : 1 + count]


def per_channel_width(module: nn.Module, side: Side) -> Width | None:
    """The channels of an activation, for the layers that can have a range for each."""
    return width_of(module, side) if isinstance(module, (Conv, nn.Linear, BatchNorm)) else None


def gain_of(norm: Any) -> Tensor:
    """What a batch norm multiplies each channel by, once it is folded."""
    gain = torch.rsqrt(norm.running_var.float() + getattr(norm, "eps", 1e-5))
    return gain if norm.weight is None else gain * norm.weight.detach()


def slow_path(module: nn.Module) -> dict[str, Any]:
    """Attributes that stop torch's fused transformer kernels from bypassing the layers."""
    if isinstance(module, nn.TransformerEncoderLayer):
        return {"activation_relu_or_gelu": 0}
    return {"use_nested_tensor": False} if isinstance(module, nn.TransformerEncoder) else {}


def stand_in(module: nn.Module, changes: dict[str, Any]) -> nn.Module:
    """A module that shares all of ``module`` but for some dotted attributes."""
    twin = object.__new__(type(module))
    twin.__dict__.update(module.__dict__)
    for path, value in changes.items():
        name, _, rest = path.partition(".")
        twin.__dict__[name] = stand_in(getattr(twin, name), {rest: value}) if rest else value
    return twin


def run_on_stand_in(module: nn.Module, changes: dict[str, Any], run: Callable[[Any], Any]) -> Any:
    """``run(module)`` with some attributes changed, which other threads must not see."""
    if not changes or is_dynamo_compiling():
        return run_in_place(module, changes, run)
    twin = stand_in(module, changes)
    given = dict(vars(twin))
    result = run(twin)
    vars(module).update({k: v for k, v in vars(twin).items() if given.get(k, twin) is not v})
    return result


def run_in_place(module: nn.Module, changes: dict[str, Any], run: Callable[[Any], Any]) -> Any:
    """``run(module)`` with some attributes changed on the module itself, and then restored."""
    if not changes:
        return run(module)
    before = {path: _exchange(module, path, value) for path, value in changes.items()}
    try:
        return run(module)
    finally:
        for path, value in before.items():
            _exchange(module, path, value)


def _exchange(module: nn.Module, path: str, value: Any) -> Any:
    holder, name = holder_of(module, path)
    before = getattr(holder, name)
    if name in holder._parameters:
        holder._parameters[name] = value
    else:
        setattr(holder, name, value)
    return before
