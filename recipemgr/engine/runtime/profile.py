"""What runs where and why, and how long each part takes."""

from __future__ import annotations

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.shapes import ShapeInfo, TensorType
from recipemgr.engine.kernels.views import Array, ceil_div
from recipemgr.engine.plans import ExecutionPlan, Planner
from recipemgr.engine.runtime.dispatch import Dispatcher
from recipemgr.engine.runtime.programs import Program, ShapeMismatch
from recipemgr.engine.runtime.reasons import how_in_engine, sparsity_of, why_in_runtime
from recipemgr.engine.tokens.plan import TokenPlan
from recipemgr.utils.table import Table, paragraph
from recipemgr.utils.text import counted, few

NO_GAIN = "it would be no faster in the engine"
_ROUNDS = 5


@dataclass(frozen=True)
class Row:
    """A node with all that is fused into it, or a region of ONNX Runtime, or a layer in one.

    Attributes:
        sparsity: The fraction of zeros in a layer's weights.
        seconds: None for a layer in a region, as only the whole region is timed.
        note: In the engine, the kernel. In ONNX Runtime, why it runs there.
    """

    name: str
    operator: str
    runs_in: Literal["engine", "ONNX Runtime"]
    sparsity: float | None
    seconds: float | None
    note: str


@dataclass(frozen=True)
class Profile:
    """Where each part of a model ran, and its time. It prints as a table, in a notebook too.

    Attributes:
        target: The instruction set, or None if the engine has none for this CPU.
        nbytes: What the packed weights and the buffers take.
    """

    rows: Sequence[Row]
    target: str | None
    nbytes: int = 0

    def _table(self) -> Table:
        rows = [
            (
                *(row.name if len(row.name) <= 50 else f"...{row.name[-47:]}", row.operator),
                row.runs_in,
                "" if row.sparsity is None else f"{row.sparsity:.1%}",
                "" if row.seconds is None else f"{row.seconds * 1000:.3f}",
                row.note,
            )
            for row in self.rows
        ]
        return Table(
            ("node", "operator", "runs in", "sparsity", "ms", "how, or why"),
            rows,
            ("sparsity", "ms"),
        )

    def _summary(self) -> str:
        ours, theirs = (
            1000 * sum(row.seconds or 0 for row in self.rows if row.runs_in == place)
            for place in ("engine", "ONNX Runtime")
        )
        engine = f"{ours:.3f} ms in the engine ({self.target}, {self.nbytes / 1e6:.1f} MB) and "
        return f"{engine if ours else ''}{theirs:.3f} ms in ONNX Runtime"

    def __repr__(self) -> str:
        return f"{self._table()}\n{self._summary()}"

    def _repr_html_(self) -> str:
        return self._table().html() + paragraph(self._summary())


def layers_in_runtime(
    nodes: Iterable[Node],
    planner: Planner,
    refused: Mapping[Node, str],
    info: ShapeInfo | None = None,
) -> list[Row]:
    """Make a row for each of the nodes that has weights, with why ONNX Runtime runs it."""
    rows = []
    for node in nodes:
        if (sparsity := sparsity_of(node, planner)) is not None:
            reason = why_in_runtime(node, planner, refused, info)
            rows.append(Row(node.name, node.op, "ONNX Runtime", sparsity, None, reason))
    return rows


def summary_of(layers: Iterable[Row]) -> str:
    """Give the two commonest reasons why layers run in ONNX Runtime."""
    return "; ".join(reason for reason, _ in Counter(row.note for row in layers).most_common(2))


def whole_file_row(run: Callable[[], object], reason: str) -> Row:
    """Time a file that runs in ONNX Runtime from end to end."""
    seconds = statistics.median(_seconds(run) for _ in range(_ROUNDS))
    return Row("the whole file", "", "ONNX Runtime", None, seconds, reason)


