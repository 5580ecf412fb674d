"""How an overall sparsity is distributed over tensors: uniformly, globally, or by shape."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

Strategy = Literal["uniform", "erdos_renyi", "erdos_renyi_kernel"]

# A tensor's density is proportional to the sum of these axes over their product.
_AXES = {"erdos_renyi": slice(2), "erdos_renyi_kernel": slice(None)}


@dataclass(frozen=True)
class Distribution:
    """Each of ``groups`` is ranked together. Any other tensor is ranked alone."""

    shapes: Mapping[str, Sequence[int]]
    strategy: Strategy = "uniform"
    groups: Sequence[Sequence[str]] = ()

    def rankings(self) -> list[Sequence[str]]:
        """The sets of tensors whose units compete with each other."""
        grouped = {name for group in self.groups for name in group}
        return [*self.groups, *([name] for name in self.shapes if name not in grouped)]

    def sparsities(self, overall: float) -> dict[str, float]:
        """A sparsity for each tensor, such that their weights together have ``overall``."""
        if self.strategy == "uniform":
            return dict.fromkeys(self.shapes, overall)
        return {n: 1 - d for n, d in densities(self.shapes, 1 - overall, self.strategy).items()}


def densities(
    shapes: Mapping[str, Sequence[int]], overall: float, strategy: Strategy
) -> dict[str, float]:
    """A density of at most 1 for each tensor, ``overall`` for their weights together."""
    if strategy == "uniform":
        return dict.fromkeys(shapes, overall)
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    axes = {name: shape[_AXES[strategy]] or [1] for name, shape in shapes.items() if sizes[name]}
    shares = {name: sum(lengths) / math.prod(lengths) for name, lengths in axes.items()}
    budget = overall * sum(sizes.values())
    while shares:
        scale = budget / sum(share * sizes[name] for name, share in shares.items())
        densest = max(shares, key=shares.__getitem__)
        if scale * shares[densest] <= 1:
            break
        budget -= sizes[densest]
        del shares[densest]
    return {name: scale * shares[name] if name in shares else 1.0 for name in shapes}
