"""Meeting a goal: which searches to run, and which candidate to return."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from recipemgr.compression import search
from recipemgr.compression.plan import DENSE, CompressionPlan
from recipemgr.compression.progress import OutOfTime
from recipemgr.compression.recipe_text import sparse_weights
from recipemgr.compression.result import Compressed
from recipemgr.compression.trials import ShapeError, Trials
from recipemgr.errors import UserError, warn

T = TypeVar("T")

_AS_FAST = 1.02  # a smaller gain may be noise, and is not worth any accuracy
_HARMLESS = 0.02  # no layer is measured if the base is fast enough, and its distance is less
_SPENT = 0.85  # of the budget


def meet(
    trials: Trials, speedup: float | None, max_drop: float | None, recovers: bool
) -> Compressed:
    """Search for the model that meets the goal."""
    profiler, progress = trials.profiler, trials.progress
    if sparse_weights(profiler.targets):
        trials.latency(DENSE)
    trials.latency(profiler.base)
    progress.may_stop, chosen = True, None
    with suppress(OutOfTime):
        if speedup is not None:
            chosen = _persisting(trials, lambda: _for_speedup(trials, speedup))
    with suppress(OutOfTime):
        if chosen is not None and recovers and chosen not in (DENSE, profiler.base):
            chosen = _recovered(trials, chosen)
    if max_drop is not None and (chosen is None or trials.usage(chosen) > 1):
        with suppress(OutOfTime):
            _persisting(trials, lambda: _for_budget(trials, recovers))
        chosen = None
    progress.finish()
    if chosen is None:
        chosen = _fastest_accepted(trials)
    if speedup is not None and (reached := 1 / trials.latency(chosen)) < speedup:
        limit = "in the time given" if max_drop is None else f"within a drop of {max_drop:g}"
        raise UserError(
            f"no model is {speedup:g} times as fast {limit}. The nearest is "
            f"{search.safe_goal(reached):g} times. To go further, give "
            f"{'more ' * recovers}`minutes` to train in"
        )
    if max_drop is None:
        trials.confirm(chosen)
    _warn_of_shortfalls(trials, chosen, max_drop)
    return trials.result(chosen)


def _persisting(trials: Trials, look: Callable[[], T]) -> T:
    """Search, and start again without the levers whose shapes the model turns out not to bear."""
    while True:
        try:
            return look()
        except ShapeError as error:
            warn(f"the search goes on without changing the {error}: {error.__cause__}")
            trials.profiler.give_up(error.levers)


def _for_speedup(trials: Trials, speedup: float) -> CompressionPlan:
    """Meet the speed-up, or that of ONNX Runtime's dense INT8 if that is higher and can be met."""
    profiler = trials.profiler
    wanted = max(speedup, 1 / (profiler.base_timing.of_int8 or 1))
    if trials.tried[DENSE].latency <= 1 / wanted:
        return DENSE
    if trials.latency(profiler.base) <= 1 / wanted:
        model = profiler.builder.build(profiler.base).model
        if profiler.reference.compare(model).distance < _HARMLESS:
            return profiler.base
    arguments = profiler.simulated_latency, trials.latency
    if wanted > speedup:
        with suppress(UserError):
            return search.for_speedup(profiler.table, wanted, *arguments)
        for plan in (profiler.base, DENSE):
            if trials.tried[plan].latency <= 1 / speedup:
                return plan
    return search.for_speedup(profiler.table, speedup, *arguments)


def _recovered(trials: Trials, plan: CompressionPlan) -> CompressionPlan:
    """Train a plan briefly, to learn its pace, and then for the time left if that has helped."""
    best = plan
    with suppress(OutOfTime):
        for share in (0.25, 1.0):
            if trained := trials.recovered(plan, share):
                trials.tried[trained].timing = trials.tried[plan].timing  # its zeros are the same
                if trials.tried[trained].verdict.drop > trials.tried[best].verdict.drop:
                    break
                if trials.usage(best := trained) <= 1:
                    trials.keep(trained)
    return best


def _for_budget(trials: Trials, recovers: bool) -> None:
    # Measuring the layers takes long, and what little is left of the budget would buy no speed.
    may_gain = recovers or trials.profiler.is_convolutional  # whose INT8 can still be fitted
    if not may_gain and _SPENT < trials.usage(trials.profiler.base) <= 1:
        return
    table = trials.profiler.table
    base = table.plan_of(trials.profiler.base.settings)
    peer = trials.profiler.base_timing.of_int8 or 1
    done = search.for_budget(table, search.Trial(base, trials.usage(base)), trials.usage, peer)

    def usage_of(plan: CompressionPlan, share: float) -> float | None:
        trained = trials.recovered(plan, share)
        return trials.usage(trained) if trained else None

    if recovers:
        search.with_recovery(table, done, usage_of)


def _fastest_accepted(trials: Trials) -> CompressionPlan:
    """Return the best candidate, or the unpruned model if the clock finds that as fast."""
    enough = _AS_FAST * trials.tried[trials.best.plan].latency
    plain = (trials.tried[plan] for plan in (DENSE, trials.profiler.base))
    return next(
        (t.plan for t in plain if t.verdict.usage <= 1 and t.latency <= enough), trials.best.plan
    )


def _warn_of_shortfalls(trials: Trials, chosen: CompressionPlan, max_drop: float | None) -> None:
    if max_drop is None:
        return
    tried, name = trials.tried[chosen], trials.profiler.builder.name
    of_int8 = (tried.timing and tried.timing.of_int8) or trials.profiler.base_timing.of_int8
    if chosen == DENSE:
        problem = f"no faster model stays within a drop of {max_drop:g}, so the result is the "
        problem += "model as it was"
    elif tried.latency > _AS_FAST * (of_int8 or math.inf):
        problem = f"no model as fast as dense INT8 stays within a drop of {max_drop:g}"
    else:
        return
    if faster := [t for t in trials.tried.values() if t.latency * _AS_FAST < tried.latency]:
        nearest = min(faster, key=lambda each: each.verdict.usage)
        problem += (
            f". The nearest is {name(nearest.plan)}, which is {1 / nearest.latency:.2f} times as "
            f"fast and may lose {nearest.verdict.worst:.3g}"
        )
    warn(problem)
