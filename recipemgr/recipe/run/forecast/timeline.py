"""A recipe's rates, sparsities and phases over the epochs, as a run would have them."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import nn

from recipemgr.errors import UserError
from recipemgr.model.names import Targets
from recipemgr.modifiers.action import Context
from recipemgr.modifiers.base import Modifier
from recipemgr.modifiers.forecast import SPARSITY, Planned
from recipemgr.modifiers.hyperparameters import KEYS
from recipemgr.recipe import Recipe
from recipemgr.recipe.run.attachment import Run
from recipemgr.utils.clock import UNSET, Clock, reached

UNKNOWN = math.inf  # stands for a value that depends on the model's weights
USUAL_STEPS_PER_EPOCH = 100
# A plan's work is its steps times the values in each. These are its limits: by default, and at
# a steps_per_epoch that was asked for.
_USUAL_WORK, _MAX_WORK = 300_000, 30_000_000
_WORK_OF_A_STEP = 5


@dataclass
class Series:
    """A value that holds from each of ``steps`` on. None: the recipe does not set it."""

    names: list[str]
    steps: list[int] = field(default_factory=list)
    values: list[float | None] = field(default_factory=list)

    def note(self, step: int, value: float | None) -> None:
        if not self.values or self.values[-1] != value:
            self.steps.append(step)
            self.values.append(value)

    def at(self, step: int) -> float | None:
        return self.values[bisect.bisect_right(self.steps, step) - 1]


class Phase(NamedTuple):
    name: str
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    """The planned values, to one step past the end, which shows what ``finalize`` leaves."""

    recipe: Recipe
    clock: Clock
    rates: list[Series]  # named by optimizer group
    decays: list[Series]
    sparsities: list[Series]  # named by the entries of ``params``
    others: dict[str, list[Series]]  # by quantity, whatever else the modifiers plan

    @property
    def quantities(self) -> dict[str, list[Series]]:
        """All series, by the title of their columns."""
        usual = {"learning rate": self.rates, "weight decay": self.decays}
        return {**usual, SPARSITY: self.sparsities, **self.others}

    @property
    def epochs(self) -> int:
        return max(self.recipe.max_epochs, 0)

    @property
    def last_step(self) -> int:
        return self.clock.first_step(self.epochs)

    @cached_property
    def phases(self) -> list[Phase]:
        """The phases in order. The last has no length: it is the state that the run ends in."""
        marks = {0, self.epochs, *itertools.chain(*self.recipe.changes.values())}
        phases: list[Phase] = []
        for start, end in itertools.pairwise(sorted(mark for mark in marks if mark >= 0)):
            name = self.recipe.phase_or_change((start + end) / 2)
            if phases and phases[-1].name == name:
                start = phases.pop().start
            phases.append(Phase(name, start, end))
        final = self.recipe.phase_or_change(self.epochs + 1)
        return [*phases, Phase(final, self.epochs, self.epochs)]

    def phase_at(self, epoch: float) -> str:
        return next(phase.name for phase in reversed(self.phases) if reached(epoch, phase.start))


def timeline(recipe: Recipe, steps_per_epoch: float | None = None) -> Timeline:
    """Plan a run. ``steps_per_epoch`` is by default the recipe's or 100, and less in a long run."""
    setters = [m for m in recipe.ordered if m.hyperparameter]
    named = sorted({index for m in setters for index in groups_of(m) or ()})
    ramps, followers = _distinct_ramps(recipe)
    width = _WORK_OF_A_STEP + len(named) + len(ramps) + len(followers) + _most_overlapping(setters)
    clock = Clock(_steps_to_plan(recipe, steps_per_epoch, width))
    last_step = clock.first_step(max(recipe.max_epochs, 0))

    rates, decays = _hyperparameters(setters, named, clock, last_step)
    curves = [_scheduled(*ramp, clock, last_step) for ramp in ramps]
    sparsities = [_highest([curves[i] for i in some], names) for some, names in followers.items()]
    others: dict[str, list[Series]] = {}
    for modifier in recipe.ordered:
        for planned in modifier.planned():
            if planned.quantity != SPARSITY:
                series = _scheduled(modifier, planned, clock, last_step)
                others.setdefault(planned.quantity, []).append(series)
    return Timeline(recipe, clock, rates, decays, _merged(sparsities), others)


def _scheduled(modifier: Modifier, planned: Planned, clock: Clock, last_step: int) -> Series:
    """The values that the updates of ``planned`` set."""
    window, clock, epoch = modifier.window, Clock(clock.steps_per_epoch), None
    next_update = planned.next_update or (lambda now, last: window.next_update(now, UNSET, last))
    series = Series([*planned.params] or [modifier.tag])
    if next_update(clock, None) != 0:
        series.note(0, None)
    while (due := next_update(clock, epoch)) is not None and due <= last_step:
        clock.step, epoch = due, clock.epoch_of(due)
        value, holds = planned.value_at(epoch), planned.stays or not window.is_over(epoch)
        series.note(due, (UNKNOWN if value is None else value) if holds else None)
    return series


