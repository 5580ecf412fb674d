"""Giving a copy of the model, such as its moving average, what the run has done to the model."""

from __future__ import annotations

from torch import nn

from recipemgr.errors import UserError
from recipemgr.model.calling import copy_model, device_of
from recipemgr.model.names import Targets, named_modules, unwrap, without_peft, without_prefixes
from recipemgr.pruning.masks import zero_pruned
from recipemgr.quantization.control import mirror
from recipemgr.recipe.run.attachment import Run
from recipemgr.structure.removed import RemovedLayer


def compress_copy(run: Run, copy: nn.Module, path: str = "") -> None:
    """Give ``copy`` the model's zeros and quantizers, and take out the same layers.

    With ``path``, it is a copy of that submodule alone.
    """
    model, copy = dict(named_modules(run.context.model))[path], unwrap(copy)
    if type(copy) is not type(model):  # AveragedModel and timm's averages hold the copy there
        copy = getattr(copy, "module", copy)
    if run.may_remove_layers:
        _match_layers(model, copy)

    targets, present = Targets(copy), set(map(_plain, Targets(model).parameters))
    params = {_plain(name): param for name, param in targets.parameters.items()}
    prefix = f"{path}." if path else ""
    masks = [(name, keep) for name, keep in run.context.masks.items() if name.startswith(prefix)]
    masks = [(_plain(name.removeprefix(prefix)), keep) for name, keep in masks]
    masks = [(name, keep) for name, keep in masks if name in present]  # not those of removed layers
    for name, keep in masks:
        if name not in params or params[name].shape != keep.shape:
            raise UserError(f"the other model has no {name} of shape {list(keep.shape)}")
    # peft merges in place, so the layers of a merged model have their quantizers already.
    merged = run.context.targets.adapters and not targets.adapters
    if not merged and any("quantization" in action.spec.kinds for action in run.actions):
        mirror(model, copy)
    for name, keep in masks:
        zero_pruned(params[name], keep)


def _plain(name: str) -> str:
    return without_peft(without_prefixes(name))


def _match_layers(model: nn.Module, copy: nn.Module) -> None:
    """Where only one of the two has a layer, do as the model does. One that is back starts anew."""
    copied = dict(named_modules(copy))
    for name, layer in named_modules(model):
        other = copied.get(name)
        if other is not None and isinstance(other, RemovedLayer) != isinstance(layer, RemovedLayer):
            parent, _, child = name.rpartition(".")
            twin = copy_model(layer, "averaging").to(device_of(copy)).train(other.training)
            copied[parent].add_module(child, twin)
