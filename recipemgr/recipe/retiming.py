"""New recipes from old ones: one after another, or fitted into another number of epochs."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from recipemgr.errors import RecipeError, raise_together
from recipemgr.modifiers.base import REGISTRY, Modifier
from recipemgr.recipe.model import Recipe
from recipemgr.utils.clock import TOLERANCE, UNSET


def compose(base: Recipe, addition: Recipe, keep_original_epochs: bool = False) -> Recipe:
    """A staged recipe in which ``addition`` starts where ``base`` ends."""
    if not keep_original_epochs:
        boundary = max(0, base.max_epochs)
        base = _map_modifiers(base, lambda modifier: _end_at(modifier, boundary))
        addition = _map_modifiers(addition, lambda modifier: _delay(modifier, boundary))
    base_name = f"pre_{next(iter(addition.stages))}" if addition.staged else "stage_0"
    addition_name = f"stage_{len(base.stages) + 1}" if base.staged else "stage_1"
    stages: dict[str, tuple[Modifier, ...]] = {}
    metadata: dict[str, Any] = {}
    for recipe, unstaged_name in ((base, base_name), (addition, addition_name)):
        shared, by_stage = recipe.metadata_by_stage()
        for name, modifiers in recipe.stages.items():
            name = unstaged_name if name is None else name
            if name in stages:
                raise RecipeError(f"both recipes have a stage named {name!r}; rename one")
            stages[name] = modifiers
            if own := shared | by_stage.get(name, {}):
                metadata[name] = own
    return Recipe.of(stages, metadata, addition.steps_per_epoch or base.steps_per_epoch)


def rescale(recipe: Recipe, epochs: float) -> Recipe:
    """The same schedule and targets in a run of ``epochs``."""
    is_number = isinstance(epochs, numbers.Real) and not isinstance(epochs, bool)
    if not is_number or not 0 < epochs < math.inf:
        raise RecipeError(f"can rescale only to a positive number of epochs, not {epochs!r}")
    if recipe.max_epochs <= 0:
        raise RecipeError("the recipe has no length to rescale; add an EpochRangeModifier")
    scale = float(epochs) / recipe.max_epochs
    scaled = _map_modifiers(recipe, lambda modifier: modifier.retimed(scale=scale))
    if scaled.max_epochs >= epochs - TOLERANCE:
        return scaled
    # The recipe ended inside its last epoch, and the rest of that epoch has grown past one.
    span = REGISTRY["EpochRangeModifier"](start_epoch=max(0, scaled.min_epochs), end_epoch=epochs)
    last = list(scaled.stages)[-1]
    return replace(scaled, stages={**scaled.stages, last: (*scaled.stages[last], span)})


def _map_modifiers(recipe: Recipe, change: Callable[[Modifier], Modifier]) -> Recipe:
    def located(modifier: Modifier) -> Modifier:
        try:
            return change(modifier)
        except RecipeError as error:
            raise_together(modifier.origin.locate(error))
            raise

    stages = {name: tuple(map(located, stage)) for name, stage in recipe.stages.items()}
    return replace(recipe, stages=stages)


def _end_at(modifier: Modifier, boundary: int) -> Modifier:
    if modifier.end_epoch != UNSET or modifier.ignores_end or modifier.outlives_stage:
        return modifier
    return modifier.replaced(end_epoch=boundary)


def _delay(modifier: Modifier, boundary: int) -> Modifier:
    moved = modifier.retimed(shift=boundary)
    return moved.replaced(start_epoch=boundary) if moved.start_epoch == UNSET else moved
