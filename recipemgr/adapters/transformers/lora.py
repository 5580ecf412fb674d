"""LoRA on a compressed model: merging the adapters, and tracking the base's weights."""

from __future__ import annotations

import zlib
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.names import Targets, unwrap, without_peft
from recipemgr.pruning.masks import zero_pruned
from recipemgr.report import reported_weights


def has_adapters(model: nn.Module) -> bool:
    return bool(Targets(model).adapters)


def merge_lora(model: nn.Module) -> Any:
    """Merge a peft model's adapters into its base, and keep the base's zeros.

    peft's own ``merge_and_unload`` fills every zero. Here the part of an adapter's update that
    falls on a zero is dropped, so the outputs change somewhat: evaluate the merged model.

    Args:
        model: What ``get_peft_model`` returned. It is changed in place.

    Returns:
        The base model, with no adapters. Quantized layers stay quantized.

    Raises:
        UserError: The model has no adapters that peft can merge.

    Example:
        >>> merged = merge_lora(trainer.model)  # doctest: +SKIP
    """
    peft_model: Any = unwrap(model)
    if not hasattr(peft_model, "merge_and_unload"):
        raise UserError(f"merge_lora takes a peft model with LoRA, not a {type(model).__name__}")
    adapters = Targets(peft_model).adapters
    masks = {
        without_peft(name): weight != 0
        for name, weight in reported_weights(peft_model).items()
        if name not in adapters and not weight.all()
    }
    merged = peft_model.merge_and_unload()
    for name, keep in masks.items():
        zero_pruned(merged.get_parameter(name), keep)
    return merged


class BaseWeights:
    """The weights that a peft checkpoint leaves out, although a recipe may change them."""

    def __init__(self, model: nn.Module) -> None:
        targets = Targets(model)
        self._params = {
            name: param
            for name, param in targets.parameters.items()
            if targets.adapters and name not in targets.adapters and not param.requires_grad
        }
        self._at_start = {name: _checksum(param) for name, param in self._params.items()}

    def changed(self) -> dict[str, Tensor]:
        return {
            name: param.detach()
            for name, param in self._params.items()
            if _checksum(param) != self._at_start[name]
        }

    def load(self, changed: dict[str, Tensor]) -> None:
        for name, value in changed.items():
            self._params[name].detach().copy_(value)


def _checksum(param: Tensor) -> int:
    return zlib.crc32(param.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
