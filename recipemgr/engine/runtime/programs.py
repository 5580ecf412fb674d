"""A segment of steps as tables that the runner walks in one foreign call."""

from __future__ import annotations

import copy
import ctypes
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

import numpy as np

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.kernels.jit import Argument, compiled
from recipemgr.engine.kernels.runner import PROGRESS_BYTES, RunnerKernel, yield_function
from recipemgr.engine.kernels.sizes import Size, Symbols, Values
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Array, Buffer, View
from recipemgr.engine.lowering.context import Segment
from recipemgr.engine.planning.memory import Workspace, calls_in, keeps_to_own_memory
from recipemgr.utils.timing import clock_for

_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)  # which releases the GIL


@dataclass
class _Bound:
    """A program in one workspace.

    Attributes:
        values: The sizes that its arguments and arrays are for, if those are symbolic.
        is_awake: For each thread, whether it is in the runner or on its way there.
        runner_arguments: A row for each thread, as ``RunnerKernel`` lists them.
        pools: For each helper, the pool that it was last sent to.
        launches: For each thread, the addresses of that row and of its scratch memory.
        memory: The other arrays that addresses point into, held here to keep them alive.
    """

    values: Values | None
    arguments: Array
    imports: list[tuple[str, Array]]
    exports: list[tuple[str, Array]]
    is_awake: Array
    runner_arguments: Array
    pools: dict[int, Executor]
    launches: list[tuple[int, int]]
    memory: tuple[Array, ...]


class _Key:
    """What a program and its twins go by in a workspace, for as long as one of them lives."""


