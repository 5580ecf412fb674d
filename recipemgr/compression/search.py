"""Finding the allocation that meets a goal."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from recipemgr.compression.candidates import Workshop
from recipemgr.compression.plan import Allocation
from recipemgr.compression.routes import Route
from recipemgr.errors import UserError

_HARMLESS = 0.05  # pruning is not tried if a base that does less harm is fast enough
_MARGIN = 0.015  # a goal is aimed beyond by so much, as timings vary
_BUILDS = 4  # for a speed-up
_RUNGS = 31  # for an accuracy budget, so that bisection takes five builds


def for_speedup(
    workshop: Workshop,
    speedup: float,
    bases: Sequence[Route],
    verified_time: Callable[[Allocation], float] | None = None,
) -> Allocation:
    """The least harmful allocation that is so much faster, by ``verified_time`` if it is given."""
    goal, fastest = (1 - _MARGIN) / speedup, 0.0
    for _ in range(_BUILDS):
        allocation, time = _least_harmful(workshop, goal, bases)
        if time > 1 / speedup:
            fastest = max(fastest, 1 / time)
            break
        if verified_time is None or (verified := verified_time(allocation)) <= 1 / speedup:
            return allocation
        # Zeros at random, or an earlier timing, can be a little off.
        goal = min(goal, time) * (1 - _MARGIN) / (verified * speedup)
        fastest = max(fastest, 1 / verified)
    raise UserError(
        f"this model cannot be made {speedup:g} times as fast on this machine. The nearest is "
        f"{safe_goal(min(fastest, speedup)):g} times",
        setting="speedup",
    )


def safe_goal(speedup: float) -> float:
    """A little under a measured speed-up, so that another timing will still meet it."""
    return max(math.floor(100 * (1 - 2 * _MARGIN) * speedup) / 100, 1)


def _least_harmful(
    workshop: Workshop, goal: float, bases: Sequence[Route]
) -> tuple[Allocation, float]:
    """An allocation whose rehearsed time is within ``goal``, or else the fastest, and its time."""
    found = [(route.base, route.time) for route in bases]

    def least_harm() -> float:
        return min((each.harm for each, time in found if time <= goal), default=math.inf)

    if least_harm() > _HARMLESS:
        slow = [base for base in bases if base.time > goal and base.base.harm < least_harm()]
        routes = [route for base in slow for route in workshop.routes_from(base)]
        expected = [(route.saving(route.time - goal).harm, route) for route in routes]
        shortest = min((route.time - route.most_saved for route in routes), default=0.0)
        for harm, route in sorted(expected, key=lambda pair: pair[0]):
            has_a_chance = route.time - route.most_saved <= max(1.2 * goal, shortest)
            if has_a_chance and 1.3 * harm < least_harm():  # it will need more than is expected
                found.append(route.reach(goal, workshop.rehearsed_time))
    return min(found, key=lambda pair: (max(pair[1], goal), pair[0].harm))


def for_budget(workshop: Workshop, is_good: Callable[[Allocation], bool]) -> None:
    """Ask ``is_good`` about ever faster allocations, to find where it stops to hold."""
    start = workshop.unchanged.time
    for route in sorted(workshop.bases, key=lambda route: route.time):
        if route.time < start and is_good(route.base):
            start = route.time
    ladder = _ladder(workshop, start)
    low, high = 0, len(ladder)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if is_good(ladder[middle]) else (low, middle)


def _ladder(workshop: Workshop, start: float) -> list[Allocation]:
    """The least harmful allocations for times from below ``start`` to the shortest."""
    routes = [route for base in workshop.bases for route in workshop.routes_from(base)]
    # Layers that lose channels on both sides are expected to save more time than they take.
    ends = [max(route.time - route.most_saved, route.time / 20) for route in routes]
    ladder: list[Allocation] = []
    if min(ends, default=start) < start:
        for time in np.geomspace(start, min(ends), _RUNGS + 1)[1:].tolist():
            able = [route for route, end in zip(routes, ends, strict=True) if end <= time * 1.001]
            best = min((route.saving(route.time - time) for route in able), key=lambda a: a.harm)
            if best.cuts and best not in ladder:
                ladder.append(best)
    return ladder
