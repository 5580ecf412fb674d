"""Warnings about a valid recipe that probably does not do what was meant."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator

from recipemgr.errors import RecipeError
from recipemgr.model.names import ALL_PRUNABLE, Targets
from recipemgr.modifiers.base import Modifier
from recipemgr.recipe import Recipe
from recipemgr.recipe.run.forecast.timeline import groups_of, other_epochs, ramps_of, timeline
from recipemgr.utils.clock import Window, reached
from recipemgr.utils.text import few

_Findings = Iterator[RecipeError]


def lints(recipe: Recipe, targets: Targets | None) -> list[RecipeError]:
    """A warning for each likely mistake, on the model of ``targets`` if there is one."""
    pruners = [m for m in recipe.ordered if ramps_of(m)]
    return [
        *_pruning_after_quantization(recipe, pruners),
        *_pruning_at_rate_zero(recipe, pruners),
        *_hidden_settings(recipe),
        *_hidden_pruners(pruners, targets),
        *_after_the_run(recipe),
        *(found for m in recipe.ordered for lint in m.lints() for found in m.origin.locate(lint)),
    ]


def finding(modifier: Modifier, field: str | None, problem: str) -> RecipeError:
    return next(modifier.origin.locate(RecipeError(problem, field=field)))


def named(modifier: Modifier) -> str:
    line = modifier.origin.line  # a modifier that was built in code has none
    return f"the {modifier.tag} of {f'line {line}' if line else f'epoch {modifier.window.start:g}'}"


def _pruning_after_quantization(recipe: Recipe, pruners: list[Modifier]) -> _Findings:
    first = min(recipe.of_kind("quantization"), key=lambda m: m.window.start, default=None)
    for pruner in pruners:
        if first and not reached(first.window.start, pruner.window.end):
            problem = (
                f"pruning goes on after quantization starts, at epoch {first.window.start:g}; "
                "end the pruning first, so that the activation ranges settle on the final weights"
            )
            yield finding(pruner, "end_epoch", problem)


def _pruning_at_rate_zero(recipe: Recipe, pruners: list[Modifier]) -> _Findings:
    setters = [m for m in recipe.ordered if m.hyperparameter]
    # A user's own modifier may not run without the real model and optimizer.
    if not pruners or not setters or any(m.takes_any_keyword for m in setters):
        return
    plan = timeline(recipe)
    # A warm-up or a cycle may touch zero for one step.
    stalls = [
        Window(plan.clock.epoch_of(start), plan.clock.epoch_of(end))
        for rates in plan.rates
        for rate, (start, end) in zip(
            rates.values, itertools.pairwise([*rates.steps, plan.last_step]), strict=True
        )
        if rate == 0 and end - start > 1
    ]
    for pruner in pruners:
        if stall := next(filter(pruner.window.overlaps, stalls), None):
            problem = (
                f"the learning rate is zero from epoch {stall.start:g} to {stall.end:g}, while "
                f"{pruner.tag} is pruning, so the weights that are left cannot recover"
            )
            yield finding(pruner, None, problem)


def _covers(one: Modifier, other: Modifier) -> bool:
    """Whether ``one`` sets all that ``other`` does."""
    wide, narrow = groups_of(one), groups_of(other)
    same_setting = one.hyperparameter == other.hyperparameter
    return same_setting and (wide is None or (narrow is not None and set(narrow) <= set(wide)))


def _hidden_settings(recipe: Recipe) -> _Findings:
    setters = list(enumerate(m for m in recipe.ordered if m.hyperparameter))
    functions = [(place, m, m.window) for place, m in setters if m.sets_every_step]
    by_start: dict[float, list[tuple[int, Modifier]]] = {}
    for place, setter in setters:
        by_start.setdefault(round(setter.window.start, 9), []).append((place, setter))

    def reasons(place: int, setter: Modifier) -> Iterator[str]:
        own, steady = setter.window, setter.sets_every_step
        for rank, rival, span in functions:
            meets = span.holds(own.start) if setter.ignores_end else span.overlaps(own)
            # Of two that set the rate at every step, the later in order wins. A rate that is
            # set only now and then is overwritten within a step.
            if meets and (rank > place or not steady) and _covers(rival, setter):
                start, end = max(own.start, span.start), min(own.end, span.end)
                until = f" to {end:g}" if math.isfinite(end) else " on"
                when = f"at every step from epoch {start:g}{until}"
                yield f"{named(rival)}, which sets the rate {when}"
        for rank, rival in () if steady else by_start[round(own.start, 9)]:
            if rank > place and _covers(rival, setter):
                yield f"{named(rival)}, which sets the same value at the same epoch, {own.start:g}"

    for place, setter in setters:
        if reason := next(reasons(place, setter), None):
            yield finding(setter, None, f"{setter.tag} is hidden by {reason}")


def _hidden_pruners(pruners: list[Modifier], targets: Targets | None) -> _Findings:
    def resolve(entries: Collection[str]) -> Collection[str]:
        entries = entries or [ALL_PRUNABLE]
        return entries if targets is None else targets.select(entries, strict=False)

    held: dict[str, tuple[float, Modifier]] = {}  # by tensor, the sparsest mask so far
    for pruner in sorted(pruners, key=lambda m: (m.window.start, m.window.end)):
        finals: dict[str, float] = {}
        for ramp in ramps_of(pruner):
            final = ramp.value_at(math.inf) or 0.0
            finals = dict.fromkeys(resolve(ramp.params), final) | finals
        hidden = [
            name
            for name, final in finals.items()
            if name in held
            and held[name][0] > final
            and not held[name][1].window.overlaps(pruner.window)
            and getattr(held[name][1], "pattern", None) == getattr(pruner, "pattern", None)
        ]
        if hidden:
            sparsity, rival = held[hidden[0]]
            problem = (
                f"{pruner.tag} is hidden by {named(rival)}, which holds {few(hidden)} at a "
                f"higher sparsity, {sparsity:g}; give that one leave_enabled: False"
            )
            yield finding(pruner, None, problem)
        if all(ramp.stays for ramp in ramps_of(pruner)):
            held |= {n: (s, pruner) for n, s in finals.items() if n not in held or s > held[n][0]}


def _after_the_run(recipe: Recipe) -> _Findings:
    length = recipe.max_epochs
    stated = max((m.window.end for m in recipe.of_kind("epoch")), default=math.inf)
    beyond = f"after the run: EpochRangeModifier ends at epoch {stated:g}"
    longer = f"{beyond}, and only a loop that goes to max_epochs, {length}, gets that far"
    for modifier in recipe.ordered:
        window = modifier.window
        if math.isfinite(window.end) and not reached(stated, window.end):
            yield finding(modifier, "end_epoch", f"{modifier.tag} ends at {window.end:g}, {longer}")
        elif not reached(stated, window.start):
            yield finding(modifier, "start_epoch", f"{modifier.tag} starts {beyond}")
        elif "quantization" in modifier.kinds and 0 < stated == length == window.start < window.end:
            problem = "quantization starts as the run ends, so no step trains with it"
            yield finding(modifier, "start_epoch", problem)
        for field, epoch in other_epochs(modifier):
            if math.isfinite(stated) and not reached(length, epoch):
                yield finding(modifier, field, f"{epoch:g} is {beyond}")
