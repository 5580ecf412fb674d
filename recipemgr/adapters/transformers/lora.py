"""LoRA on a compressed model: merging the adapters, and tracking the base's weights."""

from __future__ import annotations

import warnings
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.calling import copy_model
from recipemgr.model.history import recipes_followed, remember_recipes
from recipemgr.model.names import Targets, unwrap
from recipemgr.quantization.coverage import weight_uses
from recipemgr.quantization.install import quantizers, remove
from recipemgr.storage.packing import rounded
from recipemgr.structure.saving import is_peft_model

# How much of the adapters' update must be left once the merged weights are rounded again.
_LEAST_KEPT = 0.8
# Under 8 bits, how much noise that rounding may add, as a share of the update's squared size.
_MOST_NOISE = 0.25


def merge_lora(model: nn.Module, *, dequantize: bool = False) -> Any:
    """Merge a peft model's adapters into its base, and keep the base's zeros.

    An adapter's update is dense. Here the part of it that falls on zeros is dropped, and the rest
    is divided by the fraction of weights that are kept. An update of low rank then has about the
    same effect, but evaluate the merged model.

    Args:
        model: What ``get_peft_model`` returned. It is changed in place.
        dequantize: Whether the layers that have adapters become float ones. Otherwise their merged
            weights are rounded again.

    Returns:
        The base model, with no adapters.

    Raises:
        UserError: The model has no adapters that peft can merge, or rounding would lose what they
            have learnt. The model is then unchanged.

    Example:
        >>> merged = merge_lora(trainer.model)  # doctest: +SKIP
    """
    if not hasattr(unwrap(model), "merge_and_unload"):
        raise UserError(f"merge_lora takes a peft model with LoRA, not a {type(model).__name__}")
    return merge(unwrap(model), {}, dequantize=dequantize)


def merge(model: Any, options: dict[str, Any], *, dequantize: bool = False) -> Any:
    """Do what ``merge_lora`` does. ``options`` are keywords for peft's own merge of a layer."""
    recipes = recipes_followed(model)
    layers = [part for part in model.modules() if "base_layer" in part._modules and not part.merged]
    if not dequantize:
        _refuse_to_round_away(layers, options)
    for layer in layers:
        masks = _masks_of(layer.get_base_layer())  # before rounding makes more zeros
        if dequantize:
            _dequantize(model, layer.get_base_layer())
        _merge_layer(layer, masks, options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*already merged")
        tuner = model.base_model if is_peft_model(model) else model
        merged = tuner.merge_and_unload(**options)
    remember_recipes(merged, recipes)
    return merged


def _refuse_to_round_away(layers: list[Any], options: dict[str, Any]) -> None:
    """Merge a copy of each quantized layer, and compare what its weights gain with the update."""
    size = kept = noise = 0.0
    for layer in (layer for layer in layers if weight_uses(layer.get_base_layer())):
        twin = copy_model(layer, "merging adapters")
        uses = [own[0] for own in weight_uses(twin.get_base_layer()).values()]
        before = [(use.weight.detach().float().clone(), rounded(use.weight, use)) for use in uses]
        _merge_layer(twin, _masks_of(twin.get_base_layer()), options)
        for use, (exact, on_grid) in zip(uses, before, strict=True):
            update = use.weight.detach().float() - exact
            gained = rounded(use.weight, use).float() - on_grid.float()
            size += float(update.square().sum())
            kept += float((gained * update).sum())
            noise += float((gained - update).square().sum()) if use.format.bits < 8 else 0.0
    if kept < _LEAST_KEPT * size or noise > _MOST_NOISE * size:
        raise UserError(
            "the adapters' update is too small for the steps of the quantized weights, so rounding "
            "the merged weights would lose it. Keep the adapters, which save_pretrained saves "
            "with their base, or get those layers in float with merge_lora(model, dequantize=True)"
        )


def _dequantize(model: nn.Module, layer: nn.Module) -> None:
    """Give a layer the weights that it has computed with, and take its quantizers away."""
    for weight, uses in weight_uses(layer).items():
        weight.detach().copy_(rounded(weight, uses[0]))
    remove(model, [quantizer for _, quantizer in quantizers(layer)])


def _masks_of(layer: nn.Module) -> dict[str, Tensor]:
    """Say, for each weight of the layer that has zeros, where it has none."""
    own = layer.named_parameters(recurse=False)
    return {name: weight != 0 for name, weight in own if weight.dim() > 1 and not weight.all()}


def _merge_layer(layer: Any, masks: dict[str, Tensor], options: dict[str, Any]) -> None:
    base = layer.get_base_layer()
    before = {name: base.get_parameter(name).detach().clone() for name in masks}
    layer.merge(**options)
    for name, kept in masks.items():
        weight = base.get_parameter(name).detach()
        update = (weight.float() - before[name]) / _density(kept)
        weight.copy_(torch.where(kept, before[name] + update, 0.0))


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
