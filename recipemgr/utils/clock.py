"""Epochs as integer steps. A recipe's -1 means "from the beginning" or "never"."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from fractions import Fraction

UNSET = -1
TOLERANCE = 1e-9  # of float error, in epochs
MAX_EPOCH = 1e9
_FINE_STEPS = 10**6


@dataclass
class Clock:
    """``step`` counts the finished steps, so it also names the one that runs next."""

    steps_per_epoch: float
    step: int = 0

    @classmethod
    def standing_at(cls, epoch: float) -> Clock:
        """A clock fixed at ``epoch``, for use without training and ``steps_per_epoch``."""
        return cls(_FINE_STEPS, round(min(epoch, 2 * MAX_EPOCH) * _FINE_STEPS))

    @property
    def epoch(self) -> float:
        return self.epoch_of(self.step)

    @property
    def epoch_or_infinity(self) -> float:
        """Infinite once the clock is past every epoch that a recipe can name."""
        return self.epoch if self.epoch <= MAX_EPOCH else math.inf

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
        between. If the clock has jumped over some, a single update replaces them, at the
        present step or the end step.
        """
        if last is None:
            due = clock.first_step(self.start)
        elif self.is_over(last):
            return None
        else:
            due = clock.first_step(last + max(frequency, 3 * TOLERANCE))
        due = max(due, clock.step)
        return self.capped(clock, due)

    def capped(self, clock: Clock, step: int) -> int:
        """``step``, or the end step if that comes first."""
        return step if math.isinf(self.end) else min(step, clock.first_step(self.end))


@dataclass(frozen=True)
class Position:
    """How many batches of an epoch are finished, out of how many, where that is known."""

    epoch: int
    batches: int
    length: int | None

    def step(self, steps_per_epoch: float) -> int:
        """The step that this position means; the epoch's first if its length is unknown."""
        batches, length = (self.batches, self.length) if self.length else (0, 1)
        steps, epochs = _exact(steps_per_epoch)
        return (self.epoch * length + batches) * steps // (length * epochs)

    def explains(self, clock: Clock) -> bool:
        """Whether the clock is at the step that these batches alone would have led to."""
        first = self.step(clock.steps_per_epoch)
        last = first if self.length else self.next_epoch().step(clock.steps_per_epoch)
        return first <= clock.step <= last

    def next_epoch(self) -> Position:
        return Position(self.epoch + 1, 0, self.length)


@functools.lru_cache(maxsize=8)
def _exact(steps_per_epoch: float) -> tuple[int, int]:
    """The ratio that a float such as 10 / 3 stands for."""
    return Fraction(steps_per_epoch).limit_denominator(_FINE_STEPS).as_integer_ratio()
