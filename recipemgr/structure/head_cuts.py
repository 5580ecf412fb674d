"""What changes in an attention layer, beside its projections, when it loses heads."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import nn

from recipemgr.model.names import named_modules
from recipemgr.structure.attention import HeadSelection, SelfAttention

# On each attention layer that lost heads: its cuts so far. Plain data, so it follows any copy.
_CUTS = "_heads_cut"


class HeadCut(NamedTuple):
    """One cut, as plain data that repeats it on a freshly built layer.

    Attributes:
        keep: For each head, 1 if it stays.
        sizes: The paths of the integer attributes that shrink in proportion.
        tables: The paths of the tensors that have entries for each head, with the axis of those.
        has_shared_bias: Whether the layer is given a position bias for each head.
    """

    keep: list[int]
    sizes: list[str]
    tables: dict[str, int]
    has_shared_bias: bool

    def fits(self, unit: nn.Module) -> bool:
        """Tell whether ``unit`` has the attributes and tensors that this cut changes."""
        try:
            sizes = [attrgetter(path)(unit) for path in self.sizes]
            sizes += [attrgetter(path)(unit).shape[axis] for path, axis in self.tables.items()]
        except (AttributeError, IndexError, TypeError):
            return False
        return any(self.keep) and all(type(n) is int and n % len(self.keep) == 0 for n in sizes)

    def apply(self, unit: nn.Module) -> None:
        """Make the cut, and note it on ``unit``."""
        for path in self.sizes:
            owner, _, name = path.rpartition(".")
            size = attrgetter(path)(unit) // len(self.keep) * sum(self.keep)
            setattr(unit.get_submodule(owner), name, size)
        for path, axis in self.tables.items():
            table = attrgetter(path)(unit)
            heads = table.detach().movedim(axis, 0).unflatten(0, (len(self.keep), -1))
            kept = heads[torch.tensor(self.keep, dtype=torch.bool, device=table.device)]
            table.grad, table.data = None, kept.flatten(0, 1).movedim(0, axis).contiguous()
        if self.has_shared_bias:
            HeadSelection(self.keep).install(unit)
        setattr(unit, _CUTS, [*cuts_of(unit), self._asdict()])


def cuts_of(unit: nn.Module) -> list[dict[str, Any]]:
    """List the cuts that an attention layer has had."""
    return list(vars(unit).get(_CUTS, ()))


def unfuse(model: nn.Module, name: str, replacement: nn.Module | None = None) -> nn.Module:
    """Return the named attention layer, after replacing it if it is torch's own."""
    modules = dict(named_modules(model))
    if not isinstance(unit := modules[name], nn.MultiheadAttention):
        return unit
    parent, _, child = name.rpartition(".")
    modules[parent].add_module(child, replacement := replacement or SelfAttention(unit))
    for module in modules.values():
        if isinstance(module, nn.TransformerEncoder):  # nested tensors need the fused kernel
            module.use_nested_tensor = False
    return replacement
