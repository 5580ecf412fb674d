"""Finding the plan that meets a goal, from a table of costs and a few real trials.

Nothing here touches a model or a clock: the functions that are passed in do.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from recipemgr.compression.plan import CompressionPlan, CostTable
from recipemgr.errors import UserError

Latency = Callable[[CompressionPlan], float]

_MARGIN = 0.015  # a speed-up is aimed beyond by so much, as timings vary
_CLOSE = 0.03  # a latency that beats its goal by no more than this needs no refining
_SIMULATIONS, _BUILDS = 6, 4
_AIM = 0.9  # the share of the accuracy budget that the next trial should use
_LONGEST_STEP = 30  # the factor by which the sensitivity may change between trials
# By trial, how much faster than the best so far a plan must promise to be, to be worth building.
_WORTH_A_TRIAL = (1.02, 1.03, 1.04, 1.08, 1.15, 1.3)


class Trial(NamedTuple):
    """A plan, and the share of the accuracy budget that it used. Above 1 it has failed."""

    plan: CompressionPlan
    usage: float


def for_speedup(
    table: CostTable, speedup: float, simulated: Latency, measured: Latency
) -> CompressionPlan:
    """Find the least sensitive plan whose ``measured`` latency meets the goal.

    ``simulated`` is a cheaper and rougher timing, which saves most of the measurements.
    """
    goal, best = (1 - _MARGIN) / speedup, 0.0
    for _ in range(_BUILDS):
        plan, expected = _simulated_within(table, goal, simulated)
        if (latency := measured(plan)) <= 1 / speedup:
            return plan
        best = max(best, 1 / latency)
        if plan == table.fastest:
            break
        goal = min(goal, expected) * (1 - 2 * _MARGIN) / (latency * speedup)
    raise UserError(
        f"this model cannot be made {speedup:g} times as fast on this machine. The nearest is "
        f"{safe_goal(min(best, speedup)):g} times",
        setting="speedup",
    )


def _simulated_within(
    table: CostTable, goal: float, simulated: Latency
) -> tuple[CompressionPlan, float]:
    """Find the lightest plan that is fast enough in simulation, or else the fastest one."""
    too_slow, fast_enough, aim, best = math.inf, 0.0, goal, None
    for _ in range(_SIMULATIONS):
        latency = simulated(plan := table.within_latency(aim))
        if latency <= goal:
            fast_enough, best = aim, (plan, latency)
            if latency >= (1 - _CLOSE) * goal or plan == table.lightest:
                break
        elif plan == table.fastest:
            break
        else:
            too_slow = aim
        aim = _between(aim * (1 - _CLOSE / 2) * goal / latency, fast_enough, too_slow)
    return best or (plan, latency)


def safe_goal(speedup: float) -> float:
    """Round a measured speed-up down a little, so that another timing will still meet it."""
    return max(math.floor(100 * (1 - 2 * _MARGIN) * speedup) / 100, 1)


def for_budget(
    table: CostTable, first: Trial, usage_of: Callable[[CompressionPlan], float]
) -> CompressionPlan | None:
    """Find the fastest plan that stays within the accuracy budget, starting from one trial.

    The loss is nearly proportional to a plan's sensitivity, so each trial tells where to try next.
    """
    trials = [first]
    for gain in _WORTH_A_TRIAL:
        best = _fastest_passed(trials)
        plan = table.within_sensitivity(_next_sensitivity(trials))
        is_new = all(plan != trial.plan for trial in trials)
        if not is_new or plan.latency * (gain if best else 1) >= (best.latency if best else 1):
            break
        trials.append(Trial(plan, usage_of(plan)))
    return _fastest_passed(trials)


def _fastest_passed(trials: list[Trial]) -> CompressionPlan | None:
    passed = (trial.plan for trial in trials if trial.usage <= 1)
    return min(passed, key=lambda plan: plan.latency, default=None)


def _next_sensitivity(trials: list[Trial]) -> float:
    """Interpolate between the nearest trials on both sides of the budget, or else extrapolate."""
    points = sorted((max(t.plan.sensitivity, 1e-12), max(t.usage, 1e-9)) for t in trials)
    over = next((point for point in points if point[1] > 1), None)
    under = next((p for p in reversed(points) if p[1] <= 1 and (not over or p < over)), None)
    if under and over and under[0] < over[0]:
        # A plan that loses next to nothing says little of the slope, which is known to be near 1.
        slope = min(max(math.log(over[1] / under[1]) / math.log(over[0] / under[0]), 0.5), 2)
        start = min(under, over, key=lambda point: abs(math.log(point[1])))
        return _between(start[0] * (_AIM / start[1]) ** (1 / slope), under[0], over[0])
    sensitivity, usage = over or points[-1]
    return sensitivity * min(max(_AIM / usage, 1 / _LONGEST_STEP), _LONGEST_STEP)


def _between(value: float, low: float, high: float) -> float:
    """Keep a guess away from both ends of the range in which the answer lies."""
    if not low or math.isinf(high):
        return value
    margin = (high / low) ** 0.1
    return min(max(value, low * margin), high / margin)
