"""How a graph runs at one set of input shapes: programs and regions, one after another."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from recipemgr.engine import costs, placement
from recipemgr.engine.graph.layers import find_layers
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Graph, Unsupported, consumers_in
from recipemgr.engine.graph.shapes import Facts
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Array
from recipemgr.engine.lowering import fusable_values, lower, refusal
from recipemgr.engine.lowering.context import Lowering, Stretch
from recipemgr.engine.memory import Arena, Workspace, lay_out
from recipemgr.engine.programs import Program
from recipemgr.engine.regions import Region, Sessions


@dataclass
class Plan:
    """With no stages, ONNX Runtime runs the whole file.

    Attributes:
        refused: Why the engine cannot run a node. The others in a region would be no faster in it.
        kernels: The family of kernels that does each node's work.
        known: The outputs that do not depend on the data.
    """

    stages: list[Program | Region]
    arena: Arena
    refused: dict[Node, str]
    kernels: dict[Node, str]
    known: dict[str, Array]
    kept: list[object]

    @property
    def nbytes(self) -> int:
        """Of the packed weights, the tables and the buffers."""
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
    """What all plans of one graph share.

    Args:
        is_sound: Whether a family of kernels may be used.
        everything: Speed has no say in placement.
    """

    def __init__(
        self,
        graph: Graph,
        target: Target,
        threads: int,
        is_sound: Callable[[str, Target], bool] = lambda *_: True,
        everything: bool = False,
    ) -> None:
        self.graph, self.target, self._everything = graph, target, everything
        self._is_sound = is_sound
        self.layers, self._refused_layers = find_layers(graph)
        self._sessions = {count: Sessions(count) for count in (1, threads)}

    def plan(self, facts: Facts, threads: int) -> Plan:
        nodes = placement.schedule(facts, self.layers)
        refused = {node: reason for node in nodes if (reason := refusal(node, facts))}
        refused |= self._refused_layers
        # A rule refuses a node only when it sees its inputs, and that can move the best cuts.
        while True:
            native = placement.place(
                nodes, facts, self.layers, refused, self.target, self._everything
            )
            if not native:
                return whole_file(refused)
            fusable = fusable_values(nodes, native, facts)
            used = threads if self._is_worth_threads(native, facts) else 1
            lowering = Lowering(facts, self.layers, fusable, self.target, used)
            count = len(refused)
            parts = list(_lowered(lowering, nodes, native, refused))
            stretches = [part for part in parts if isinstance(part, Stretch)]
            steps = [step for stretch in stretches for step in stretch.steps]
            for step in steps:
                if not self._is_sound(step.family, self.target):
                    refused[step.node] = f"the {step.family} kernels failed their check"
            if len(refused) == count:
                break

        arena = lay_out(stretches, lowering.overwritable)
        needed, stages = set(self.graph.outputs), list[Program | Region]()
        for part in reversed(parts):
            if isinstance(part, Stretch):
                stages.insert(0, Program(part, arena.offsets, self.target))
                needed.update(part.imports)
            elif any(name in needed for node in part for name in node.outputs):
                stages.insert(0, region := Region(part, needed, facts, self._sessions[threads]))
                needed.update(region.inputs)
        known = {name: facts.value(name) for name in self.graph.outputs if facts.is_known(name)}
        kernels = {step.node: step.family for step in steps}
        return Plan(stages, arena, refused, kernels, known, lowering.packed)

    def _is_worth_threads(self, native: set[Node], facts: Facts) -> bool:
        cycles = [
            costs.engine_cycles(self.layers[node], placement.columns_of(node, facts), self.target)
            for node in native & self.layers.keys()
        ]
        return self._everything or costs.is_worth_threads(cycles)


def whole_file(refused: dict[Node, str]) -> Plan:
    return Plan([], Arena({}, 0, 0), refused, {}, {}, [])


def _lowered(
    lowering: Lowering, nodes: Sequence[Node], native: set[Node], refused: dict[Node, str]
) -> Iterator[Stretch | list[Node]]:
    """Nodes that turn out to be unsupported are added to ``refused``, and the result is void."""
    runs = [list(run) for _, run in itertools.groupby(nodes, native.__contains__)]
    outside = set(lowering.facts.inputs)
    for run, following in itertools.pairwise([*runs, []]):
        if run[0] not in native:
            outside.update(name for node in run for name in node.outputs)
            yield run
            continue
        stretch = lowering.stretch = Stretch()
        for node in run:
            try:
                lower(lowering, node)
            except Unsupported as reason:
                refused[node] = str(reason)
        wanted = [
            *consumers_in(following),
            *(lowering.facts.graph.outputs if _is_last(run, runs, native) else ()),
        ]
        for name in wanted:
            if (
                name in lowering.values
                and name not in outside
                and not lowering.facts.is_known(name)
            ):
                stretch.exports[name] = lowering.view(name)
                outside.add(name)
        yield stretch


def _is_last(run: list[Node], runs: Sequence[list[Node]], native: set[Node]) -> bool:
    return run is next(other for other in reversed(runs) if other[0] in native)
