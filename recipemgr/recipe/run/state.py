"""A run as tensors and plain data, and back.

Keys and shapes are the same at every step, so ``torch.distributed.checkpoint`` can load
into the state of a fresh run.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from recipemgr.errors import RecipeError, UserError
from recipemgr.modifiers.action import Action
from recipemgr.recipe import Recipe, dump, load
from recipemgr.recipe.run.attachment import Run
from recipemgr.utils.clock import Clock, Position
from recipemgr.utils.version import check_version

FORMAT_VERSION = 1


def capture(recipe: Recipe, run: Run | None) -> dict[str, Any]:
    state = {"format_version": FORMAT_VERSION, "recipe": dump(recipe, include_metadata=False)}
    if run is None:
        return state
    return {
        **state,
        "step": run.clock.step,
        "steps_per_epoch": run.clock.steps_per_epoch,
        "position": run.position and list(dataclasses.astuple(run.position)),
        "settings": run.context.settings.state_dict(),
        "modifiers": {
            str(index): {"last_update": action.last_update, "state": action.state_dict()}
            for index, action in enumerate(run.actions)
        },
    }


def clock_of(state: Mapping[str, Any]) -> Clock:
    return Clock(state.get("steps_per_epoch", 1), state.get("step", 0))


def check(state: Mapping[str, Any], recipe: Recipe, strict: bool) -> None:
    """Refuse anything but a manager's state and, with ``strict``, that of another recipe."""
    if not isinstance(state, Mapping) or not {"format_version", "recipe"} <= state.keys():
        raise UserError("this is not the state_dict of a recipemgr manager")
    check_version("the manager's state", state["format_version"], FORMAT_VERSION)
    if strict and (change := _change(state, recipe)):
        raise RecipeError(
            f"the state was saved under another recipe: {change}. With strict=False, the "
            "clock and the unchanged modifiers are restored"
        )


def _saved_recipe(state: Mapping[str, Any], recipe: Recipe) -> Recipe:
    same = state["recipe"] == dump(recipe, include_metadata=False)
    return recipe if same else load(state["recipe"])


def _change(state: Mapping[str, Any], recipe: Recipe) -> str | None:
    """The first difference between the saved recipe and this one."""
    before, now = _saved_recipe(state, recipe).ordered, recipe.ordered
    if len(before) != len(now):
        return f"it had {len(before)} modifiers, not {len(now)}"
    for old, new in zip(before, now, strict=True):
        if old.tag != new.tag:
            return f"it had a {old.tag} where this has a {new.tag}"
        for (field, was), (_, value) in zip(old, new, strict=True):
            if was != value:
                return f"{old.tag} had {field} {was!r:.80}, not {value!r:.80}"
    return None


def matched(
    state: Mapping[str, Any], recipe: Recipe, run: Run
) -> dict[Action[Any], Mapping[str, Any]]:
    """Each action's saved entry, checked against the model. Actions with none start late."""
    if "modifiers" not in state:
        return {}
    entries = [state["modifiers"][str(index)] for index in range(len(state["modifiers"]))]
    if _change(state, recipe) is None:
        found = dict(zip(run.actions, entries, strict=True))
    else:
        found = {}
        spare = list(zip(_saved_recipe(state, recipe).ordered, entries, strict=True))
        for action in run.actions:
            index = next((i for i, (spec, _) in enumerate(spare) if spec == action.spec), None)
            if index is not None and not action.replays:
                found[action] = spare.pop(index)[1]
    found = {action: found[action] for action in run.installed if action in found}
    for action, entry in found.items():
        action.check_state(entry.get("state", {}))
    return found


def restore(state: Mapping[str, Any], recipe: Recipe, run: Run) -> None:
    if "modifiers" not in state:  # saved before any attach
        return
    entries = matched(state, recipe, run)
    run.position = state["position"] and Position(*state["position"])
    run.clock.step = _same_moment(clock_of(state), run.position, run.clock)
    if _change(state, recipe) is None:
        run.context.settings.load_state_dict(state["settings"])
    for action, entry in entries.items():
        action.last_update = entry["last_update"]
        action.load_state_dict(entry.get("state", {}))
    run.schedule(run.installed)
    run.on_clock_change()


def _same_moment(saved: Clock, position: Position | None, clock: Clock) -> int:
    """The step of ``clock`` at which the saved run carries on."""
    if saved.steps_per_epoch == clock.steps_per_epoch:
        return saved.step
    if position and position.length and position.explains(saved):
        return position.step(clock.steps_per_epoch)
    return clock.whole_steps(saved.epoch)
