"""All that can be said of a recipe before a run: its faults, its likely mistakes, its effects."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from recipemgr.errors import RecipeError, RecipeWarning
from recipemgr.model.names import ALL_PRUNABLE, Targets
from recipemgr.modifiers.pruning.pruner import PruningModifier
from recipemgr.preview.effects import Effects, effects
from recipemgr.preview.lints import doubts, finding, named
from recipemgr.preview.timeline import USUAL_STEPS_PER_EPOCH, ramps_of
from recipemgr.recipe import Recipe, salvage
from recipemgr.utils.files import StrPath


@dataclass(frozen=True)
class Review:
    recipe: Recipe | None  # the modifiers that are sound
    faults: list[RecipeError]
    warnings: list[RecipeError]
    effects: Effects | None  # only with a model, and no fault


def review(
    source: StrPath,
    variables: Mapping[str, Any] | str | None = None,
    model: nn.Module | None = None,
) -> Review:
    """The model is left with the recipe's quantizers."""
    outcome, doubted = None, []
    targets = None if model is None else Targets(model)

    def resolve(entries: Collection[str]) -> Collection[str]:
        entries = entries or [ALL_PRUNABLE]
        return entries if targets is None else targets.select(entries, strict=False)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        recipe, faults = salvage(source, variables)
        if recipe and model is None:
            faults += _clashes(recipe)
        elif recipe and model is not None:
            try:
                outcome = effects(recipe, model, recipe.steps_per_epoch or USUAL_STEPS_PER_EPOCH)
            except RecipeError as error:
                faults += error.faults
        if recipe and not faults:  # half a recipe would raise false doubts
            doubted = doubts(recipe, resolve)
    for message in (warning.message for warning in caught):
        own = isinstance(message, RecipeWarning) and message.finding
        doubted.append(own or RecipeError(str(message)))
    return Review(recipe, _in_order(faults), _in_order(doubted), None if faults else outcome)


def _clashes(recipe: Recipe) -> Iterator[RecipeError]:
    """Pruners that share an entry at the same time, which any model would refuse."""
    latest: dict[str, PruningModifier] = {}  # by entry, the pruner so far that ends last
    pruners = [m for m in recipe.ordered if isinstance(m, PruningModifier)]
    for pruner in sorted(pruners, key=lambda m: (m.window.start, m.window.end)):
        entries = [e for ramp in ramps_of(pruner) for e in ramp.params or [ALL_PRUNABLE]]
        shared = (e for e in entries if e in latest and pruner.window.overlaps(latest[e].window))
        if entry := next(shared, None):
            rivals = f"{pruner.tag} and {named(latest[entry])}"
            yield finding(pruner, "params", f"{rivals} would both prune {entry} at the same time")
        for entry in entries:
            if entry not in latest or pruner.window.end >= latest[entry].window.end:
                latest[entry] = pruner


def _in_order(findings: list[RecipeError]) -> list[RecipeError]:
    distinct = {str(found): found for found in findings}
    return sorted(distinct.values(), key=lambda found: found.line or 0)
