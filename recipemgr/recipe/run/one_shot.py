"""Applying a recipe without training: the one pass over its actions, and the data they share."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from recipemgr.recipe import Recipe
from recipemgr.recipe.run.attachment import Run
from recipemgr.utils.clock import reached


def apply_once(run: Run) -> None:
    """Let each action that has started by the clock's epoch reach its effect, in order."""
    run.install()
    for action in run.actions:
        if reached(run.clock.epoch, action.window.start):
            action.one_shot()


def share_calibration_data(recipe: Recipe, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """The keywords of ``apply``, with calibration batches that every modifier can read in full.

    A generator would be used up by its first reader, so with several its batches are kept.
    """
    batches = options.get("calibration_dataloader")
    readers = sum(
        hasattr(m, "num_calibration_steps") or m.takes_any_keyword for m in recipe.ordered
    )
    if readers > 1 and isinstance(batches, Iterator):
        return {**options, "calibration_dataloader": _Replayed(batches)}
    return options


class _Replayed:
    """Draws an iterator's items as they are needed, and gives them again on each pass."""

    def __init__(self, batches: Iterator[Any]) -> None:
        (self._from_start,) = itertools.tee(batches, 1)

    def __iter__(self) -> Iterator[Any]:
        return copy.copy(self._from_start)