def _seconds(run: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    run(*arguments)
    return time.perf_counter() - start


def _reasons(nodes: Iterable[Node], refused: Mapping[Node, str]) -> str:
    operators = defaultdict[str, dict[str, None]](dict)
    for node in nodes:
        if node in refused:
            operators[refused[node]][node.op] = None
    return "; ".join(f"{few(list(ops))}: {reason}" for reason, ops in operators.items()) or NO_GAIN


def profile_of(dispatcher: Dispatcher, feeds: Mapping[str, Array]) -> Profile:
    """Time a call part by part."""
    planner = dispatcher.planner
    if dispatcher.token_plan:
        with suppress(ShapeMismatch):  # such a call runs by a plan for its shapes
            return _token_profile(dispatcher, dispatcher.token_plan, feeds)
    pieces, threads = dispatcher.route(feeds)
    plan, images = pieces[0]
    info = ShapeInfo(planner.graph, {n: TensorType(x.dtype, x.shape) for n, x in feeds.items()})
    if not plan.stages:
        layers = layers_in_runtime(info.nodes, planner, plan.refused, info)
        reason = summary_of(layers) or _reasons(info.nodes, plan.refused)
        whole = whole_file_row(lambda: dispatcher.run(planner.graph.outputs, feeds), reason)
        return Profile([whole, *layers], planner.target.name)

    if len(pieces) > 1:
        feeds = {name: array[images] for name, array in feeds.items()}
    rounds = [seconds_by_node(plan, feeds, dispatcher) for _ in range(_ROUNDS)]
    turns = ceil_div(len(pieces), threads)  # only the first piece is timed
    seconds = {node: turns * statistics.median(r[node] for r in rounds) for node in rounds[0]}
    rows = []
    for stage in plan.stages:
        if isinstance(stage, Program):
            for node in filter(seconds.__contains__, stage.nodes):
                rows.append(_engine_row(node, planner, seconds[node], plan.kernels[node]))
        else:
            rows.append(
                _region_row(
                    stage.nodes, seconds[stage.nodes[0]], _reasons(stage.nodes, plan.refused)
                )
            )
            rows += layers_in_runtime(stage.nodes, planner, plan.refused, info)
    return Profile(rows, planner.target.name, plan.nbytes)


def _engine_row(node: Node, planner: Planner, seconds: float, family: str) -> Row:
    layer = planner.layers.get(node)
    sparsity = layer.sparsity if layer else None
    return Row(node.name, node.op, "engine", sparsity, seconds, how_in_engine(family, layer))


def _region_row(nodes: Sequence[Node], seconds: float, reason: str) -> Row:
    first, operator = nodes[0], counted(len(nodes), "node")
    return Row(f"from {first.name}", operator, "ONNX Runtime", None, seconds, reason)


def _token_profile(dispatcher: Dispatcher, plan: TokenPlan, feeds: Mapping[str, Array]) -> Profile:
    planner, places = dispatcher.planner, (dispatcher.workspaces, dispatcher.helpers)
    rounds = [plan.seconds_by_node(feeds, *places) for _ in range(_ROUNDS)]
    seconds = {node: statistics.median(r[node] for r in rounds) for node in rounds[0]}

    outsides, refused = plan.outsides, plan.body.refused
    rows = {
        node: [_engine_row(node, planner, seconds[node], kind)]
        for node, kind in plan.kernels.items()
    }
    for nodes in filter(
        None, (each.nodes for each in (*outsides.islands.values(), outsides.postlude))
    ):
        reason = _reasons(nodes, refused) if refused.keys() & nodes else "it follows the blocks"
        rows[nodes[-1]] = _region_rows(nodes, planner, seconds[nodes[-1]], reason)
    before = outsides.before
    first = before and _region_rows(before, planner, seconds[before[-1]], "it precedes the blocks")
    in_order = (row for node in planner.graph.nodes for row in rows.get(node, ()))
    return Profile([*(first or ()), *in_order], planner.target.name, plan.nbytes)


def _region_rows(nodes: Sequence[Node], planner: Planner, seconds: float, reason: str) -> list[Row]:
    layers = layers_in_runtime(nodes, planner, dict.fromkeys(nodes, reason))
    return [_region_row(nodes, seconds, reason), *layers]


def seconds_by_node(
    plan: ExecutionPlan, feeds: Mapping[str, Array], dispatcher: Dispatcher
) -> dict[Node, float]:
    """Time each node in one run. The time of a region is listed under its first node."""
    seconds, values = defaultdict[Node, float](float), plan.known | dict(feeds)
    with dispatcher.workspaces.borrowed(plan.arena) as workspace:
        for stage in plan.stages:
            if isinstance(stage, Program):
                for node, taken in stage.timed(values, workspace, dispatcher.helpers):
                    seconds[node] += taken
            else:
                seconds[stage.nodes[0]] = _seconds(stage.run, values)
    return seconds
