"""Feeding a model one batch, in any of the shapes that loaders give it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

_LABELS = ("label", "labels", "target", "targets", "y")


def arguments_for(model: nn.Module, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Spread a sequence or a mapping over the arguments of ``forward``, where it fits them.

    Keys that ``forward`` does not take, such as labels, are left out.
    """
    taken = inspect.signature(model.forward).parameters.values()
    named = [p.name for p in taken if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if isinstance(inputs, Mapping):
        if any(p.kind == p.VAR_KEYWORD for p in taken):
            return (), {k: v for k, v in inputs.items() if k in named or k not in _LABELS}
        if any(key in named for key in inputs):
            return (), {key: value for key, value in inputs.items() if key in named}
        data = [v for k, v in inputs.items() if k not in _LABELS and isinstance(v, Tensor)]
        lone = len(data) == 1 and data[0].is_floating_point() and not _takes_mapping(model)
        return ((data[0] if lone else inputs),), {}
    if isinstance(inputs, (list, tuple)):
        spreads = len(inputs) <= len(named) or any(p.kind == p.VAR_POSITIONAL for p in taken)
        return (tuple(inputs) if spreads else (inputs,)), {}
    return (inputs,), {}


def _takes_mapping(model: nn.Module) -> bool:
    first = next(iter(inspect.signature(model.forward).parameters.values()))
    hint = f"{first.name} {first.annotation}".lower()
    return any(word in hint for word in ("batch", "dict", "mapping", "sample"))


def on_device(value: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), value)
