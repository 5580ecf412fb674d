"""What a run tells the loggers that the user has given to its manager."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

from recipemgr.errors import warn
from recipemgr.model.ranks import count_zeros, local
from recipemgr.modifiers.action import Context

_REPORTS_PER_EPOCH = 10


def usable_loggers(given: Any) -> list[Any]:
    """One logger or several, as a list, without those that cannot take a value."""
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    usable = [logger for logger in listed if hasattr(logger, "log_scalar")]
    for other in (logger for logger in listed if logger and logger not in usable):
        warn(
            f"a {type(other).__name__} has no log_scalar method, so it gets nothing: wrap it in "
            "PythonLogger or TensorBoardLogger, from recipemgr.sparseml"
        )
    return usable


def is_due(context: Context) -> bool:
    """Whether the present step is the first of a tenth of an epoch."""
    clock = context.clock
    before, now = (
        math.floor(step * _REPORTS_PER_EPOCH / clock.steps_per_epoch)
        for step in (clock.step - 1, clock.step)
    )
    return now > before


def report(context: Context, loggers: list[Any]) -> None:
    """Give each logger the epoch, the learning rates and the sparsities."""
    if listening := [logger for logger in loggers if getattr(logger, "enabled", True)]:
        for tag, value in _scalars(context):
            for logger in listening:
                logger.log_scalar(tag, value, context.clock.step)


def _scalars(context: Context) -> Iterator[tuple[str, float]]:
    if context.optimizer is not None:
        yield "epoch", context.clock.epoch
    for index, group in enumerate(context.groups):
        if group.get("lr") is not None:
            yield f"learning_rate/{index}", float(group["lr"])
    zeros = size = 0
    for name, weight in context.targets.prunable.items():
        # Only this rank's shard, as the other ranks often have no logger and would never answer.
        part, whole = count_zeros(local(weight)), local(weight).numel()
        zeros, size = zeros + part, size + whole
        if part or context.masks.of(name):
            yield f"sparsity/{name}", part / max(whole, 1)
    yield "sparsity/total", zeros / max(size, 1)
