"""A recipe's rates, sparsities and phases over the epochs, as a run would have them."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from recipemgr.clock import Clock
from recipemgr.errors import UserError
from recipemgr.modifiers.base import Modifier
from recipemgr.modifiers.gradual import GradualPruningModifier
from recipemgr.modifiers.pruner import PruningModifier
from recipemgr.modifiers.rates import SetWeightDecayModifier
from recipemgr.plan import simulate
from recipemgr.recipe import Recipe
from recipemgr.targets import ALL_PRUNABLE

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

    @property
    def phases(self) -> list[Phase]:
        pruners, quantizers = map(self.recipe.of_kind, ("pruning", "quantization"))
        marks = {0.0, float(self.epochs)}
        for epochs in ([m.start_epoch for m in pruners], [m.end_epoch for m in pruners]):
            marks |= {min(epochs, default=0), max(epochs, default=0)}
        marks |= {m.start_epoch for m in quantizers[:1] + quantizers[-1:]}
        phases: list[Phase] = []
        for start, end in itertools.pairwise(sorted(mark for mark in marks if mark >= 0)):
            name = self.phase_at((start + end) / 2)
            if phases and phases[-1].name == name:
                start = phases.pop().start
            phases.append(Phase(name, start, end))
        return phases

    def phase_at(self, epoch: float) -> str:
        """The recipe's phase, with a name for the times when it has none."""
        pruning = any(m.end_epoch >= epoch for m in self.recipe.of_kind("pruning"))
        begun = any(m.start_epoch <= epoch for m in self.recipe.of_kind("pruning"))
        return self.recipe.phase(epoch) or ("pruning" if pruning and begun else "quantizing")


def timeline(recipe: Recipe, steps_per_epoch: float | None = None) -> Timeline:
    """With no ``steps_per_epoch``, the recipe's, or a usual one, or less if the run is long."""
    named = sorted({i for m in recipe.ordered if sets_optimizer(m) for i in groups_of(m) or ()})
    ramps = _distinct_ramps(recipe)
    setters = [m for m in recipe.ordered if sets_optimizer(m)]
    width = _WORK_OF_A_STEP + len(named) + len(ramps) + _most_at_once(setters)
    clock = Clock(_step_size(recipe, steps_per_epoch, width))

    groups = [*(f"group {index}" for index in named), "other groups"] if named else [""]
    rates, decays = ([Series([name]) for name in groups] for _ in range(2))
    sparsities = [Series(names) for _, names in ramps]
    acting = [*(_renumbered(m, named) for m in setters), *(ramp for ramp, _ in ramps)]
    steps = clock.first_step(max(recipe.max_epochs, 0)) + 1
    for planned in simulate(acting, clock.steps_per_epoch, steps, len(groups)):
        values = (*planned.lr, *planned.weight_decay)
        for series, value in zip((*rates, *decays), values, strict=True):
            series.note(planned.step, value)
        for place, series in enumerate(sparsities, len(setters)):
            held, value = place in planned.sparsities, planned.sparsities.get(place)
            series.note(planned.step, UNKNOWN if held and value is None else value)
    return Timeline(recipe, clock, _merged(rates), _merged(decays), _merged(sparsities))


def sets_optimizer(modifier: Modifier) -> bool:
    return "learning_rate" in modifier.kinds or isinstance(modifier, SetWeightDecayModifier)


def groups_of(modifier: Modifier) -> tuple[int, ...] | None:
    """The optimizer groups that a modifier sets, or None for all."""
    return getattr(modifier, "param_groups", None) or None


def ramps_of(pruner: PruningModifier) -> Iterator[PruningModifier]:
    """The pruner itself, or one for each sparsity of its map."""
    if isinstance(pruner, GradualPruningModifier) and isinstance(pruner.final_sparsity, dict):
        for sparsity, entries in pruner.final_sparsity.items():
            if entries:
                yield pruner.model_copy(update={"final_sparsity": sparsity, "params": entries})
    else:
        yield pruner


def _renumbered(modifier: Modifier, named: list[int]) -> Modifier:
    """So that naming group 1,000,000 does not call for a million of them."""
    groups = groups_of(modifier)
    places = groups and tuple(bisect.bisect_left(named, index) for index in groups)
    return modifier.model_copy(update={"param_groups": places}) if places else modifier


def _distinct_ramps(recipe: Recipe) -> list[tuple[PruningModifier, list[str]]]:
    """Each schedule once, with all the entries that follow it."""
    found: dict[str, tuple[PruningModifier, list[str]]] = {}
    for pruner in recipe.ordered:
        for ramp in ramps_of(pruner) if isinstance(pruner, PruningModifier) else ():
            schedule = repr((ramp.tag, [item for item in ramp if item[0] != "params"]))
            found.setdefault(schedule, (ramp, []))[1].extend(ramp.params or [ALL_PRUNABLE])
    return list(found.values())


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


def _merged(candidates: list[Series]) -> list[Series]:
    """Without the series that are never set, and with equal ones as one."""
    distinct: dict[object, Series] = {}
    for series in candidates:
        if series.values != [None]:
            course = (tuple(series.steps), tuple(series.values))
            distinct.setdefault(course, replace(series, names=[])).names.extend(series.names)
    return list(distinct.values())
