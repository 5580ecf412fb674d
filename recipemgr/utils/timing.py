"""Timing several functions against each other."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable, Sequence

_TURN, _LONG = 0.05, 0.2  # seconds. A long call does not notice cold caches


def clock_for(threads: int) -> Callable[[], float]:
    """On one thread, a clock that stops while other processes run. Windows' is too coarse."""
    return time.thread_time if threads == 1 and sys.platform != "win32" else time.perf_counter


def in_turns(
    contenders: Sequence[Callable[[], object]],
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """The median seconds of each. They take turns, so that a change in the load hits all."""
    times: list[list[float]] = [[] for _ in contenders]
    deadline = clock() + seconds
    while clock() < deadline or min(map(len, times)) < 5:
        for contender, own in zip(contenders, times, strict=True):
            if not own or own[-1] < _LONG:
                contender()  # off the clock, as the one before has taken the caches
            end = clock() + _TURN
            while (start := clock()) < end:
                contender()
                own.append(clock() - start)
    return [statistics.median(own) for own in times]
