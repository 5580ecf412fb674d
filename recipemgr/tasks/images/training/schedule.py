"""The recipe that a run follows, and what it means for the flags."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from recipemgr import recipe as recipes
from recipemgr.errors import UserError
from recipemgr.recipe.manager import ScheduledModifierManager as Manager
from recipemgr.storage.saved import SavedModel
from recipemgr.tasks.images.flags import RATE, RULES, Flags
from recipemgr.tasks.images.request import Request
from recipemgr.utils.text import counted

_NO_RECIPE = "modifiers:\n  - !EpochRangeModifier {start_epoch: 0, end_epoch: -1}\n"


@dataclass(frozen=True)
class Schedule:
    """The recipe of a run as text, which is how a checkpoint keeps it."""

    original: str | None  # as given
    printed: str  # with its variables and any rescaling applied
    history: str | None  # composed after the recipe of the starting checkpoint
    earlier_epochs: int
    adapted: str | None = None  # what is run in place of ``printed``, once fitted to the model

    @property
    def final(self) -> str:
        return self.adapted or self.printed


def load_schedule(request: Request, start: SavedModel | None) -> tuple[Manager, Schedule]:
    flags = request.flags
    if request.resumed is not None:
        schedule = Schedule(**request.resumed.extra["run"]["schedule"])
        source = flags.recipe if "recipe" in request.given else schedule.original
        manager = _load_manager(source, flags)
        if str(manager) != schedule.printed:
            raise UserError(
                f"the recipe has changed since {request.resumed.path} was saved: leave out "
                "`recipe` and `recipe_args` to resume, or start a new run with `checkpoint_path`"
            )
        return Manager.from_yaml(schedule.adapted) if schedule.adapted else manager, schedule

    manager = _load_manager(flags.recipe, flags)
    original = None if flags.recipe is None else recipes.read(flags.recipe).text
    if start is None or start.recipe is None:
        return manager, Schedule(original, str(manager), original and str(manager), 0)
    earlier = Manager.from_yaml(start.recipe)
    history = _compose(earlier, manager) if original else start.recipe
    return manager, Schedule(original, str(manager), history, max(0, earlier.max_epochs))


def adapted(
    schedule: Schedule, manager: Manager, start: SavedModel | None
) -> tuple[Manager, Schedule]:
    """Put ``manager`` in place of the recipe as given, just as a resumed run will read it."""
    manager = Manager.from_yaml(text := str(manager))
    history = schedule.history
    if schedule.original is not None:
        earlier = start and start.recipe
        history = _compose(Manager.from_yaml(earlier), manager) if earlier else text
    return manager, replace(schedule, history=history, adapted=text)


def _load_manager(source: str | None, flags: Flags) -> Manager:
    for name, rules in RULES.items():
        if source is None and rules.get("needs") == "recipe" and getattr(flags, name):
            raise UserError(f"`{name}` needs `recipe`")
    manager = Manager.from_yaml(source or _NO_RECIPE, recipe_variables=flags.recipe_args)
    return manager.rescaled(flags.rescale_epochs) if flags.rescale_epochs else manager


def _compose(earlier: Manager, later: Manager) -> str:
    """The same staged recipe may well be run twice, so its stages are renamed."""
    stages = later.modifiers
    if isinstance(stages, dict) and isinstance(earlier.modifiers, dict):
        count = earlier.num_stages()
        later = Manager(
            {f"{k}_{count}" if k in earlier.modifiers else k: v for k, v in stages.items()}
        )
    return str(Manager.compose_staged(earlier, later))


def flag_warnings(request: Request, manager: Manager, text: str | None) -> Iterator[str]:
    """For each flag that was given in vain, why it has no effect and how to change that."""
    flags, given = request.flags, request.given
    if "epochs" in given and 0 < manager.max_epochs != flags.epochs:
        yield (
            "`epochs`: no effect, as the recipe wins and runs for "
            f"{counted(manager.max_epochs, 'epoch')}; use `rescale_epochs={flags.epochs}` instead"
        )
    if text and manager.max_epochs <= 0 and "epochs" not in given and not request.resumed:
        yield f"the recipe sets no length, so the run takes {flags.epochs} epochs: see `epochs`"
    rates = manager.learning_rate_modifiers
    decays = [m for m in manager.iter_modifiers() if m.hyperparameter == "weight_decay"]
    for modifiers, name, what, fields in (
        (rates, "lr", "learning rate", "init_lr|learning_rate"),
        (decays, "weight_decay", "weight decay", "weight_decay"),
    ):
        if modifiers and name in given:
            first = min(modifier.window.start for modifier in modifiers)
            effect = f"it holds only until epoch {first:g}" if first else "no effect"
            how = _how_to_override(text or "", fields, getattr(flags, name))
            yield f"`{name}`: {effect}, as the recipe wins and sets the {what}; {how}"
    for name in sorted(given):
        rules = RULES[name]
        other, _, values = rules.get("only_if", "").partition("=")
        if rates and RATE in rules["traits"]:
            yield f"`{name}`: no effect, as the recipe wins and sets the learning rate; edit it"
        elif "unused" in rules:
            yield f"`{name}`: no effect, as {rules['unused']}"
        elif values and getattr(flags, other) not in values.split("|"):
            yield f"`{name}`: no effect unless `{other}` is {values.replace('|', ' or ')}"
        elif other and not getattr(flags, other):
            yield f"`{name}`: no effect without `{other}`"


def _how_to_override(text: str, fields: str, value: float) -> str:
    variable = re.search(rf"\b(?:{fields}):\s*[\"']?(?:eval\((\w+)\)|\*(\w+))", text)
    if variable is None:
        return "to override it, edit the recipe"
    return f"to override it, use `recipe_args='{variable[1] or variable[2]}={value:g}'`"
