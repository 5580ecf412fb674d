"""A recipe's schedule step by step, with no model, from the code that drives training."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

from torch import nn
from torch.optim import Optimizer

from recipemgr.clock import Clock
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Modifier
from recipemgr.modifiers.pruner import PruningModifier
from recipemgr.modifiers.rates import SetWeightDecayModifier
from recipemgr.recipe import Recipe
from recipemgr.run import Run
from recipemgr.targets import Targets


@dataclass(frozen=True)
class PlannedStep:
    """What holds during one optimizer call. A setting that the recipe has not made is None."""

    step: int
    epoch: float
    lr: tuple[float | None, ...]  # by optimizer group
    weight_decay: tuple[float | None, ...]
    # By place in ``recipe.ordered``, the masks that are held. None: it depends on the model.
    sparsities: dict[int, float | None]


def simulate(
    recipe: Recipe, steps_per_epoch: float, steps: int | None = None, groups: int = 1
) -> Iterator[PlannedStep]:
    """The first ``steps`` steps, by default those up to ``max_epochs``.

    The optimizer has at least ``groups`` groups, and as many as the recipe names.
    """
    named = [i for m in recipe.ordered for i in getattr(m, "param_groups", None) or () if _sets(m)]
    unset = {"lr": math.nan, "weight_decay": math.nan}
    settings = [dict(unset) for _ in range(max([groups, *(index + 1 for index in named)]))]
    optimizer = cast(Optimizer, SimpleNamespace(param_groups=settings))
    model, clock = nn.Module(), Clock(steps_per_epoch)
    context = Context(model, Targets(model), clock, "training", {}, optimizer)
    run = Run(recipe.ordered, context, attach=_without_model)
    run.start()
    ramps = {place: a for place, a in enumerate(run.actions) if isinstance(a, _PlannedPruner)}
    for step in range(clock.first_step(recipe.max_epochs) if steps is None else steps):
        run.begin_step()
        lr, decay = (tuple(None if math.isnan(g[k]) else g[k] for g in settings) for k in unset)
        held = {place: ramp.sparsity for place, ramp in ramps.items() if ramp.held}
        yield PlannedStep(step, clock.epoch, lr, decay, held)
        run.tick()


def _sets(modifier: Modifier) -> bool:
    return "learning_rate" in modifier.kinds or isinstance(modifier, SetWeightDecayModifier)


def _without_model(modifier: Modifier, context: Context) -> Action[Any]:
    if _sets(modifier):
        return modifier.attach(context)
    if isinstance(modifier, PruningModifier):
        return _PlannedPruner(modifier, context)
    return Action(modifier, context)


class _PlannedPruner(Action[PruningModifier]):
    held = False
    sparsity: float | None = None

    def next_update(self) -> int | None:
        return self.spec.next_update(self.context.clock, self.last_update)

    def update(self, epoch: float) -> None:
        self.held = self.spec.leave_enabled or not self.window.is_over(epoch)
        self.sparsity = self.spec.sparsity_at(epoch)
