"""All that can be said of a recipe before a run: its faults, its likely mistakes, its effects."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from recipemgr.errors import RecipeError, in_file_order
from recipemgr.model.names import Targets
from recipemgr.recipe import Recipe, salvage
from recipemgr.recipe.preview.effects import Effects, effects
from recipemgr.recipe.run.attachment import overlaps
from recipemgr.recipe.run.forecast.lints import lints
from recipemgr.recipe.run.forecast.timeline import USUAL_STEPS_PER_EPOCH, ramps_of
from recipemgr.utils.files import StrPath


@dataclass(frozen=True)
class Review:
    recipe: Recipe | None  # the modifiers that have no fault
    faults: list[RecipeError]
    warnings: list[RecipeError]
    effects: Effects | None  # only with a model, and no fault


def review(
    source: StrPath,
    variables: Mapping[str, Any] | str | None = None,
    model: nn.Module | None = None,
) -> Review:
    """Check a recipe, alone or against ``model``, which keeps the recipe's quantizers."""
    found, warned = None, []
    targets = None if model is None else Targets(model)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        recipe, faults = salvage(source, variables)
        if recipe and model is None:
            faults += overlaps(
                (m, [entry for ramp in ramps_of(m) for entry in ramp.params])
                for m in recipe.ordered
            )
        elif recipe and model is not None:
            try:
                found = effects(recipe, model, recipe.steps_per_epoch or USUAL_STEPS_PER_EPOCH)
            except RecipeError as error:
                faults += error.faults
        if recipe and not faults:  # half a recipe would raise false warnings
            warned = lints(recipe, targets)
    for message in (warning.message for warning in caught):
        warned.append(getattr(message, "finding", None) or RecipeError(str(message)))
    return Review(recipe, in_file_order(faults), in_file_order(warned), None if faults else found)
