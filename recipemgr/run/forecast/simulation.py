"""A recipe's schedule step by step, with no model, from the code that drives training."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, cast

from torch import nn
from torch.optim import Optimizer

from recipemgr.model.names import Targets
from recipemgr.modifiers.action import Context
from recipemgr.modifiers.base import Modifier
from recipemgr.modifiers.forecast import Planned
from recipemgr.modifiers.hyperparameters import KEYS
from recipemgr.run.attachment import Run
from recipemgr.schedule.clock import UNSET, Clock, Window

UNKNOWN = math.inf  # stands for a value that depends on the model's weights


def optimizer_groups(
    setters: Sequence[Modifier], clock: Clock, count: int
) -> Iterator[list[dict[str, Any]]]:
    """At each step, without end, what ``setters`` have set in ``count`` groups, or else None."""
    groups = [dict.fromkeys(KEYS, math.nan) for _ in range(count)]
    optimizer = cast(Optimizer, SimpleNamespace(param_groups=groups))
    model, clock = nn.Module(), Clock(clock.steps_per_epoch)
    run = Run(setters, Context(model, Targets(model), clock, "training", {}, optimizer))
    run.start()
    while True:
        run.make_due_updates()
        yield [{key: None if math.isnan(g[key]) else g[key] for key in KEYS} for g in groups]
        clock.step += 1


def updates(
    planned: Planned, window: Window, clock: Clock, last_step: int
) -> dict[int, float | None]:
    """By step, the value that each update sets. It is None while none holds."""
    next_update = planned.next_update or (
        lambda clock, last: window.next_update(clock, UNSET, last)
    )
    clock, epoch = Clock(clock.steps_per_epoch), None
    values: dict[int, float | None] = {0: None}
    while (due := next_update(clock, epoch)) is not None and due <= last_step:
        clock.step, epoch = due, clock.epoch_of(due)
        value = planned.value_at(epoch)
        holds = planned.stays or not window.is_over(epoch)
        values[due] = (UNKNOWN if value is None else value) if holds else None
    return values
