"""Timing several functions against each other."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

_TURN = 0.05  # seconds


def in_turns(contenders: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """The median seconds of each. They take turns, so that a change in the load hits all."""
    times: list[list[float]] = [[] for _ in contenders]
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or min(map(len, times)) < 5:
        for contender, own in zip(contenders, times, strict=True):
            contender()  # off the clock, as the one before has taken the caches
            end = time.perf_counter() + _TURN
            while (start := time.perf_counter()) < end:
                contender()
                own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]
