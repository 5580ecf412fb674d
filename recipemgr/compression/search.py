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
# The factor by which the sensitivity may change between trials, and that for the first step.
_LONGEST_STEP, _LONGEST_FIRST_STEP = 8, 200
# By trial, how much faster than the best so far a plan must promise to be, to be worth building.
_WORTH_A_TRIAL = (1.01, 1.01, 1.02, 1.05, 1.15, 1.3)
_FLATTEST, _STEEPEST = 0.25, 3  # powers of the sensitivity that the loss is taken to follow
_RECOVERED = 1.6  # the first guess of the factor by which training shrinks the loss
_LAST_BET = 1.03  # the least gain in speed that the last round of training tries for
_PLAINLY_OVER = 1.2  # of the budget
_ROUNDS = (0.25, 0.4, 1.0)  # of the time that is left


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
    table: CostTable, first: Trial, usage_of: Callable[[CompressionPlan], float], peer: float = 1.0
) -> list[Trial]:
    """Look for the fastest plan within the accuracy budget, and return all trials.

    The loss is nearly proportional to a plan's sensitivity, so each trial tells where to try next.
    Each has to promise more than the last, once a plan has beaten the latency of the ``peer``.
    """
    trials = [first]
    for gain in _WORTH_A_TRIAL:
        plan = table.within_sensitivity(_next_sensitivity(_comparable(trials)))
        needed = gain if _to_beat(trials) < peer else _WORTH_A_TRIAL[0]
        if any(plan == trial.plan for trial in trials) or not _promises(plan, trials, needed):
            break
        trials = [*trials, Trial(plan, usage_of(plan))]
    return trials


def _comparable(trials: list[Trial]) -> list[Trial]:
    """Leave out the first trial if a plan that is hardly more sensitive has lost far more.

    The first is not the table's choice. Its sensitivity is all from rounding, which the table may
    overstate, and the search would then creep from that failure towards it.
    """
    first, *others = map(_point, trials)
    misleads = any(other[1] > 1 and _slope(first, other) > _STEEPEST for other in others)
    return trials[1:] if misleads else trials


def with_recovery(
    table: CostTable,
    trials: list[Trial],
    usage_of: Callable[[CompressionPlan, float], float | None],
) -> None:
    """Go on from the ``trials`` without training, with plans that are trained afterwards.

    ``usage_of`` gets the share of the remaining time that it may spend, and gives None if that is
    too short. A short first round shows how much training wins back, and longer ones bet on that.
    The last is made even against the odds, as it trains longest and the time has no other use.
    """
    hoped = [Trial(plan, usage / _RECOVERED) for plan, usage in trials]
    sensitivity, recovered = _next_sensitivity(hoped), list[Trial]()
    for share in _ROUNDS:
        plan, known = table.within_sensitivity(sensitivity), [*trials, *recovered]
        if share == 1 and (levers := _new_levers(plan, recovered)):  # no round could mend that bet
            plan = (table := table.without(levers)).within_sensitivity(sensitivity)
        if share == 1 and not _promises(plan, known, _LAST_BET):
            plan = table.within_latency(_to_beat(known) / _LAST_BET)
        if not _promises(plan, known, _WORTH_A_TRIAL[0]):
            continue
        if (usage := usage_of(plan, share)) is None:
            continue
        good = [trial for trial in recovered if trial.usage <= 1]
        if usage > _PLAINLY_OVER and (levers := _new_levers(plan, good)):
            table = table.without(levers)  # the table understates their loss, so it says nothing
        else:
            recovered.append(Trial(plan, usage))
        if len(recovered) == 2 and recovered[0].usage > 1:
            del recovered[0]  # the short round understates what training does
        # Training is undone where it harms, so what passed without it would pass with it too.
        passed = [trial for trial in trials if trial.usage <= 1]
        sensitivity = max(
            _next_sensitivity(some, _LONGEST_STEP) for some in (recovered, passed + recovered)
        )


def _new_levers(plan: CompressionPlan, trials: list[Trial]) -> set[str]:
    """Name the plan's levers that none of the trials has used, if there are any trials."""
    return set(plan.settings).difference(*(t.plan.settings for t in trials)) if trials else set()


def _promises(plan: CompressionPlan, trials: list[Trial], gain: float) -> bool:
    """Tell whether a plan is ``gain`` times as fast as all that have passed, or beats dense."""
    best = _to_beat(trials)
    return plan.latency * (gain if best < 1 else 1) < best


def _to_beat(trials: list[Trial]) -> float:
    return min((trial.plan.latency for trial in trials if trial.usage <= 1), default=1.0)


def _next_sensitivity(trials: list[Trial], first_step: float = _LONGEST_FIRST_STEP) -> float:
    """Interpolate between the nearest trials on both sides of the budget, or else extrapolate."""
    points = sorted(map(_point, trials))
    over = next((point for point in points if point[1] > 1), None)
    under = next((p for p in reversed(points) if p[1] <= 1 and (not over or p < over)), None)
    if under and over and under[0] < over[0]:
        # A plan that loses next to nothing says little of the slope, which is at least about 1.
        slope = min(max(_slope(under, over), 1), 2)
        start = min(under, over, key=lambda point: abs(math.log(point[1])))
        return _between(start[0] * (_AIM / start[1]) ** (1 / slope), under[0], over[0])
    sensitivity, usage = over or points[-1]
    longest = _LONGEST_STEP if trials[1:] else first_step
    # Where all have failed, a part of the loss may be one that the table does not know of.
    slope = min(max(_slope(*points[:2]), _FLATTEST), 1) if points[1:] and over == points[0] else 1
    return sensitivity * min(max(math.pow(_AIM / usage, 1 / slope), 1 / longest), longest)


def _point(trial: Trial) -> tuple[float, float]:
    """Give a trial's sensitivity and usage, within bounds that their logarithms bear."""
    return max(trial.plan.sensitivity, 1e-12), min(max(trial.usage, 1e-9), 1e9)


def _slope(light: tuple[float, float], heavy: tuple[float, float]) -> float:
    """Find the power of the sensitivity with which the usage grows between two trials."""
    return math.log(heavy[1] / light[1]) / max(math.log(heavy[0] / light[0]), 1e-9)


def _between(value: float, low: float, high: float) -> float:
    """Keep a guess away from both ends of the range in which the answer lies."""
    if not low or math.isinf(high):
        return value
    margin = (high / low) ** 0.1
    return min(max(value, low * margin), high / margin)
