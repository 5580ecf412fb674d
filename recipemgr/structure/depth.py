"""A Transformers model that has lost blocks, as a shallower model of the same class.

``from_pretrained`` builds as many blocks as the config says, and gives a missing one random
weights. So the blocks that are left are numbered again, and the config gets their number.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from recipemgr.model.calling import copy_sharing_tensors
from recipemgr.structure.removed import RemovedLayer
from recipemgr.structure.saving import call_adapter

_Kept = dict[str, list[int]]  # by the name of a list of blocks, the places that still hold one


def _save_pretrained(*args: Any, **kwargs: Any) -> Any:
    """Stand in for a model's method in the pickles of release 0.1.0, which name this function."""
    return call_adapter("save_pretrained", *args, **kwargs)


def without_gaps(model: Any) -> Any:
    """A copy that shares the model's tensors. It keeps the gaps if no config describes it."""
    model = copy_sharing_tensors(model, "saving a model")
    kept = {
        name: [place for place, block in enumerate(blocks) if not isinstance(block, RemovedLayer)]
        for name, blocks in model.named_modules()
        if isinstance(blocks, nn.ModuleList) and any(isinstance(b, RemovedLayer) for b in blocks)
    }
    config = next(_shallower_configs(model, kept), None) if kept else None
    if config is not None:
        model.config = config
        for name in kept:
            blocks = model.get_submodule(name)
            for place in sorted(set(range(len(blocks))) - set(kept[name]), reverse=True):
                del blocks[place]
    return model


def _shallower_configs(model: Any, kept: _Kept) -> Iterator[Any]:
    """The configs that build the kept blocks as they are. A block may depend on its place."""
    depths = {name: len(model.get_submodule(name)) for name in kept}
    whole = _skeleton(model, model.config)
    for fields in itertools.product(*(_depth_fields(model.config, n) for n in depths.values())):
        config = copy.deepcopy(model.config)
        for (name, places), (path, field) in zip(kept.items(), fields, strict=True):
            part = getattr(config, path) if path else config
            for key, value in list(vars(part).items()):
                is_by_block = "layer" in key or "window" in key
                if is_by_block and isinstance(value, list) and len(value) == depths[name]:
                    setattr(part, key, [value[place] for place in places])
            setattr(part, field, len(places))
        try:
            shallower = _skeleton(model, config)
        except Exception:  # an architecture's own code checks the config, and may raise anything
            continue
        if _blocks(shallower, {}) == _blocks(whole, kept):
            yield config


def _depth_fields(config: Any, depth: int) -> list[tuple[str, str]]:
    """The fields, of the config or of one in it, that may give the length of a list of blocks."""
    parts = {"": config} | {key: getattr(config, key) for key in config.sub_configs}
    return [
        (path, key)
        for path, part in parts.items()
        for key, value in getattr(part, "__dict__", {}).items()
        if type(value) is int and value == depth and ("layer" in key or "depth" in key)
    ]


def _skeleton(model: nn.Module, config: Any) -> nn.Module:
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return type(model)(copy.deepcopy(config))


def _blocks(model: nn.Module, kept: _Kept, name: str = "") -> list[Any]:
    """What the modules are, apart from their weights and their numbers, in order."""
    settings = {
        key: value
        for key, value in vars(model).items()
        if isinstance(value, (int, float, str, type(None)))
        and not any(word in key for word in ("layer_idx", "layer_id", "num_layers", "n_layers"))
    }
    shapes = [param.shape for param in model.parameters(recurse=False)]
    children = [
        _blocks(child, kept, f"{name}.{key}" if name else key)
        for key, child in model.named_children()
        if name not in kept or int(key) in kept[name]
    ]
    return [type(model), settings, shapes, children]
