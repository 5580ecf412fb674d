"""A recipe's rates, sparsities and phases over the epochs, as a run would have them."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from recipemgr.errors import UserError
from recipemgr.model.names import ALL_PRUNABLE
from recipemgr.modifiers.base import Modifier
from recipemgr.modifiers.pruning.gradual import GradualPruningModifier
from recipemgr.modifiers.pruning.pruner import PruningModifier
from recipemgr.preview.simulation import sets_optimizer, simulate
from recipemgr.recipe import Recipe
from recipemgr.schedule.clock import Clock, reached

USUAL_STEPS_PER_EPOCH = 100
# In values worked out: the second is for a step size that was asked for.
_USUAL_WORK, _MAX_WORK = 300_000, 30_000_000
_WORK_OF_A_STEP = 5

UNKNOWN = math.inf  # a sparsity that depends on the model's weights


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
    """It runs to one step past the end, which shows what ``finalize`` leaves."""

    recipe: Recipe
    clock: Clock
    rates: list[Series]  # named by optimizer group
    decays: list[Series]
    sparsities: list[Series]  # named by the entries of ``params``

    @property
    def epochs(self) -> int:
        return max(self.recipe.max_epochs, 0)

    @property
    def last_step(self) -> int:
        return self.clock.first_step(self.epochs)

    @cached_property
    def phases(self) -> list[Phase]:
        """The last one has no length: it is what the run ends as."""
        pruners, quantizers = self.recipe.of_kind("pruning"), self.recipe.of_kind("quantization")
        starts, ends = [m.start_epoch for m in pruners], [m.end_epoch for m in pruners]
        pruning = min(starts, default=0), max(ends, default=0)
        marks = {0, self.epochs, *pruning, *(m.start_epoch for m in quantizers)}
        phases: list[Phase] = []
        for start, end in itertools.pairwise(sorted(mark for mark in marks if mark >= 0)):
            middle = (start + end) / 2
            changing = "pruning" if pruning[0] <= middle <= pruning[1] else "quantizing"
            name = self.recipe.phase(middle) or changing
            if phases and phases[-1].name == name:
                start = phases.pop().start
            phases.append(Phase(name, start, end))
        return [*phases, Phase(self.recipe.phase(self.epochs + 1) or "", self.epochs, self.epochs)]

    def phase_at(self, epoch: float) -> str:
        return next(phase.name for phase in reversed(self.phases) if reached(epoch, phase.start))


def timeline(recipe: Recipe, steps_per_epoch: float | None = None) -> Timeline:
    """With no ``steps_per_epoch``, the recipe's, or a usual one, or less if the run is long."""
    setters = [m for m in recipe.ordered if sets_optimizer(m)]
    named = sorted({index for m in setters for index in groups_of(m) or ()})
    ramps, followers = _distinct_ramps(recipe)
    width = _WORK_OF_A_STEP + len(named) + len(ramps) + len(followers) + _most_at_once(setters)
    clock = Clock(_step_size(recipe, steps_per_epoch, width))

    groups = [*(f"group {index}" for index in named), "other groups"] if named else []
    rates, decays = ([Series([name]) for name in groups] or [Series([])] for _ in range(2))
    sparsities = {places: Series(entries) for places, entries in followers.items()}
    acting = [*ramps, *(_renumbered(m, named) for m in setters)]
    steps = range(clock.first_step(max(recipe.max_epochs, 0)) + 1)
    for step, now in zip(steps, simulate(acting, clock.steps_per_epoch, len(rates)), strict=False):
        for series, value in zip((*rates, *decays), (*now.lr, *now.weight_decay), strict=True):
            series.note(step, value)
        for places, series in sparsities.items():
            held = (now.sparsities[place] for place in places if place in now.sparsities)
            series.note(step, max((UNKNOWN if s is None else s for s in held), default=None))
    return Timeline(recipe, clock, _merged(rates), _merged(decays), _merged(sparsities.values()))


def groups_of(modifier: Modifier) -> tuple[int, ...] | None:
    """The optimizer groups that a modifier sets, or None for all."""
    return getattr(modifier, "param_groups", None) or None


def ramps_of(pruner: PruningModifier) -> Iterator[PruningModifier]:
    """The pruner itself, or one for each sparsity of its map."""
    if isinstance(pruner, GradualPruningModifier) and isinstance(pruner.final_sparsity, dict):
        taken: set[str] = set()
        for sparsity, listed in sorted(pruner.final_sparsity.items()):  # the lowest wins
            if entries := tuple(entry for entry in listed if entry not in taken):
                taken.update(entries)
                yield pruner.model_copy(update={"final_sparsity": sparsity, "params": entries})
    else:
        yield pruner


def _renumbered(modifier: Modifier, named: list[int]) -> Modifier:
    """So that naming group 1,000,000 does not call for a million of them."""
    groups = groups_of(modifier)
    places = groups and tuple(bisect.bisect_left(named, index) for index in groups)
    return modifier.model_copy(update={"param_groups": places}) if places else modifier


def _distinct_ramps(recipe: Recipe) -> tuple[list[Modifier], dict[frozenset[int], list[str]]]:
    """Each schedule once, and the entries of ``params`` by the schedules that they follow."""
    ramps: dict[str, tuple[int, Modifier]] = {}
    followed: dict[str, set[int]] = {}
    for pruner in recipe.ordered:
        for ramp in ramps_of(pruner) if isinstance(pruner, PruningModifier) else ():
            schedule = repr((ramp.tag, [item for item in ramp if item[0] != "params"]))
            place, _ = ramps.setdefault(schedule, (len(ramps), ramp))
            for entry in ramp.params or [ALL_PRUNABLE]:
                followed.setdefault(entry, set()).add(place)
    followers: dict[frozenset[int], list[str]] = {}
    for entry, places in followed.items():
        followers.setdefault(frozenset(places), []).append(entry)
    return [ramp for _, ramp in ramps.values()], followers


def _most_at_once(setters: list[Modifier]) -> int:
    spans = [m.window for m in setters if not m.ignores_end]
    edges = sorted([*((w.start, 1) for w in spans), *((w.end, -1) for w in spans)])
    return max(itertools.accumulate(change for _, change in edges), default=0)


def _step_size(recipe: Recipe, asked: float | None, width: int) -> float:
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
    """Without the series that are never set, and with equal ones as one."""
    distinct: dict[object, Series] = {}
    for series in candidates:
        if series.values != [None]:
            course = (tuple(series.steps), tuple(series.values))
            distinct.setdefault(course, replace(series, names=[])).names.extend(series.names)
    return list(distinct.values())
