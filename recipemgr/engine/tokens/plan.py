"""A transformer's plan, compiled once for inputs of every shape."""

from __future__ import annotations

import ctypes
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from recipemgr.engine.graph.layers import WeightLayer
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Graph, Unsupported
from recipemgr.engine.kernels.jit import Argument, Compiled, KernelCall, compiled
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import (
    LINE,
    OVERREAD,
    Array,
    Buffer,
    View,
    aligned_bytes,
    constant,
    round_up,
)
from recipemgr.engine.lowering.context import KernelStep, Segment
from recipemgr.engine.planning.memory import Arena, Workspace, Workspaces
from recipemgr.engine.runtime.programs import Program, ShapeMismatch, encoded
from recipemgr.engine.tokens.axes import from_tokens
from recipemgr.engine.tokens.binding import Binder, Binding, set_array, set_import
from recipemgr.engine.tokens.kernels.attention import AttentionKernel, attention_scratch
from recipemgr.engine.tokens.kernels.dense import DenseKernel
from recipemgr.engine.tokens.kernels.dots import TILE
from recipemgr.engine.tokens.kernels.frame import (
    ALL_TOKENS,
    ARRAY_FIELDS,
    ERROR,
    FIRST_ARRAY,
    HOOK,
    OUTPUT_TOKENS,
    PhaseKernel,
)
from recipemgr.engine.tokens.kernels.linear import LinearKernel
from recipemgr.engine.tokens.lowering import lower_body
from recipemgr.engine.tokens.outside import Outsides
from recipemgr.engine.tokens.schedule import schedule
from recipemgr.utils.timing import clock_for

_HEADER = "header"
_Hook = ctypes.CFUNCTYPE(None, ctypes.c_int64)


class _Part(NamedTuple):
    """Some phases that run with no return to Python, after the islands that they import.

    Attributes:
        programs: The phases, by the number of threads.
        spent: The values that nothing reads after these islands.
    """

    islands: list[str]
    programs: dict[int, Program]
    exports: list[str]
    spent: set[str]


