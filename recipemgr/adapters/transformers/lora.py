"""LoRA on a compressed model: merging the adapters, and tracking the base's weights."""

from __future__ import annotations

import warnings
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.history import recipes_followed, remember_recipes
from recipemgr.model.names import Targets, unwrap


def merge_lora(model: nn.Module) -> Any:
    """Merge a peft model's adapters into its base, and keep the base's zeros.

    peft's own ``merge_and_unload`` fills every zero. Here the part of an adapter's update that
    falls on zeros is dropped, and the rest is divided by the fraction of weights that are kept.
    An update of low rank then has about the same effect, but evaluate the merged model.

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
    recipes = recipes_followed(peft_model)
    for layer in peft_model.modules():
        if "base_layer" in layer._modules and not layer.merged:
            _merge_layer(layer)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*already merged")
        merged = peft_model.merge_and_unload()
    remember_recipes(merged, recipes)
    return merged


def _merge_layer(layer: Any) -> None:
    base = layer.get_base_layer()
    sparse = {
        name: weight.detach().clone()
        for name, weight in base.named_parameters(recurse=False)
        if weight.dim() > 1 and not weight.all()
    }
    layer.merge()
    for name, before in sparse.items():
        weight, kept = base.get_parameter(name).detach(), before != 0
        update = (weight.float() - before) / _density(kept)
        weight.copy_(torch.where(kept, before + update, 0.0))


def _density(kept: Tensor) -> float:
    """The fraction of the weights that are kept, among the channels that have any."""
    matrix = kept.flatten(1)
    live = int(matrix.any(0).sum()) * int(matrix.any(1).sum())
    return int(matrix.sum()) / live if live else 1.0


class BaseWeights:
    """The weights that a peft checkpoint leaves out, although a recipe may change them."""

    def __init__(self, model: nn.Module) -> None:
        targets = Targets(model)
        self._params = {
            name: param
            for name, param in targets.parameters.items()
            if targets.adapters and name not in targets.adapters and not param.requires_grad
            if type(param) is nn.Parameter and not param.is_meta  # a recipe changes no others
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
