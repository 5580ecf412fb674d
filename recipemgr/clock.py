"""Epochs as integer steps. A recipe's -1 means "from the beginning" or "never"."""

from __future__ import annotations

import math
from dataclasses import dataclass

UNSET = -1
TOLERANCE = 1e-9  # of float error, in epochs


@dataclass
class Clock:
    """``step`` counts the finished steps, so it also names the one that runs next."""

    steps_per_epoch: float
    step: int = 0

    @property
    def epoch(self) -> float:
        return self.epoch_of(self.step)

    def epoch_of(self, step: int) -> float:
        return step / self.steps_per_epoch

    def first_step(self, epoch: float) -> int:
        """The first step that runs at ``epoch`` or later."""
        return max(0, math.ceil((epoch - TOLERANCE) * self.steps_per_epoch))

    def whole_steps(self, epochs: float) -> int:
        """The number of steps nearest to ``epochs``."""
        return round(round(epochs * self.steps_per_epoch, 7))


def reached(epoch: float, mark: float) -> bool:
    return epoch >= mark - TOLERANCE


def whole_periods(epochs: float, period: float) -> int:
    """How many times ``period`` fits into ``epochs``."""
    return math.floor((epochs + TOLERANCE) / period)


@dataclass(frozen=True)
class Window:
    """The epochs from ``start`` to ``end``, which is infinite if it never comes."""

    start: float
    end: float

    @classmethod
    def of(cls, start_epoch: float, end_epoch: float) -> Window:
        return cls(max(start_epoch, 0.0), math.inf if end_epoch == UNSET else end_epoch)

    def is_over(self, epoch: float) -> bool:
        return reached(epoch, self.end)

    def holds(self, epoch: float) -> bool:
        return reached(epoch, self.start) and not self.is_over(epoch)

    def overlaps(self, other: Window) -> bool:
        """Whether each starts before the other ends."""
        return not other.is_over(self.start) and not self.is_over(other.start)

    def progress(self, epoch: float) -> float:
        if self.is_over(epoch):
            return 1.0
        return 0.0 if epoch <= self.start else (epoch - self.start) / (self.end - self.start)

    def next_update(self, clock: Clock, frequency: float, last: float | None) -> int | None:
        """The step of the update after the one made at epoch ``last``, if one is left.

        Updates fall on the start step, the end step, and every ``frequency`` epochs
        between. Those that the clock has jumped over are made up by one, at the
        present step or the end step.
        """
        if last is None:
            due = clock.first_step(self.start)
        elif self.is_over(last):
            return None
        else:
            due = clock.first_step(last + max(frequency, 3 * TOLERANCE))
        due = max(due, clock.step)
        return due if math.isinf(self.end) else min(due, clock.first_step(self.end))
