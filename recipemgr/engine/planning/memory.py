"""Where a plan's buffers lie in one arena, and the arenas that runs borrow."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from recipemgr.engine.kernels.jit import KernelCall
from recipemgr.engine.kernels.sizes import larger, typical
from recipemgr.engine.kernels.views import LINE, OVERREAD, Buffer, View, aligned_bytes, round_up
from recipemgr.engine.lowering.context import KernelStep, Segment


class Arena(NamedTuple):
    """The layout of a plan's memory.

    Attributes:
        offsets: Where each buffer begins.
        size: Its bytes, with a margin at each end for what kernels read around their views.
        scratch: The bytes of scratch memory that each thread needs besides.
        owners: The thread in whose part of the arena each buffer lies.
    """

    offsets: dict[Buffer, int]
    size: int
    scratch: int
    owners: Mapping[Buffer, int] | None = None


def calls_in(segments: Iterable[Segment]) -> Iterator[KernelCall]:
    steps = (step for segment in segments for step in segment.steps)
    return (call for step in steps for part in step.work for call in part)


def lay_out(segments: Sequence[Segment], overwritable: Mapping[Buffer, Sequence[Buffer]]) -> Arena:
    """Place the buffers in one arena. Those that are never needed at once share memory."""
    moments = [[v.buffer for v in views if v.buffer.data is None] for views in _uses(segments)]
    calls = list(calls_in(segments))
    margin = round_up(OVERREAD + _largest(call.reach for call in calls), LINE)
    # Each thread reuses only its own memory, lest it take lines from another core to write them.
    writers = _writers(segments)
    offsets, end = dict[Buffer, int](), margin
    for thread in sorted({writers.get(buffer, 0) for buffers in moments for buffer in buffers}):
        own = [[b for b in buffers if writers.get(b, 0) == thread] for buffers in moments]
        placed = place(own, overwritable, end)
        offsets, end = offsets | placed, _largest(at + buffer.size for buffer, at in placed.items())
    scratch = round_up(_largest(call.scratch for call in calls), LINE)
    return Arena(offsets, end + margin, scratch, writers)


def keeps_to_own_memory(step: KernelStep, owners: Mapping[Buffer, int]) -> bool:
    """Tell whether each thread's part of a step uses only constants and that thread's buffers."""
    return bool(owners) and all(
        argument.buffer.data is not None or owners.get(argument.buffer) == thread
        for thread, part in enumerate(step.work)
        for call in part
        for argument in call.arguments
        if isinstance(argument, View)
    )


def _largest(sizes: Iterable[int]) -> int:
    return functools.reduce(larger, dict.fromkeys(sizes), 0)


def _writers(segments: Sequence[Segment]) -> dict[Buffer, int]:
    """Find the first thread to use each buffer. What is copied in belongs to thread 0."""
    writers = {view.buffer: 0 for segment in segments for view in segment.imports.values()}
    for step in (step for segment in segments for step in segment.steps):
        for thread, part in enumerate(step.work):
            for view in (a for call in part for a in call.arguments if isinstance(a, View)):
                writers.setdefault(view.buffer, thread)
    return writers


def place(
    moments: Sequence[Sequence[Buffer]],
    overwritable: Mapping[Buffer, Sequence[Buffer]] | None = None,
    start: int = 0,
) -> dict[Buffer, int]:
    """Give each buffer the first offset that is free from its first moment to its last.

    Symbolic sizes take the order that their typical values give.
    """
    last_use = {buffer: moment for moment, buffers in enumerate(moments) for buffer in buffers}
    owners: dict[Buffer, Buffer] = {}  # the first buffer in its place, of those that it overwrites
    spans: dict[Buffer, tuple[int, int]] = {}
    below: dict[Buffer, list[Buffer]] = {}
    live: list[Buffer] = []
    for moment, buffers in enumerate(moments):
        for buffer in buffers:
            if buffer in owners:
                continue
            dying = [
                other
                for other in (overwritable or {}).get(buffer, ())
                if other in live and last_use[other] == moment and other.size == buffer.size
            ]
            others = [] if dying else [owners[other] for other in live]
            owners[buffer] = owners[dying[0]] if dying else buffer
            live.append(buffer)
            if not dying:
                first = _first_gap(
                    size := typical(buffer.size), sorted(map(spans.__getitem__, others))
                )
                spans[buffer], below[buffer] = (first, first + size), []
            for other in others:
                lower, upper = sorted((other, buffer), key=spans.__getitem__)
                below[upper].append(lower)
        live = [buffer for buffer in live if last_use[buffer] > moment]
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(spans, key=spans.__getitem__):
        offsets[buffer] = _largest(offsets[other] + other.size for other in below[buffer])
    return {buffer: start + offsets[owner] for buffer, owner in owners.items()}


def _uses(segments: Sequence[Segment]) -> Iterator[Iterable[View]]:
    """Yield the views that each moment of a run touches: a copy in, a step, or a copy out."""
    for segment in segments:
        yield segment.imports.values()
        for step in segment.steps:
            arguments = (
                argument for part in step.work for call in part for argument in call.arguments
            )
            yield [argument for argument in arguments if isinstance(argument, View)]
        yield segment.exports.values()


def _first_gap(size: int, taken: Iterable[tuple[int, int]]) -> int:
    start = 0
    for begin, end in taken:
        if start + size <= begin:
            break
        start = max(start, end)
    return start


class Workspace:
    """The memory of one run. ``bound`` keeps each program's tables for its addresses."""

    def __init__(self, size: int, scratch: int, threads: int) -> None:
        self.arena = aligned_bytes(size)
        self.scratch = [aligned_bytes(scratch) for _ in range(threads)]
        self.bound: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()


class Workspaces:
    """A pool with one workspace for each call in progress. They grow as needed, and are kept."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._idle: list[Workspace] = []

    @contextmanager
    def borrowed(self, arena: Arena) -> Iterator[Workspace]:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(arena.size, arena.scratch, self._threads)
        size, scratch = len(workspace.arena), len(workspace.scratch[0])
        if size < arena.size or scratch < arena.scratch:
            workspace = Workspace(max(size, arena.size), max(scratch, arena.scratch), self._threads)
        yield workspace
        # After an exception it is dropped instead, as a helper thread may still be using it.
        self._idle.append(workspace)
