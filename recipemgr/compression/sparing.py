"""Sorting a model's weights into those to prune and those to spare, for an overall sparsity."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from recipemgr.errors import UserError, warn
from recipemgr.model.names import Targets
from recipemgr.model.roles import roles_of

# Of the weights that stay non-zero, the most that dense layers may take up: those that must
# not be pruned, and each kind that is merely better off dense.
_MOST_FRAGILE, _MOST_OPTIONAL = 0.9, 0.25


@dataclass(frozen=True)
class SortedLayers:
    """The names of a model's prunable weights, each in one of three places."""

    sizes: dict[str, int]
    dense: dict[str, list[str]]  # by a phrase for their kind
    # Their scale or their size has little to do with the body's, so each is ranked alone.
    apart: list[str]
    body: list[str]

    @property
    def pruned(self) -> list[str]:
        return [*self.body, *self.apart]

    def size(self, names: Collection[str]) -> int:
        return sum(self.sizes[name] for name in names)


def sort_layers(targets: Targets, sparsity: float) -> SortedLayers:
    """Spare the layers outside the body, as far as ``sparsity`` leaves room for them."""
    sizes = {name: weight.numel() for name, weight in targets.prunable.items()}
    total = sum(sizes.values())
    if not total:
        raise UserError("the model has no prunable weights: no Linear, Conv or Embedding")
    roles = roles_of(targets)
    fragile = {"the stem": roles.stem, "the depthwise layers": roles.depthwise}
    optional = {"the embeddings": roles.embeddings, "the head": roles.head}
    dense: dict[str, list[str]] = {}
    body, apart, spared, room = list(sizes), [], 0, (1 - sparsity) * total
    for kind, members in (fragile | optional).items():
        names = [name for name in members if name in body]
        size = sum(sizes[name] for name in names)
        if len(names) in (0, len(body)):
            continue
        body = [name for name in body if name not in names]
        fits = spared + size <= _MOST_FRAGILE * room
        if fits and (kind in fragile or size <= _MOST_OPTIONAL * room):
            dense[kind], spared = names, spared + size
        else:
            apart += names
            if kind in fragile:
                warn(f"a sparsity of {sparsity:g} cannot spare {kind}")
    return SortedLayers(sizes, dense, apart, body)
