"""The recipe that a run follows, and what it means for the flags."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from recipemgr import recipe as recipes
from recipemgr.adapters.torchvision.flags import Flags, spelled
from recipemgr.adapters.torchvision.request import Request
from recipemgr.errors import UserError
from recipemgr.manager import ScheduledModifierManager as Manager
from recipemgr.storage.checkpoint import Checkpoint
from recipemgr.utils.table import counted

_NO_RECIPE = "modifiers:\n  - !EpochRangeModifier {start_epoch: 0, end_epoch: -1}\n"
_SCHEDULER = ("lr_scheduler", "lr_step_size", "lr_gamma", "lr_min")
_WARMUP = ("lr_warmup_epochs", "lr_warmup_decay", "lr_warmup_method")


@dataclass(frozen=True)
class Schedule:
    """All as text, which is how a checkpoint keeps it."""

    original: str | None  # as given
    printed: str  # with its variables and any rescaling applied
    history: str | None  # composed after the recipe of the starting checkpoint
    earlier_epochs: int


def load_schedule(request: Request, start: Checkpoint | None) -> tuple[Manager, Schedule]:
    flags = request.flags
    if request.resumed is not None:
        schedule = Schedule(**request.resumed.extra["run"]["schedule"])
        source = flags.recipe if "recipe" in request.given else schedule.original
        manager = _loaded(source, flags)
        if str(manager) != schedule.printed:
            raise UserError(
                f"the recipe has changed since {request.resumed.path} was saved: leave out "
                "--recipe and --recipe-args to resume, or start a new run with --checkpoint-path"
            )
        return manager, schedule

    manager = _loaded(flags.recipe, flags)
    original = None if flags.recipe is None else recipes.read(flags.recipe).text
    if start is None or start.recipe is None:
        return manager, Schedule(original, str(manager), original and str(manager), 0)
    earlier = Manager.from_yaml(start.recipe)
    history = _composed(earlier, manager) if original else start.recipe
    return manager, Schedule(original, str(manager), history, max(0, earlier.max_epochs))


def _loaded(source: str | None, flags: Flags) -> Manager:
    if source is None:
        for name in ("recipe_args", "rescale_epochs"):
            if getattr(flags, name):
                raise UserError(f"{spelled(name)} needs --recipe")
    manager = Manager.from_yaml(source or _NO_RECIPE, recipe_variables=flags.recipe_args)
    return manager.rescaled(flags.rescale_epochs) if flags.rescale_epochs else manager


def _composed(earlier: Manager, later: Manager) -> str:
    """The same staged recipe may well be run twice, so its stages are renamed."""
    stages = later.modifiers
    if isinstance(stages, dict) and isinstance(earlier.modifiers, dict):
        count = earlier.num_stages()
        later = Manager(
            {f"{k}_{count}" if k in earlier.modifiers else k: v for k, v in stages.items()}
        )
    return str(Manager.compose_staged(earlier, later))


def overruled(request: Request, manager: Manager, text: str | None) -> Iterator[str]:
    """For each flag that was given and loses, what wins and how to change that."""
    flags, given = request.flags, request.given

    def lost(names: tuple[str, ...], why: str) -> Iterator[str]:
        if mine := [spelled(name) for name in names if name in given]:
            yield f"{', '.join(mine)}: no effect, as {why}"

    if manager.max_epochs > 0 and flags.epochs != manager.max_epochs:
        why = f"the recipe wins and runs for {counted(manager.max_epochs, 'epoch')}"
        yield from lost(("epochs",), f"{why}; to override it, use --rescale-epochs {flags.epochs}")
    if text and manager.max_epochs <= 0 and "epochs" not in given and not request.resumed:
        yield f"the recipe sets no length, so the run takes {flags.epochs} epochs: see --epochs"
    rates = manager.learning_rate_modifiers
    decays = [m for m in manager.iter_modifiers() if m.tag == "SetWeightDecayModifier"]
    for modifiers, name, what, fields in (
        (rates, "lr", "learning rate", "init_lr|learning_rate"),
        (decays, "weight_decay", "weight decay", "weight_decay"),
    ):
        if modifiers and name in given:
            first = min(modifier.window.start for modifier in modifiers)
            effect = f"it holds only until epoch {first:g}" if first else "no effect"
            how = _how_to_override(text or "", fields, getattr(flags, name))
            yield f"{spelled(name)}: {effect}, as the recipe wins and sets the {what}; {how}"
    if rates:
        why = "the recipe wins and schedules the learning rate; to override it, edit the recipe"
        yield from lost(_SCHEDULER + _WARMUP, why)

    scheduler = None if rates else flags.lr_scheduler
    for names, applies, why in (
        (("lr_step_size",), scheduler in (None, "steplr"), "only steplr has steps"),
        (("lr_gamma",), scheduler != "cosineannealinglr", "cosineannealinglr has no factor"),
        (("lr_min",), scheduler in (None, "cosineannealinglr"), "it is for cosineannealinglr"),
        (_WARMUP[1:], rates or flags.lr_warmup_epochs, "--lr-warmup-epochs is 0"),
        (("momentum",), "adam" not in flags.opt, f"{flags.opt} has no such setting"),
        (("model_ema_steps", "model_ema_decay"), flags.model_ema, "--model-ema is off"),
        (("ra_reps",), flags.ra_sampler, "--ra-sampler is off"),
        (("ra_magnitude",), flags.auto_augment == "ra", "it is for --auto-augment ra"),
        (("augmix_severity",), flags.auto_augment == "augmix", "it is for --auto-augment augmix"),
        (("teacher_arch_key",), flags.distill_teacher, "there is no --distill-teacher"),
        (("print_freq",), False, "--logging-steps does that"),
        (("pretrained_dataset", "pretrained_teacher_dataset"), False, "weights name their own"),
    ):
        if not applies:
            yield from lost(names, why)


def _how_to_override(text: str, fields: str, value: float) -> str:
    variable = re.search(rf"\b(?:{fields}):\s*[\"']?(?:eval\((\w+)\)|\*(\w+))", text)
    if variable is None:
        return "to override it, edit the recipe"
    return f"to override it, use --recipe-args {variable[1] or variable[2]}={value:g}"
