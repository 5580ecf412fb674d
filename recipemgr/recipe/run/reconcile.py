"""Keeping the clock level with a loader whose length is not ``steps_per_epoch``.

With S steps an epoch and L batches, once j batches of epoch E are finished the clock stands
at floor((E + j / L) * S). Steps are emulated where there are too few real ones, and the
clock is held where there are too many.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import TypeVar

from recipemgr.errors import UserError
from recipemgr.recipe.run.attachment import Run
from recipemgr.utils.clock import Clock, Position

T = TypeVar("T")


def reconciled(run: Run, loader: Iterable[T]) -> Iterator[T]:
    """What is left of the present epoch's batches."""
    try:
        length = len(loader)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):  # also a DataLoader over a dataset with no length
        length = None
    if length == 0:
        raise UserError("the loader has no batches")
    return _batches(run, loader, length)


def _batches(run: Run, loader: Iterable[T], length: int | None) -> Iterator[T]:
    steps_per_epoch = run.clock.steps_per_epoch
    start = finished = _resume(run.position, run.clock, length)
    end = start.next_epoch()

    def reach(position: Position) -> None:
        run.advance_to(position.step(steps_per_epoch))
        run.position = position

    reach(start)
    try:
        for seen, batch in itertools.islice(enumerate(loader, 1), start.batches, None):
            finished = dataclasses.replace(start, batches=min(seen, length or seen))
            limit = (finished if length else end).step(steps_per_epoch)
            run.advance_to(run.clock.step, limit=limit, batch=finished)
            yield batch
            reach(finished)
        reach(end)
    finally:
        if run.open_batch is finished:  # the loop was left early: the clock runs freely again
            run.advance_to(run.clock.step)


def _resume(saved: Position | None, clock: Clock, length: int | None) -> Position:
    """Where in a loader of ``length`` batches the run stands."""
    if saved is None or not saved.explains(clock):
        return _from_clock(clock, length)
    if saved.batches == saved.length:
        return Position(saved.epoch + 1, 0, length)
    if saved.length and length:
        return Position(saved.epoch, saved.batches * length // saved.length, length)
    return dataclasses.replace(saved, length=length)


def _from_clock(clock: Clock, length: int | None) -> Position:
    whole = Position(round(clock.epoch), 0, length)
    if clock.step in (whole.step(clock.steps_per_epoch), clock.whole_steps(whole.epoch)):
        return whole
    epoch = math.floor(clock.epoch)
    share = clock.epoch - epoch
    return Position(epoch, math.floor(share * (length or clock.steps_per_epoch) + 1e-6), length)
