"""What a recipe does to one model: which tensors each modifier takes, and how sparse they end."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from recipemgr.model.names import Targets
from recipemgr.model.ranks import zero_fraction
from recipemgr.modifiers.action import Context
from recipemgr.modifiers.base import Modifier
from recipemgr.modifiers.forecast import Effect
from recipemgr.recipe import Recipe
from recipemgr.recipe.run.attachment import Run
from recipemgr.utils.clock import Clock, reached


@dataclass(frozen=True)
class Share:
    """The tensors that one modifier acts on, their size, and a pruner's target over them all."""

    modifier: Modifier
    tensors: list[str]
    values: int
    sparsity: float | None


@dataclass(frozen=True)
class Effects:
    """What a whole recipe does to a model."""

    shares: list[Share]
    unpruned: list[str]  # the prunable tensors that no pruning modifier takes
    weights: int  # how many prunable weights the model ends with
    final_sparsity: float


def effects(recipe: Recipe, model: nn.Module, steps_per_epoch: float) -> Effects:
    """Ask each modifier, and raise what ``modify`` would. The model keeps the quantizers."""
    targets = Targets(model)
    sizes = {name: param.numel() for name, param in targets.parameters.items()}
    context = Context(model, targets, Clock(steps_per_epoch), "structure", {})
    found = [(action.spec, action.effect()) for action in Run(recipe.ordered, context).actions]

    def mean(sparsities: Mapping[str, float], names: Sequence[str]) -> float:
        zeros = sum(sparsities.get(name, 0) * sizes[name] for name in names)
        return zeros / max(sum(sizes[name] for name in names), 1)

    shares = []
    for modifier, effect in found:
        names = list(effect.tensors)
        target = mean(effect.sparsities(math.inf), names) if effect.sparsities else None
        shares.append(Share(modifier, names, sum(sizes[name] for name in names), target))
    pruned = {n for m, e in found if e.sparsities or "pruning" in m.kinds for n in e.tensors}
    removed = {name for _, effect in found if effect.removes for name in effect.tensors}
    left = [name for name in targets.prunable if name not in removed]
    unpruned = [name for name in targets.prunable if name not in pruned]
    finals = _final_sparsities(found, targets, max(recipe.max_epochs, 0))
    return Effects(shares, unpruned, sum(sizes[name] for name in left), mean(finals, left))


def _final_sparsities(
    found: Sequence[tuple[Modifier, Effect]], targets: Targets, end: float
) -> dict[str, float]:
    """The sparsities of the tensors whose masks last to ``end``. The others grow back."""
    # Each mask's first and last epoch, and its sparsities by epoch.
    masks = [(m.window.start, e.masks_until, e.sparsities) for m, e in found if e.sparsities]

    def sparsest(epoch: float) -> dict[str, float]:
        highest: dict[str, float] = {}
        for start, until, sparsities in masks:
            if reached(epoch, start) and reached(until, epoch):
                highest |= {n: max(s, highest.get(n, 0)) for n, s in sparsities(epoch).items()}
        return highest

    def hold_zeros(start: float, effect: Effect) -> None:
        masked = sparsest(start)
        held = {
            name: max(masked.get(name, 0), 0 if start else zero_fraction(targets.parameters[name]))
            for name in effect.tensors
        }
        masks.append((start, effect.masks_until, lambda epoch: held))

    for modifier, effect in sorted(found, key=lambda pair: pair[0].window.start):
        if effect.keeps_zeros:
            hold_zeros(modifier.window.start, effect)
    return sparsest(end)
