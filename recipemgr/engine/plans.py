"""How a graph runs at one set of input shapes: programs and regions, one after another."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from weakref import WeakValueDictionary

from recipemgr.engine import costs
from recipemgr.engine.graph.layers import WeightLayer, find_layers
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Graph
from recipemgr.engine.graph.shapes import ShapeInfo
from recipemgr.engine.kernels.sizes import Symbols, Values
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Array
from recipemgr.engine.lowering import Part, fusable_values, lower, refusal
from recipemgr.engine.lowering.context import KernelStep, Lowering, Segment
from recipemgr.engine.planning import placement
from recipemgr.engine.planning.memory import Arena, Workspace, lay_out
from recipemgr.engine.runtime.programs import Program
from recipemgr.engine.runtime.regions import Region, Sessions


@dataclass
class ExecutionPlan:
    """The stages of a run, in order. If there are none, ONNX Runtime runs the whole file.

    Attributes:
        refused: Why the engine cannot run a node. The others in a region would be no faster in it.
        kernels: The family of kernels that does each node's work.
        known: The outputs and the inputs of stages that do not depend on the data.
        packed: Its weights, which other plans can share for as long as it holds them.
        native: The nodes that run in the engine.
        fusable: The values that were free to be fused into their users.
    """

    stages: list[Program | Region]
    arena: Arena
    refused: dict[Node, str]
    kernels: dict[Node, str]
    known: dict[str, Array]
    packed: list[object]
    native: set[Node] = field(default_factory=set)
    fusable: set[str] = field(default_factory=set)

    @property
    def reads(self) -> set[str]:
        return {name for stage in self.stages for name in stage.inputs}

    def register(self, symbols: Symbols) -> None:
        """Have each call evaluate the symbolic sizes that this needs."""
        symbols.wanted(self.arena.size)
        symbols.wanted(self.arena.scratch)
        for stage in self.stages:
            if isinstance(stage, Program):
                stage.register(symbols)

    def at(self, values: Values, known: Mapping[str, Array]) -> ExecutionPlan:
        """Give the plan for one call's sizes, and the values that follow from those."""
        stages = [stage.at(values) for stage in self.stages]
        arena = Arena({}, values(self.arena.size), values(self.arena.scratch))
        return replace(self, stages=stages, arena=arena, known={**self.known, **known})

    @property
    def nbytes(self) -> int:
        """Count the bytes of the packed weights, the tables and the buffers."""
        programs = (stage for stage in self.stages if isinstance(stage, Program))
        constants = {buffer for program in programs for buffer in program.constants}
        return self.arena.size + self.arena.scratch + sum(buffer.size for buffer in constants)

    def run(
        self, feeds: Mapping[str, Array], workspace: Workspace, helpers: Executor
    ) -> dict[str, Array]:
        values = {name: value.copy() for name, value in self.known.items()} | dict(feeds)
        for stage in self.stages:
            if isinstance(stage, Program):
                stage.run(values, workspace, helpers)
            else:
                stage.run(values)
        return values


class Planner:
    """Makes the plans of one graph, which share its layers and its sessions of ONNX Runtime.

    Args:
        is_sound: Whether a family of kernels has passed its check on a target.
        everything: Place every node in the engine that can run there, however slowly.
    """

    def __init__(
        self,
        graph: Graph,
        target: Target,
        threads: int,
        is_sound: Callable[[str, Target], bool] = lambda *_: True,
        everything: bool = False,
    ) -> None:
        self.graph, self.target, self.everything = graph, target, everything
        self._is_sound = is_sound
        self.layers, self._refused_layers = find_layers(graph)
        self._sessions = {count: Sessions(count) for count in (1, threads)}
        self._plans = WeakValueDictionary[object, ExecutionPlan]()

    def with_layers(self, layers: dict[Node, WeightLayer], everything: bool) -> Planner:
        """Make a planner for the same graph with other weights."""
        twin = copy.copy(self)
        twin.layers, twin.everything, twin._plans = layers, everything, WeakValueDictionary()
        return twin

    def shared_plan(
        self, info: ShapeInfo, threads: int, like: ExecutionPlan | None = None
    ) -> ExecutionPlan:
        """Plan a piece of a batch, unless a batch of another size has the same piece."""
        key = (*info.inputs.values(), threads, like is None)
        return self._plans.get(key) or self._plans.setdefault(key, self.plan(info, threads, like))

    def plan(
        self, info: ShapeInfo, threads: int, like: ExecutionPlan | None = None
    ) -> ExecutionPlan:
        """Make a plan. It places and fuses its nodes ``like`` another, if that is given."""
        nodes = placement.schedule(info, self.layers)
        refused = {node: reason for node in nodes if (reason := refusal(node, info))}
        refused |= like.refused if like else self._refused_layers
        # A rule refuses a node only when it sees its inputs, and that can move the best cuts.
        while (
            native := like.native
            if like
            else placement.place(nodes, info, self.layers, refused, self.target, self.everything)
        ):
            used = threads if self._is_worth_threads(native, info) else 1
            fusable = like.fusable if like else fusable_values(nodes, native, info)
            lowering = Lowering(info, self.layers, fusable, self.target, used)
            parts, newly_refused = lower(lowering, nodes, native)
            for step in _steps(parts):
                for family in {call.kernel.family for part in step.work for call in part}:
                    if not self._is_sound(family, self.target):
                        newly_refused[step.node] = f"the {family} kernels failed their check"
            if not newly_refused:
                return self._assembled(parts, lowering, refused, self._sessions[threads])
            refused, like = refused | newly_refused, None
        return whole_file(refused)

    def _assembled(
        self,
        parts: Sequence[Part],
        lowering: Lowering,
        refused: dict[Node, str],
        sessions: Sessions,
    ) -> ExecutionPlan:
        info = lowering.info
        arena = lay_out(
            [part for part in parts if isinstance(part, Segment)], lowering.overwritable
        )
        needed, stages = set(self.graph.outputs), list[Program | Region]()
        for part in reversed(parts):
            if isinstance(part, Segment):
                stages.insert(0, Program(part, arena.offsets, self.target, arena.owners))
                needed.update(part.imports)
            elif any(name in needed for node in part for name in node.outputs):
                stages.insert(0, region := Region(part, needed, info, sessions))
                needed.update(region.inputs)
        known = {name: info.value(name) for name in self.graph.outputs if info.is_known(name)}
        steps = sorted(_steps(parts), key=lambda step: not step.is_auxiliary)
        kernels = {step.node: step.family for step in steps}
        known |= {name: value for name, value in info.derived.items() if name in needed}
        native = {node for part in parts if isinstance(part, Segment) for node in part.nodes}
        fusable = set(lowering.fusable) - lowering.unfused
        return ExecutionPlan(
            stages, arena, refused, kernels, known, lowering.packed, native, fusable
        )

    def _is_worth_threads(self, native: set[Node], info: ShapeInfo) -> bool:
        cycles = [
            costs.engine_cycles(self.layers[node], self.layers[node].positions(info), self.target)
            for node in native & self.layers.keys()
        ]
        return self.everything or costs.is_worth_threads(cycles)


def whole_file(refused: dict[Node, str]) -> ExecutionPlan:
    return ExecutionPlan([], Arena({}, 0, 0), refused, {}, {}, [])


def _steps(parts: Sequence[Part]) -> list[KernelStep]:
    return [step for part in parts if isinstance(part, Segment) for step in part.steps]
