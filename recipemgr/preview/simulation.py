"""A recipe's schedule step by step, with no model, from the code that drives training."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

from torch import nn
from torch.optim import Optimizer

from recipemgr.model.names import Targets
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Modifier
from recipemgr.modifiers.pruning.pruner import PruningModifier
from recipemgr.modifiers.training.rates import SetWeightDecayModifier
from recipemgr.run.attachment import Run
from recipemgr.schedule.clock import Clock


@dataclass(frozen=True)
class PlannedStep:
    """What holds during one optimizer call. A setting that the recipe has not made is None."""

    lr: tuple[float | None, ...]  # by optimizer group
    weight_decay: tuple[float | None, ...]
    # By place among the modifiers, the masks that are held. None: it depends on the model.
    sparsities: dict[int, float | None]


def simulate(
    modifiers: Sequence[Modifier], steps_per_epoch: float, groups: int
) -> Iterator[PlannedStep]:
    """Every step, without end, of ``modifiers`` in their order on an optimizer of ``groups``."""
    unset = {"lr": math.nan, "weight_decay": math.nan}
    settings = [dict(unset) for _ in range(groups)]
    optimizer = cast(Optimizer, SimpleNamespace(param_groups=settings))
    model, clock = nn.Module(), Clock(steps_per_epoch)
    context = Context(model, Targets(model), clock, "training", {}, optimizer)
    run = Run(modifiers, context, attach=_without_model)
    run.start()
    ramps = {place: a for place, a in enumerate(run.actions) if isinstance(a, _PlannedPruner)}
    while True:
        run.begin_step()
        lr, decay = (tuple(None if math.isnan(g[k]) else g[k] for g in settings) for k in unset)
        held = {place: ramp.sparsity for place, ramp in ramps.items() if ramp.held}
        yield PlannedStep(lr, decay, held)
        run.tick()


def sets_optimizer(modifier: Modifier) -> bool:
    return "learning_rate" in modifier.kinds or isinstance(modifier, SetWeightDecayModifier)


def _without_model(modifier: Modifier, context: Context) -> Action[Any]:
    if sets_optimizer(modifier):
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
