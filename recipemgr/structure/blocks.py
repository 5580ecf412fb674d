"""Finding the blocks of a model: the repeated parts that it runs one after another."""

from __future__ import annotations

from torch import nn

from recipemgr.model.names import named_modules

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
