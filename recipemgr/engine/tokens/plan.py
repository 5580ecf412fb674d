"""A transformer's plan, compiled once for inputs of every shape."""

from __future__ import annotations

import ctypes
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor

import numpy as np

from recipemgr.engine.graph.layers import WeightLayer
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Graph
from recipemgr.engine.kernels.jit import Argument, KernelCall, compiled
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
from recipemgr.engine.tokens.binding import Binder, Binding, set_array
from recipemgr.engine.tokens.kernels.attention import AttentionKernel, attention_scratch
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
from recipemgr.engine.tokens.schedule import schedule
from recipemgr.utils.timing import clock_for

_HEADER = "header"
_Hook = ctypes.CFUNCTYPE(None, ctypes.c_int64)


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
        self.body = body = lower_body(graph, layers, target)
        readers = [reader for export in body.exports.values() for reader in export.readers]
        may_select = not body.lowering.mixes_tokens and all(
            reader and reader.positions != slice(None) for reader in readers
        )
        results = [export.result for export in body.exports.values()]
        self._schedule = schedule(results, may_select, target)
        self.binder = Binder(body, self._schedule.selects, skip_padding, threads)
        self._target, self._threads = target, threads

        calls = [call for phase in self._schedule.phases for call in phase]
        self._nodes = [node for node, _ in calls]
        self.kernels: dict[Node, str] = {}
        for node, call in calls:
            if node not in self.kernels or isinstance(call.kernel, LinearKernel | AttentionKernel):
                self.kernels[node] = call.kernel.family
        arguments = [argument for _, call in calls for argument in call.arguments]
        views = (a for a in arguments if isinstance(a, View) and a.shape)  # and not the embeddings
        self.nbytes = self._schedule.scratch + _gather([view.buffer for view in views])
        self._arguments = np.array([encoded(argument, {}) for argument in arguments], np.int64)
        self._code = [compiled(call.kernel, target) for _, call in calls]
        starts = np.cumsum([0, *(len(call.arguments) for _, call in calls)])[:-1]
        addresses = [code.address for code in self._code], self._arguments.ctypes.data + 8 * starts
        self._calls = np.column_stack([*addresses, range(len(calls))]).astype(np.int64)
        self._fields = FIRST_ARRAY + ARRAY_FIELDS * len(body.lowering.arrays)
        self._slots_start = round_up(8 * self._fields, LINE)
        self._programs = {count: self._program(count) for count in {1, threads}}

    def _program(self, threads: int) -> Program:
        """Make a step of each phase, in which every thread takes its share of the tokens."""
        header = View(Buffer(self._slots_start), np.dtype(np.int64), (self._fields,), (8,))
        slots = View(Buffer(0), np.dtype(np.uint8), (), ())
        segment, first = Segment(imports={_HEADER: header}, exports={_HEADER: header}), 0
        for phase in self._schedule.phases:
            tokens = OUTPUT_TOKENS if phase is self._schedule.phases[-1] else ALL_TOKENS
            shared: list[Argument] = [
                header,
                slots,
                tokens,
                constant(self._calls[first:][: len(phase)]),
                len(phase),
            ]
            work = [
                [KernelCall(PhaseKernel(), [*shared, part, threads, TILE])]
                for part in range(threads)
            ]
            segment.steps.append(KernelStep(phase[0][0], work))
            first += len(phase)
        return Program(segment, {header.buffer: 0, slots.buffer: self._slots_start}, self._target)

    def arena(self, binding: Binding) -> Arena:
        """Give the memory that a call needs."""
        size = self._slots_start + self._schedule.arena * (binding.vectors | 1) + OVERREAD
        return Arena(
            {}, size, self._schedule.scratch + attention_scratch(binding.longest, self._target)
        )

    def run(
        self, feeds: Mapping[str, Array], workspaces: Workspaces, helpers: Executor
    ) -> dict[str, Array]:
        """Run a call, and give the outputs, among other values.

        Raises:
            ShapeMismatch: If the call does not fit the plan, or an id is not in its table.
        """
        binding = self.binder.bind(feeds)
        with workspaces.borrowed(self.arena(binding)) as workspace:
            values = self.run_body(binding, workspace, helpers)
        values |= feeds
        self.binder.postlude.run(values)
        return values

    def run_body(
        self, binding: Binding, workspace: Workspace, helpers: Executor
    ) -> dict[str, Array]:
        """Run the kernels, and give what the postlude needs of the body."""
        rows, lowering = {}, self.body.lowering
        actual = (binding.actual[0], 1) if lowering.picked else binding.actual
        make = np.empty if binding.is_complete or lowering.picked else np.zeros
        for name, export in self.body.exports.items():
            dtype = np.int32 if export.tensor.dtype == np.int32 else np.float32
            array = rows[name] = make((*actual, export.tensor.channels.size), dtype)
            strides = array.strides[0], 0 if lowering.picked else array.strides[1], 0
            set_array(binding, lowering.arrays[name], array, strides)
        values = {_HEADER: binding.header}
        threads = self._threads if binding.vectors > 1 and not binding.header[HOOK] else 1
        workspace.held = binding  # for a helper thread that outlives an interrupted call
        self._programs[threads].run(values, workspace, helpers)
        workspace.held = None
        if values[_HEADER][ERROR]:
            raise ShapeMismatch("an id is not in its embedding table")
        for name, (tensor, *_) in self.body.exports.items():
            rows[name] = from_tokens(
                rows[name].astype(tensor.dtype, copy=False), tensor.axes, actual
            )
        return rows | binding.shapes

    def seconds_by_node(
        self, feeds: Mapping[str, Array], workspaces: Workspaces, helpers: Executor
    ) -> dict[Node, float]:
        """Time one run. The prelude and the postlude are each listed under their first node.

        The clock is read after each kernel, on one thread, which slows the body down. So its
        times are scaled to those of a run as usual.
        """
        clock, ticks = clock_for(self._threads), list[tuple[int, float]]()
        hook = _Hook(lambda number: ticks.append((number, clock())))
        start = clock()
        binding = self.binder.bind(feeds)
        with workspaces.borrowed(self.arena(binding)) as workspace:
            bound = clock()
            values = self.run_body(binding, workspace, helpers) | dict(feeds)
            ran = clock()
            self.binder.postlude.run(values)
            finished = clock()
            binding.header[HOOK] = ctypes.cast(hook, ctypes.c_void_p).value
            ticks.append((0, clock()))
            self.run_body(binding, workspace, helpers)
        seconds = defaultdict[Node, float](float)
        scale = (ran - bound) / max(ticks[-1][1] - ticks[0][1], 1e-9)
        for (_, before), (number, after) in itertools.pairwise(ticks):
            seconds[self._nodes[number]] += (after - before) * scale
        for nodes, taken in zip(self.outside, (bound - start, finished - ran), strict=True):
            seconds[(nodes or self._nodes)[0]] += taken
        return seconds

    @property
    def outside(self) -> tuple[Sequence[Node], Sequence[Node]]:
        """List the nodes of the prelude, and those of the postlude."""
        before = [node for prelude in self.binder.preludes for node in prelude.nodes]
        return before, [node for node in self.binder.postlude.nodes if node not in before]


def _gather(constants: Sequence[Buffer]) -> int:
    """Move the constants into one array, in the order of their use, and count its bytes.

    An array that large gets huge pages, and what is prefetched past one layer is the next.
    """
    sizes = [round_up(buffer.size, LINE) for buffer in constants]
    memory = aligned_bytes(sum(sizes))
    for buffer, start in zip(constants, itertools.accumulate(sizes, initial=0), strict=False):
        place = memory[start : start + buffer.size]
        place[:], buffer.data = buffer.data, place
    return len(memory)