class Program:
    """A compiled segment. Its tables hold offsets, which become addresses in each workspace.

    Args:
        owners: The thread in whose part of the arena each buffer lies, if it is so divided.
    """

    def __init__(
        self,
        segment: Segment,
        offsets: Mapping[Buffer, int],
        target: Target,
        owners: Mapping[Buffer, int] | None = None,
    ) -> None:
        self.nodes = segment.nodes
        self._imports, self._exports, self._offsets = segment.imports, segment.exports, offsets
        self._step_nodes = [step.node for step in segment.steps]
        self._threads = max((len(step.work) for step in segment.steps), default=1)

        calls = list(calls_in([segment]))
        arguments = [argument for call in calls for argument in call.arguments]
        buffers = [a.buffer if isinstance(a, View) else None for a in arguments]
        self.constants = {buffer for buffer in buffers if buffer and buffer.data is not None}
        numbers = [encoded(argument, offsets) for argument in arguments]
        self._arguments = np.array([0 if type(n) is Size else n for n in numbers], np.int64)
        self._sizes = {place: n for place, n in enumerate(numbers) if type(n) is Size}
        self._key, self._values = _Key(), cast(Values | None, None)
        self._in_arena = np.array([buffer in offsets for buffer in buffers], np.int64)
        # The code is unmapped once neither a program nor the cache holds it.
        self._runner_code = compiled(RunnerKernel(), target)
        self._runner = _Kernel(self._runner_code.address)
        self._code = [compiled(call.kernel, target) for call in calls]
        self._first_arguments = np.cumsum([0, *(len(call.arguments) for call in calls)])[:-1]
        sizes = [
            len(step.work[part]) if part < len(step.work) else 0
            for step in segment.steps
            for part in range(self._threads)
        ]
        self._parts = np.cumsum([0, *sizes], dtype=np.int64)
        is_shared = [not keeps_to_own_memory(step, owners or {}) for step in segment.steps]
        self._meetings = np.array([*map(max, is_shared, [*is_shared[1:], True])], np.int64)

    @property
    def inputs(self) -> list[str]:
        return list(self._imports)

    def register(self, symbols: Symbols) -> None:
        """Have each call evaluate the symbolic sizes that this needs."""
        self._places = np.array([*self._sizes], int)
        self._numbers = np.array([*map(symbols.wanted, self._sizes.values())], int)
        for view in (*self._imports.values(), *self._exports.values()):
            for size in (encoded(view, self._offsets), *view.shape, *view.strides):
                symbols.wanted(size)

    def at(self, values: Values) -> Program:
        """Give the program for one call's sizes. It shares its tables in each workspace."""
        twin = copy.copy(self)
        twin._values = values
        return twin

    def _bound_in(self, workspace: Workspace) -> _Bound:
        bound = workspace.bound.get(self._key)
        if bound is None:
            bound = workspace.bound[self._key] = self._bind(workspace)
        elif bound.values is not self._values:
            self._enter_sizes(bound, workspace.arena)
        return cast(_Bound, bound)

    def _enter_sizes(self, bound: _Bound, arena: Array) -> None:
        value = self._values or int

        def array(view: View) -> Array:
            shape, strides = ([*map(value, sizes)] for sizes in (view.shape, view.strides))
            return np.ndarray(
                shape, view.dtype, arena, value(encoded(view, self._offsets)), strides
            )

        if self._values:
            starts = self._in_arena[self._places] * arena.ctypes.data
            bound.arguments[self._places] = np.take(self._values.numbers, self._numbers) + starts
        bound.imports = [(name, array(view)) for name, view in self._imports.items()]
        bound.exports = [(name, array(view)) for name, view in self._exports.items()]
        bound.values = self._values

    def _bind(self, workspace: Workspace) -> _Bound:
        arguments = self._arguments + self._in_arena * workspace.arena.ctypes.data
        addresses = arguments.ctypes.data + 8 * self._first_arguments
        calls = np.column_stack([[code.address for code in self._code], addresses]).astype(
            np.int64, order="C"
        )
        counters = np.zeros((2 * self._threads + 1, PROGRESS_BYTES // 8), np.int64)
        progress, released, is_awake = np.split(counters, [self._threads, self._threads + 1])
        tables = [
            table.ctypes.data for table in (calls, self._parts, self._meetings, progress, released)
        ]
        shared = [len(self._step_nodes), self._threads]
        runner_arguments = np.array(
            [
                [*tables, flag.ctypes.data, *shared, me, yield_function(), 0, 0]
                for me, flag in enumerate(is_awake)
            ],
            np.int64,
        )
        each = zip(runner_arguments, workspace.scratch, strict=False)
        launches = [(row.ctypes.data, scratch.ctypes.data) for row, scratch in each]
        memory = (calls, workspace.arena, *workspace.scratch)
        bound = _Bound(
            None, arguments, [], [], is_awake[:, 0], runner_arguments, {}, launches, memory
        )
        self._enter_sizes(bound, workspace.arena)
        return bound

    def run(self, values: dict[str, Array], workspace: Workspace, helpers: Executor) -> None:
        """Read the inputs from ``values``, and add the outputs to it."""
        bound = self._bound_in(workspace)
        self._wake(bound, helpers)
        _copy_in(bound, values)
        self._launch(bound, len(self._step_nodes))
        for name, array in bound.exports:
            values[name] = array.copy()

    def timed(
        self, values: dict[str, Array], workspace: Workspace, helpers: Executor
    ) -> Iterator[tuple[Node, float]]:
        """Run one step at a time, and give the seconds of each."""
        bound, clock = self._bind(workspace), clock_for(self._threads)
        _copy_in(bound, values)
        for node in self._step_nodes:
            self._wake(bound, helpers)
            start = clock()
            self._launch(bound, 1)
            yield node, clock() - start
        values.update((name, array.copy()) for name, array in bound.exports)

    def _wake(self, bound: _Bound, helpers: Executor) -> None:
        """Send for the helpers that do not linger from the last run. None of them has to come."""
        for me in range(1, self._threads):
            if bound.is_awake[me] and bound.pools[me] is helpers:  # a fork has another pool
                continue
            bound.is_awake[me], bound.pools[me] = 1, helpers
            bound.runner_arguments[me, -2] = bound.runner_arguments[0, -1]
            with suppress(RuntimeError):  # the main thread has ended, or no thread can be had
                helpers.submit(self._serve, bound, me)

    def _serve(self, bound: _Bound, me: int) -> None:
        # This frame holds the code and the memory, as the thread may outlast the caller's run.
        self._runner(*bound.launches[me])

    def _launch(self, bound: _Bound, steps: int) -> None:
        """Run the next so many steps, and return once they are done."""
        first = bound.runner_arguments[0, -1]
        bound.runner_arguments[0, -2:] = first, first + steps
        self._serve(bound, 0)


def encoded(argument: Argument, offsets: Mapping[Buffer, int]) -> int:
    """Encode an argument in 64 bits. A view is its offset in the arena, or its address."""
    if isinstance(argument, View):
        buffer = argument.buffer
        return (offsets[buffer] if buffer.data is None else buffer.address) + argument.offset
    if isinstance(argument, np.float32):
        return int(argument.view(np.uint32))
    return argument if isinstance(argument, Size) else int(argument)


def run_on_threads(job: Callable[[int], object], threads: int, helpers: Executor) -> None:
    """Call ``job`` with each thread's number, 0 being this thread.

    A helper may never start, so ``job(0)`` must do all the work that no other has begun.
    """
    others = []
    try:
        for number in range(1, threads):
            others.append(helpers.submit(job, number))
    except RuntimeError:  # the main thread has ended, or the system has no thread to give
        pass
    job(0)
    for other in others:
        if not other.cancel():
            other.result()


class ShapeMismatch(Exception):
    """ONNX Runtime gave a value another shape than ONNX's rules do."""


def _copy_in(bound: _Bound, values: Mapping[str, Array]) -> None:
    for name, array in bound.imports:
        value = values[name]
        if value.shape != array.shape or value.dtype != array.dtype:
            raise ShapeMismatch(f"{name!r} has the shape {value.shape}, not {array.shape}")
        array[...] = value
