"""How far a search has got, how long it will still take, and whether it has the time."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from recipemgr.utils.progress import Reporter, minutes_and_seconds

# Each step has a weight, which is about the percentage of a search without training that it takes.
EXPORT, TIMING, MEASURING, TRIAL = 5, 2, 10, 17
_WHOLE = 100


class OutOfTime(Exception):
    """The search must end with what it has, or it would run past its minutes."""


class SearchProgress:
    """Announces the steps of a search, and extrapolates their time from those that are done.

    Attributes:
        may_stop: Whether the search has a result, so that it can be ended by ``OutOfTime``.
    """

    def __init__(self, reporter: Reporter, minutes: float | None = None) -> None:
        self._reporter, self._start = reporter, time.monotonic()
        self._limit = math.inf if minutes is None else 60 * minutes
        self._done, self._pace, self._text = 0.0, 0.0, "Starting"
        self._expected = self._limit
        self._has_bar, self.may_stop = False, False
        self._reserve = 0.0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def seconds_to_spend(self) -> float:
        """The time until the limit, less what it will take to export and time the result."""
        return self._limit - self.elapsed - self._reserve

    def reserve(self, seconds: float) -> None:
        """Keep so much time for the end."""
        self._reserve = seconds

    def check(self, seconds: float = 0.0) -> None:
        """End the search if it cannot spend so many more seconds."""
        if self.may_stop and seconds > self.seconds_to_spend:
            raise OutOfTime

    def step(self, text: str, weight: float) -> None:
        """Announce the next step. One of weight 0 is not counted."""
        if weight and self._done >= 2 * EXPORT:
            self._pace = self.elapsed / self._done
        if weight > EXPORT:  # the reserve pays for the short steps
            self.check(self._pace * weight)
        if self._pace and math.isinf(self._limit):
            self._expected = self.elapsed + self._pace * max(_WHOLE - self._done, weight + EXPORT)
        self._done, self._text = self._done + weight, text
        if not self._has_bar:
            if 0 < (left := self._expected - self.elapsed) < math.inf:
                text += f" (about {minutes_and_seconds(left)} left)"
            self.say(text)

    def finish(self) -> None:
        """Note that only the result's export is left, which no limit may stop."""
        self.may_stop, self._done = False, max(self._done, _WHOLE - EXPORT - TIMING)
        self._expected, self._pace = self.elapsed + self._reserve, 0.0

    def say(self, text: str) -> None:
        self._reporter.say(f"[{minutes_and_seconds(self.elapsed)}] {text}")

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Show one bar in a terminal or a notebook. Elsewhere each step prints a line."""
        with self._reporter.countdown(lambda: (self._text, self.elapsed, self._expected)) as seen:
            self._has_bar = seen
            yield