def _hyperparameters(
    setters: list[Modifier], named: list[int], clock: Clock, last_step: int
) -> list[list[Series]]:
    """The learning rates and the weight decays, of the ``named`` groups and of all others."""
    names = [[f"group {index}"] for index in named] + [["other groups"] if named else []]
    found = {key: [Series(name) for name in names] for key in KEYS}
    # The code that drives training runs on a stand-in optimizer, in which NaN is "not set".
    groups = [dict.fromkeys(KEYS, math.nan) for _ in names]
    optimizer: Any = SimpleNamespace(param_groups=groups)
    model, clock = nn.Module(), Clock(clock.steps_per_epoch)
    context = Context(model, Targets(model), clock, "training", {}, optimizer)
    run = Run([_renumbered(modifier, named) for modifier in setters], context)
    run.start()
    while clock.step <= last_step:
        run.make_due_updates()
        for key in KEYS:
            for series, group in zip(found[key], groups, strict=True):
                series.note(clock.step, None if math.isnan(group[key]) else group[key])
        clock.step += 1
    return [_merged(found[key]) for key in KEYS]


def _highest(curves: list[Series], names: list[str]) -> Series:
    """Where several masks are held on one tensor, the sparsest decides."""
    highest = Series(names)
    for step in sorted({step for curve in curves for step in curve.steps}):
        held = (value for curve in curves if (value := curve.at(step)) is not None)
        highest.note(step, max(held, default=None))
    return highest


def groups_of(modifier: Modifier) -> tuple[int, ...] | None:
    """The optimizer groups that a modifier sets, or None for all."""
    return getattr(modifier, "param_groups", None) or None


def ramps_of(modifier: Modifier) -> list[Planned]:
    """The sparsities that a modifier schedules. Only a pruner has any."""
    return [planned for planned in modifier.planned() if planned.quantity == SPARSITY]


def other_epochs(modifier: Modifier) -> Iterator[tuple[str, float]]:
    """Each (field, epoch) that a modifier names besides its start and its end."""
    for name in modifier.epoch_fields:
        epoch = getattr(modifier, name)
        if name not in Modifier.epoch_fields and epoch is not None and epoch >= 0:
            yield name, epoch


def _renumbered(modifier: Modifier, named: list[int]) -> Modifier:
    """Number the named groups from 0, so that group 1,000,000 needs no million others."""
    groups = groups_of(modifier)
    places = groups and tuple(bisect.bisect_left(named, index) for index in groups)
    return modifier.model_copy(update={"param_groups": places}) if places else modifier


def _distinct_ramps(
    recipe: Recipe,
) -> tuple[list[tuple[Modifier, Planned]], dict[frozenset[int], list[str]]]:
    """Each schedule once, and the entries of ``params`` by the schedules that they follow."""
    ramps: dict[str, tuple[int, tuple[Modifier, Planned]]] = {}
    followed: dict[str, set[int]] = {}
    for pruner in recipe.ordered:
        fields = repr((pruner.tag, [item for item in pruner if item[0] != "params"]))
        for number, ramp in enumerate(ramps_of(pruner)):
            place, _ = ramps.setdefault(f"{number}{fields}", (len(ramps), (pruner, ramp)))
            for entry in ramp.params or [pruner.tag]:
                followed.setdefault(entry, set()).add(place)
    followers: dict[frozenset[int], list[str]] = {}
    for entry, places in followed.items():
        followers.setdefault(frozenset(places), []).append(entry)
    return [ramp for _, ramp in ramps.values()], followers


def _most_overlapping(setters: list[Modifier]) -> int:
    spans = [m.window for m in setters if not m.ignores_end]
    edges = sorted([*((w.start, 1) for w in spans), *((w.end, -1) for w in spans)])
    return max(itertools.accumulate(change for _, change in edges), default=0)


def _steps_to_plan(recipe: Recipe, asked: float | None, width: int) -> float:
    work = max(recipe.max_epochs, 1) * width
    if asked is None:
        wanted = recipe.steps_per_epoch or USUAL_STEPS_PER_EPOCH
        affordable = _USUAL_WORK * (10 if recipe.steps_per_epoch else 1) / work
        return min(wanted, math.floor(affordable) or affordable)
    if not 0 < asked < math.inf:
        raise UserError(f"steps_per_epoch must be a positive number, not {asked:g}")
    if asked * work > _MAX_WORK:
        raise UserError(f"that is too many steps to plan; try {_MAX_WORK / work:.0f} an epoch")
    return asked


def _merged(candidates: Iterable[Series]) -> list[Series]:
    """Drop the series that are never set, and join those that are equal."""
    distinct: dict[object, Series] = {}
    for series in candidates:
        if series.values != [None]:
            course = (tuple(series.steps), tuple(series.values))
            distinct.setdefault(course, replace(series, names=[])).names.extend(series.names)
    return list(distinct.values())
