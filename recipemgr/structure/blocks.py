"""Finding the blocks of a model: the repeated parts that it runs one after another."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from recipemgr.model.calibration import Calibration
from recipemgr.model.calling import tensors_in
from recipemgr.model.names import named_modules
from recipemgr.structure.removed import RemovedLayer

_LISTS = (nn.Sequential, nn.ModuleList)


def all_blocks(model: nn.Module) -> list[str]:
    """Name the members of lists that have several weights, but not their stages or their parts."""
    modules = dict(named_modules(model))
    members = {
        name: module
        for name, module in modules.items()
        if name and isinstance(modules[name.rpartition(".")[0]], _LISTS)
        if not isinstance(module, _LISTS) and sum(p.dim() > 1 for p in module.parameters()) > 1
    }

    def is_stage(name: str) -> bool:
        inside = [type(module) for other, module in members.items() if other.startswith(f"{name}.")]
        return len(set(inside)) < len(inside)

    blocks = [name for name in members if not is_stage(name)]
    return [name for name in blocks if not any(name.startswith(f"{other}.") for other in blocks)]


def blocks_of(calibration: Calibration) -> list[str]:
    """Name the blocks that ``LayerPruningModifier`` can remove, by trying it on one sample."""
    model = calibration.model
    modules = dict(named_modules(model))
    batch = calibration.first(1).batches[0]
    keep_shape: set[str] = set()

    def note(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        given, result = (next(tensors_in(side), None) for side in ((args, kwargs), output))
        if given is not None and result is not None and given.shape == result.shape:
            keep_shape.add(name)

    def shapes() -> list[Any]:
        return [tensor.shape[1:] for tensor in tensors_in(calibration.output(batch))][:1]

    def runs_without(names: list[str]) -> bool:
        with ExitStack() as stack:
            for parent, _, child in (name.rpartition(".") for name in names):
                siblings = modules[parent]
                stack.callback(siblings.add_module, child, block := siblings.get_submodule(child))
                siblings.add_module(child, RemovedLayer(block))
            try:
                return shapes() == wanted
            except Exception:  # the model may complain in any way
                return False

    blocks = all_blocks(model)
    with calibration.inference():
        with ExitStack() as hooks:
            for name in blocks:
                hook = partial(note, name)
                hooks.enter_context(modules[name].register_forward_hook(hook, with_kwargs=True))
            wanted = shapes()
        blocks = [name for name in blocks if name in keep_shape]
        return blocks if runs_without(blocks) else [b for b in blocks if runs_without([b])]
