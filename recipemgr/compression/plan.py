"""Choosing one option for each layer, so that the harm is least within a budget.

This is the knapsack problem of SPDY (Frantar and Alistarh, arXiv:2201.13096), and is solved as
there, by dynamic programming over a budget that is cut into small steps.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

UNSTRUCTURED, BLOCK4, CHANNEL = "unstructured", "block4", "channel"
_STEPS = 4096


class Cut(NamedTuple):
    """How one layer is pruned. ``pattern`` is a recipe's ``mask_type``."""

    pattern: str
    sparsity: float


class Option(NamedTuple):
    """One way to treat a layer. Without a cut it stays as it is."""

    cut: Cut | None
    cost: float
    harm: float


@dataclass(frozen=True)
class Allocation:
    """All that a recipe does to a model.

    Attributes:
        in_float: The modules that a quantized model leaves in float.
        cuts: By the name of a weight.
        harm: The squared error that is expected of the outputs, over their variance.
    """

    quantized: bool = False
    in_float: tuple[str, ...] = ()
    cuts: Mapping[str, Cut] = field(default_factory=dict, hash=False)
    harm: float = field(default=0.0, compare=False)

    @property
    def shrinks(self) -> bool:
        return any(cut.pattern == CHANNEL for cut in self.cuts.values())

    def sparsities(self, pattern: str) -> dict[str, float]:
        return {name: cut.sparsity for name, cut in self.cuts.items() if cut.pattern == pattern}


def least_harmful(options: Mapping[str, Sequence[Option]], budget: float) -> dict[str, Option]:
    """The options whose costs add up to the budget at most, or else the cheapest ones."""
    cheapest = {name: min(own, key=lambda o: (o.cost, o.harm)) for name, own in options.items()}
    room = budget - sum(option.cost for option in cheapest.values())
    if room <= 0:
        return cheapest

    def steps(name: str, option: Option) -> int:
        return int((option.cost - cheapest[name].cost) / room * _STEPS)

    # By the steps that may be spent: the least harm of the layers so far, and the choice for it.
    least, choices = np.zeros(_STEPS + 1), {}
    for name, own in options.items():
        harms = np.full((len(own), _STEPS + 1), np.inf)
        for row, option in zip(harms, own, strict=True):
            if (spent := steps(name, option)) <= _STEPS:
                row[spent:] = least[: len(least) - spent] + option.harm
        least, choices[name] = harms.min(0), harms.argmin(0)

    chosen, left = {}, _STEPS
    for name in reversed(list(options)):
        chosen[name] = options[name][choices[name][left]]
        left -= steps(name, chosen[name])
    return {name: chosen[name] for name in options}
