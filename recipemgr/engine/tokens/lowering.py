"""Lowering a transformer's body.

Every node that depends on the anchor joins the body if a rule takes it, and what follows a refused
node is the postlude. If that would leave many layers outside, as a rare kind of attention does,
the body begins again at the next layer's input, an *entry*. What ONNX Runtime computes between the
body and such an entry is an *island*.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from recipemgr.engine.graph.layers import WeightLayer
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.patterns import fused_forms
from recipemgr.engine.graph.reading import Graph, Unsupported, consumers_in
from recipemgr.engine.graph.shapes import ShapeInfo, TensorType
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.lowering.algebra import to_float
from recipemgr.engine.tokens.anchor import (
    Anchor,
    find_anchor,
    find_entries,
    input_shapes,
    is_embedding,
)
from recipemgr.engine.tokens.axes import (
    PICKED,
    STAND_INS,
    Axis,
    Factor,
    channel_axis,
    shape_of,
    token_factors,
)
from recipemgr.engine.tokens.context import TokenLowering, permuted
from recipemgr.engine.tokens.kernels.rows import ExportKernel
from recipemgr.engine.tokens.readers import Reader, pooling_reader, reader_of
from recipemgr.engine.tokens.rules import RULES
from recipemgr.engine.tokens.sizes import ancestors, inferred_shapes
from recipemgr.engine.tokens.sources import Result
from recipemgr.engine.tokens.values import FLOAT, Bias, Import, Tokens

# The fractions of the weights that must be in the body, and that may lie after or amid it.
_LEAST_INSIDE, _MOST_AFTER = 0.5, 0.15


class Export(NamedTuple):
    """A tensor that leaves the body, with what reads it. None stands for the caller."""

    tensor: Tokens
    readers: list[Reader | None]
    result: Result


class Body(NamedTuple):
    """A lowered body.

    Attributes:
        anchor_axes: The anchor's axes of sequences and of positions.
        islands: The entries that depend on the body, in order, with the kernels that import them.
        shared: The values of the prelude that islands read, with their types in a sample call.
        dependent: The values that depend on more of the body than its shapes.
        refused: Why nodes are not in the body.
    """

    lowering: TokenLowering
    anchor: str
    anchor_axes: tuple[int, int]
    exports: dict[str, Export]
    islands: dict[str, Result]
    shared: dict[str, TensorType]
    dependent: set[str]
    refused: dict[Node, str]


def lower_body(graph: Graph, layers: Mapping[Node, WeightLayer], target: Target) -> Body:
    """Lower the graph's transformer.

    Raises:
        Unsupported: If it has none, or too many of its weights would be left outside.
    """
    anchor, shapes, reasons = find_anchor(graph, layers), inferred_shapes(graph), []
    rank = 2 if anchor.is_ids else 3
    if len(shapes.get(anchor.name, range(rank))) != rank:
        raise Unsupported("its first block's input is not a batch of sequences")
    for sample, axes in _attempts(graph):
        sizes = [(*shapes.get(anchor.name, ()), None, None)[axis] for axis in axes]
        batch, length = (size or each for size, each in zip(sizes, STAND_INS, strict=True))
        token_axes = (Factor("sequence", batch),) * (batch > 1), (Factor("position", length),)
        entries = find_entries(sample, layers, anchor) if sample else {}
        for may_pick in (True, False) if length > 1 else ():
            lowering = TokenLowering(graph, layers, shapes, token_axes, target, may_pick)
            try:
                refused = _lower_nodes(lowering, [token_axes[a] for a in axes], anchor, entries)
                return _body(lowering, anchor.name, axes, refused, sample)
            except Unsupported as reason:
                reasons.append(reason)
            if not lowering.picked:
                break
    raise reasons[0] if reasons else Unsupported("its sequences have only one token")


def _attempts(graph: Graph) -> Iterator[tuple[ShapeInfo | None, tuple[int, int]]]:
    """Only an attention shows which axis is the batch, and only islands need a sample call."""
    yield from ((None, (0, 1)), (None, (1, 0)))
    yield ShapeInfo(graph, input_shapes(graph)), (0, 1)


def _lower_nodes(
    lowering: TokenLowering, leading: Sequence[Axis], anchor: Anchor, entries: Mapping[str, int]
) -> dict[Node, str]:
    """Lower what can be. The embedding tables before the first layer are part of the body."""
    graph, refused, after, early = lowering.graph, {}, set[str](), set[Node]()
    if anchor.is_ids:
        early.update(ancestors(graph, anchor.layer.inputs[:1]))
    else:
        lowering.enter(anchor.layer, anchor.name, leading, lowering.layers[anchor.layer].inputs)
    prelude = set(ancestors(graph, [anchor.name]))
    for node in graph.nodes:
        reads_tokens = node not in prelude and any(name in lowering.values for name in node.reads)
        if not after.isdisjoint(node.reads):
            after.update(node.outputs)
        elif node in early and is_embedding(node, graph) and not reads_tokens:
            lowering.values[node.outputs[0]] = _embedding(lowering, node, leading, anchor.name)
        elif reads_tokens and (reason := _apply_rule(lowering, node)):
            refused[node] = reason
            after.update(node.outputs)
        if (name := node.outputs[0]) in entries and name not in lowering.values:
            lowering.enter(node, name, leading, entries[name])
            after.discard(name)
    return refused


def _embedding(lowering: TokenLowering, node: Node, leading: Sequence[Axis], anchor: str) -> Tokens:
    table, ids = np.ascontiguousarray(lowering.graph.constant(node.inputs[0])), node.inputs[1]
    rank = len(lowering.shapes.get(ids, leading))
    if rank > 2:
        raise Unsupported("its ids are not a matrix")
    array = Import(lowering.sizes.first_equal(ids), tuple(leading), np.dtype(np.int64))
    view = lowering.imported(node, array, table).view()
    axes = (*leading[2 - rank :], channel_axis(table.shape[1]))
    return Tokens.in_order(view, axes, dtype=table.dtype, is_whole=ids == anchor)


def _apply_rule(lowering: TokenLowering, node: Node) -> str | None:
    """Lower a node, or a fusion that ends in it, or else say why neither can be done."""
    if node.op == "Shape" and (x := lowering.values[node.inputs[0]]).is_whole:
        part = slice(node.attributes.get("start"), node.attributes.get("end"))
        lowering.sizes.of_shapes[node.outputs[0]] = np.array(shape_of(x.axes)[part], np.int64)
        return None
    if pooling_reader(lowering, node):
        return "it pools the tokens"
    reason = "the engine has no such operator for tokens"
    for form in (*fused_forms(node, lowering.graph), node):
        if form.op in RULES and any(name in lowering.values for name in form.inputs):
            try:
                result = RULES[form.op](lowering, form)
            except Unsupported as refusal:
                reason = str(refusal)
                continue
            except IndexError:  # the anchor, whose rank was not known, has another
                return "it names an axis that the tokens lack"
            tensors = result if isinstance(result, list) else [result]
            lowering.values.update(zip(form.outputs, tensors, strict=True))
            return None
    return reason


def _body(
    lowering: TokenLowering,
    anchor: str,
    axes: tuple[int, int],
    refused: dict[Node, str],
    sample: ShapeInfo | None,
) -> Body:
    """Cut the graph where the body ends. ONNX Runtime computes again what cannot leave it."""
    graph, entries = lowering.graph, lowering.entries
    inside = {name for name, x in lowering.values.items() if _can_leave(lowering, x)} - set(entries)
    given = {*inside, *entries, *lowering.sizes.of_shapes}
    dependent = _dependent(lowering)
    islands = {
        name: ancestors(graph, [name], given - {name}) for name in entries if name in dependent
    }
    outside = dict.fromkeys(ancestors(graph, graph.outputs, given))
    outside |= dict.fromkeys(node for nodes in islands.values() for node in nodes)

    readers: dict[str, list[Reader | None]] = {n: [None] for n in graph.outputs if n in inside}
    for name, nodes in consumers_in(outside).items():
        if name in inside:
            readers.setdefault(name, []).extend(
                reader_of(lowering, node, name, dependent) for node in nodes
            )
    weights = {node: math.prod(layer.shape) for node, layer in lowering.layers.items()}
    total, after = sum(weights.values()), sum(weights.get(node, 0) for node in outside)
    within = sum(size for node, size in weights.items() if node.outputs[0] in lowering.values)
    has_attention = sample or any(isinstance(array, Bias) for array in lowering.arrays)
    if within < _LEAST_INSIDE * total or after > _MOST_AFTER * total or not has_attention:
        ends = (f"its blocks end at {node.name}, as {why}" for node, why in refused.items())
        raise Unsupported(next(ends, "most of its layers lie outside its blocks"))

    exports = {name: _export(lowering, name, own) for name, own in readers.items()}
    results = {name: export.result for name, export in exports.items()}
    results |= {name: entries[name] for name in islands}
    shared = {}
    for name, nodes in islands.items():
        entries[name].after = [results[read] for read in consumers_in(nodes) if read in results]
        for read in consumers_in(node for node in nodes if node.outputs[0] in dependent):
            if sample and read in graph.producers and read not in dependent and read not in given:
                shared[read] = sample.types[read]
    imports = {name: entries[name] for name in islands}
    return Body(lowering, anchor, axes, exports, imports, shared, dependent, refused)


def _can_leave(lowering: TokenLowering, x: Tokens) -> bool:
    sequences, positions = lowering.token_axes
    factors = sorted(token_factors(x.axes))
    is_by_token = any(factors == sorted([*sequences, *own]) for own in (positions, [PICKED]))
    return is_by_token and x.is_whole and not x.scores


def _dependent(lowering: TokenLowering) -> set[str]:
    """Name the values that depend on more of the body than its shapes."""
    found = lowering.values.keys() - lowering.entries.keys()
    for node in lowering.graph.nodes:
        if not found.isdisjoint(node.reads) and node.outputs[0] not in lowering.sizes.of_shapes:
            found.update(node.outputs)
    return found


def _export(lowering: TokenLowering, name: str, readers: list[Reader | None]) -> Export:
    node, x = lowering.graph.producers[name], lowering.values[name].real()
    if lowering.picked:
        position, *others = lowering.picked
        if others or lowering.mixes_tokens or PICKED not in token_factors(x.axes):
            raise Unsupported("more than the picked tokens are needed")
        readers = [Reader.at(position)]
    values = permuted(node, x.expression, x.channels)
    arguments = [lowering.array_number(name), x.channels.size]
    is_kept = x.dtype in (FLOAT, np.int32)  # as it lies in a slot
    operands = [values if is_kept else to_float(values)]
    result = Result(0, node=node, operands=operands, kernel=ExportKernel(), arguments=arguments)
    return Export(x, readers, result)
