"""Applying a recipe without training: one pass over its actions, and a check of the result."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from recipemgr.errors import warn
from recipemgr.layerwise.passes import lending
from recipemgr.model.calibration import Calibration, draw_batches
from recipemgr.model.names import Targets
from recipemgr.model.outputs import SCORE_NAMES, WRECKED, Reference
from recipemgr.model.ranks import reshard
from recipemgr.model.snapshot import Snapshot
from recipemgr.modifiers import Context, LayerPruningModifier, Modifier, RecoveryModifier
from recipemgr.modifiers.layerwise.base import LayerwiseModifier, computing_device
from recipemgr.modifiers.layerwise.shapes import ShapeModifier
from recipemgr.recipe.run.attachment import Run
from recipemgr.utils.clock import Clock, reached
from recipemgr.utils.progress import Reporter

_COMPARED_SAMPLES = 16


def apply_once(run: Run) -> None:
    """Let each action that has started by the clock's epoch reach its effect, in order.

    Blocks go first, and then heads and channels, so that what is fitted to the data is fitted to
    the smaller model.
    """
    due = [action for action in run.actions if reached(run.clock.epoch, action.window.start)]
    if any(isinstance(action.spec, LayerwiseModifier) for action in due):
        for kind in (LayerPruningModifier, ShapeModifier):
            for action in (action for action in due if isinstance(action.spec, kind)):
                action.one_shot()
    run.install()
    for action in due:
        action.one_shot()


def apply_modifiers(
    modifiers: Sequence[Modifier], model: nn.Module, epoch: float, options: Mapping[str, Any]
) -> None:
    """Apply a part of a recipe, in a run of its own that is finalized at once."""
    context = Context(model, Targets(model), Clock.standing_at(epoch), "one_shot", options)
    run = Run(modifiers, context)
    try:
        apply_once(run)
        run.complete()
    finally:
        run.finalize()


@contextmanager
def safeguarded(run: Run) -> Iterator[None]:
    """Put the model back if the block fails. Otherwise, say how far its outputs have moved."""
    model = run.context.model
    with Snapshot(model) as dense:
        try:
            reference = _reference(run)
            yield
            if reference is not None and reference.metrics:
                _report(run, reference)
        except BaseException:
            run.withdraw()
            dense.restore()
            raise


def _reference(run: Run) -> Reference | None:
    model, options = run.context.model, run.context.options
    loader, function = options.get("calibration_dataloader"), options.get("calibration_function")
    steps = (getattr(m, "num_calibration_steps", None) for m in run.context.modifiers)
    if loader is None or all(count == 0 for count in steps):
        return None
    lends = any(isinstance(modifier, LayerwiseModifier) for modifier in run.context.modifiers)
    calibration = Calibration(
        model,
        draw_batches(model, loader, 1),
        function,
        computing_device(options) if lends else None,
    )
    try:
        with lending(calibration):
            return Reference.of(calibration.first(_COMPARED_SAMPLES))
    except Exception:  # a modifier that runs the batches will report it, and others need not
        return None
    finally:
        reshard(model)


def _report(run: Run, reference: Reference) -> None:
    model, modifiers = run.context.model, run.context.modifiers
    with lending(reference.calibration):
        comparison = reference.compare(model)
    reshard(model)
    if not comparison.shapes_match:
        return
    change = (
        f"the model's output by {comparison.error:.1%} on {len(comparison.scores)} calibration "
        f"samples ({SCORE_NAMES[reference.kind]} {comparison.score:.2f}, of 100)"
    )
    # Quantization has a warning of its own, which names the layers.
    if comparison.error > WRECKED and any("pruning" in m.kinds for m in modifiers):
        recovers = any(isinstance(m, RecoveryModifier) for m in modifiers)
        advice = "recover for longer" if recovers else "add a RecoveryModifier"
        warn(f"the recipe changes {change}: prune less, {advice}, or let compress choose")
    else:
        Reporter(bool(run.context.options.get("quiet"))).say(f"The recipe changes {change}")


def share_calibration_data(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the keywords of ``apply``, with batches that every reader can read in full.

    A generator would be used up by its first reader, so its batches are kept.
    """
    batches = options.get("calibration_dataloader")
    if isinstance(batches, Iterator):
        return {**options, "calibration_dataloader": _Replayed(batches)}
    return options


class _Replayed:
    """Draws an iterator's items as they are needed, and gives them again on each pass."""

    def __init__(self, batches: Iterator[Any]) -> None:
        (self._from_start,) = itertools.tee(batches, 1)

    def __iter__(self) -> Iterator[Any]:
        return copy.copy(self._from_start)