class TokenPlan:
    """The prelude, the compiled body and the postlude. Calls from several threads are safe.

    Attributes:
        kernels: The family of the main kernel that does each node's work.
        nbytes: What the packed weights and a tile's slots take.

    Raises:
        Unsupported: If the graph is no transformer that can be run this way.
    """

    def __init__(
        self,
        graph: Graph,
        layers: Mapping[Node, WeightLayer],
        target: Target,
        threads: int = 1,
        skip_padding: bool = False,
    ) -> None:
        self._target, self._threads = target, threads
        self.body = body = lower_body(graph, layers, target)
        self.outsides = Outsides(body, threads)
        readers = [reader for export in body.exports.values() for reader in export.readers]
        may_select = not (body.lowering.mixes_tokens or body.islands) and all(
            reader and reader.positions != slice(None) for reader in readers
        )
        results = [*(export.result for export in body.exports.values()), *body.islands.values()]
        self._schedule = schedule(results, may_select, target)
        if body.lowering.picked and not self._schedule.selects:
            raise Unsupported("no attention leads to the tokens that it picks")
        self.binder = Binder(body, self.outsides, self._schedule.selects, skip_padding)

        calls = [call for phase in self._schedule.phases for call in phase]
        self._nodes = [node for node, _ in calls]
        self.kernels: dict[Node, str] = {}
        for node, call in calls:
            if node not in self.kernels or isinstance(call.kernel, LinearKernel | AttentionKernel):
                self.kernels[node] = call.kernel.family
        given: Iterator[object] = (argument for _, call in calls for argument in call.arguments)
        self._called = {a: compiled(a, target) for a in given if isinstance(a, DenseKernel)}
        self._constants, self._arguments = _gather([call for _, call in calls], self._called)
        self.nbytes = self._schedule.scratch + len(self._constants)
        self._code = [compiled(call.kernel, target) for _, call in calls]
        starts = np.cumsum([0, *(len(call.arguments) for _, call in calls)])[:-1]
        addresses = [code.address for code in self._code], self._arguments.ctypes.data + 8 * starts
        self._calls = np.column_stack([*addresses, range(len(calls))]).astype(np.int64)
        self._fields = FIRST_ARRAY + ARRAY_FIELDS * len(body.lowering.arrays)
        self._slots_start = round_up(8 * self._fields, LINE)
        self._parts = list(self._parts_from_last())[::-1]

    def _parts_from_last(self) -> Iterator[_Part]:
        body, phase_of = self.body, self._schedule.phase_of
        edges = {0, len(self._schedule.phases), *map(phase_of.__getitem__, body.islands.values())}
        needed = {*self.outsides.postlude.inputs, *body.lowering.graph.outputs}
        for end, start in itertools.pairwise(sorted(edges, reverse=True)):
            islands = [name for name, entry in body.islands.items() if phase_of[entry] == start]
            exports = [n for n, e in body.exports.items() if start <= phase_of[e.result] < end]
            read = {*islands, *(n for name in islands for n in self.outsides.islands[name].inputs)}
            programs = {count: self._program(start, end, count) for count in {1, self._threads}}
            yield _Part(islands, programs, exports, read - needed)
            needed |= read

    def _program(self, start: int, end: int, threads: int) -> Program:
        """Make a step of each of some phases, in which every thread takes its share of tokens."""
        header = View(Buffer(self._slots_start), np.dtype(np.int64), (self._fields,), (8,))
        slots, phases = View(Buffer(0), np.dtype(np.uint8), (), ()), self._schedule.phases
        segment = Segment(imports={_HEADER: header}, exports={_HEADER: header})
        edges = list(itertools.accumulate(map(len, phases), initial=0))
        for number in range(start, end):
            tokens = OUTPUT_TOKENS if number == len(phases) - 1 else ALL_TOKENS
            calls = self._calls[edges[number] : edges[number + 1]]
            shared: list[Argument] = [header, slots, tokens, constant(calls), len(calls)]
            parts = ([*shared, part, threads, TILE] for part in range(threads))
            work = [[KernelCall(PhaseKernel(), arguments)] for arguments in parts]
            segment.steps.append(KernelStep(self._nodes[edges[number]], work))
        return Program(segment, {header.buffer: 0, slots.buffer: self._slots_start}, self._target)

    def arena(self, binding: Binding) -> Arena:
        """Give the memory that a call needs."""
        size = self._slots_start + self._schedule.arena * (binding.vectors | 1) + OVERREAD
        scratch = self._schedule.scratch + attention_scratch(binding.longest, self._target)
        return Arena({}, size, scratch)

    def run(
        self, feeds: Mapping[str, Array], workspaces: Workspaces, helpers: Executor
    ) -> dict[str, Array]:
        """Run a call, and give the outputs, among other values.

        Raises:
            ShapeMismatch: If the call does not fit the plan, or an id is not in its table.
        """
        binding = self.binder.bind(feeds)
        with workspaces.borrowed(self.arena(binding)) as workspace:
            values = self.run_body(feeds, binding, workspace, helpers)
        self.outsides.postlude.run(values)
        return values

    def run_body(
        self,
        feeds: Mapping[str, Array],
        binding: Binding,
        workspace: Workspace,
        helpers: Executor,
        after_island: Callable[[Node], object] = lambda _: None,
    ) -> dict[str, Array]:
        """Run the kernels and any islands, and give the values that the postlude reads."""
        lowering, exports = self.body.lowering, self.body.exports
        values, kept = {**feeds, **binding.values}, len(binding.memory)
        actual = (binding.actual[0], 1) if lowering.picked else binding.actual
        make = np.empty if binding.is_complete or lowering.picked else np.zeros
        threads = self._threads if binding.vectors > 1 and not binding.header[HOOK] else 1
        for part in self._parts:
            for name in part.islands:
                self.outsides.islands[name].run(values)
                set_import(binding, *self.binder.entries[name], values[name])
                after_island(self.outsides.islands[name].nodes[-1])
            for name in part.spent:
                del values[name]
            for name in part.exports:
                tensor = exports[name].tensor
                dtype = np.int32 if tensor.dtype == np.int32 else np.float32
                array = values[name] = make((*actual, tensor.channels.size), dtype)
                strides = array.strides[0], 0 if lowering.picked else array.strides[1], 0
                set_array(binding, lowering.arrays[name], array, strides)
            header = {_HEADER: binding.header}
            part.programs[threads].run(header, workspace, helpers)
            del binding.memory[kept:]
            if header[_HEADER][ERROR]:
                raise ShapeMismatch("an id is not in its embedding table")
            for name in part.exports:
                tensor = exports[name].tensor
                rows = values[name].astype(tensor.dtype, copy=False)
                values[name] = from_tokens(rows, tensor.axes, actual)
        return values

    def seconds_by_node(
        self, feeds: Mapping[str, Array], workspaces: Workspaces, helpers: Executor
    ) -> dict[Node, float]:
        """Time one run. What ONNX Runtime does at once is listed under its last node.

        The clock is read after each kernel, on one thread, which slows the body down. So its
        times are scaled to those of a run as usual.
        """
        clock, ticks = clock_for(self._threads), list[tuple[Node, float]]()

        def tick(node: Node) -> None:
            ticks.append((node, clock()))

        hook = _Hook(lambda number: tick(self._nodes[number]))
        start = clock()
        binding = self.binder.bind(feeds)
        with workspaces.borrowed(self.arena(binding)) as workspace:
            bound = clock()
            values = self.run_body(feeds, binding, workspace, helpers)
            ran = clock()
            self.outsides.postlude.run(values)
            finished = clock()
            binding.header[HOOK] = ctypes.cast(hook, ctypes.c_void_p).value
            tick(self._nodes[0])
            self.run_body(feeds, binding, workspace, helpers, tick)
        seconds = defaultdict[Node, float](float)
        scale = (ran - bound) / max(ticks[-1][1] - ticks[0][1], 1e-9)
        for (_, before), (node, after) in itertools.pairwise(ticks):
            seconds[node] += (after - before) * scale
        seconds[(self.outsides.before or self._nodes[:1])[-1]] += bound - start
        seconds[(self.outsides.postlude.nodes or self._nodes)[-1]] += finished - ran
        return seconds


def _gather(
    calls: Sequence[KernelCall], called: Mapping[DenseKernel, Compiled]
) -> tuple[Array, Array]:
    """Copy the constants into one array, in the order of their use, and encode all arguments.

    An array that large gets huge pages, and what is prefetched past one layer is the next. The
    embedding tables, whose views have no shape, stay where they are.
    """
    views = (a for call in calls for a in call.arguments if isinstance(a, View) and a.shape)
    memory = aligned_bytes(sum(round_up(view.buffer.size, LINE) for view in views))
    start, numbers = 0, []
    for call in calls:
        assert isinstance(call.arguments, list)
        for at, argument in enumerate(call.arguments):
            if isinstance(argument, View) and argument.shape:
                size = argument.buffer.size
                memory[start : start + size] = argument.buffer.data
                call.arguments[at] = memory.ctypes.data + start  # which frees the first copy
                start += round_up(size, LINE)
            elif isinstance(argument, DenseKernel):
                call.arguments[at] = called[argument].address
            numbers.append(encoded(call.arguments[at], {}))
    return memory, np.array(numbers, np.int64)
