"""The flags that a run takes from its recipe, or because it starts from trained weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from recipemgr.errors import UserError, nearest
from recipemgr.recipe.manager import ScheduledModifierManager
from recipemgr.storage.saved import SavedModel
from recipemgr.tasks.images.flags import RATE, RECIPE, flags_with
from recipemgr.tasks.images.request import Request

_METADATA_KEY = "train_flags"
_FINE_TUNING = {"opt": "relative_adamw", "crop_scale": 0.3}


def with_defaults(
    request: Request, manager: ScheduledModifierManager, source: SavedModel | None
) -> Request:
    """Fill in the flags that neither the user, a resumed run nor ``source`` gives."""
    flags, given = request.flags, request.given
    if request.has_stored_flags:
        return request
    defaults: dict[str, Any] = {}
    if (
        flags.starts_trained
        and not manager.learning_rate_modifiers
        and not given & {"lr", "opt", "momentum"}
    ):
        defaults |= _FINE_TUNING
    defaults |= _of_recipe(manager)
    is_relative = (flags.opt if "opt" in given else defaults.get("opt")) == "relative_adamw"
    if is_relative and not given & flags_with(RATE):
        defaults["lr_scheduler"] = "onecycle"
    inherited = (source and source.preprocessing) or {}
    names = defaults.keys() - given - inherited.keys()
    return request.with_flags({name: defaults[name] for name in names})


def _of_recipe(manager: ScheduledModifierManager) -> Mapping[str, Any]:
    """Return the flags in the recipe's metadata. A recipe is never trusted to name a file."""
    wanted, allowed = manager.metadata.get(_METADATA_KEY, {}), flags_with(RECIPE)
    if not isinstance(wanted, Mapping):
        raise UserError(f"its {_METADATA_KEY} must map flags to values", setting="recipe")
    for name, value in wanted.items():
        if name not in allowed and (name, value) != ("distill_teacher", "self"):
            problem = f"its {_METADATA_KEY} cannot set {name!r:.60} to {value!r:.60}"
            raise UserError(problem, suggestion=nearest(name, allowed), setting="recipe")
    return wanted
