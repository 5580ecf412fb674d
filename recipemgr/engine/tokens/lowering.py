"""Finding a transformer's body in a graph, and lowering it.

The body begins at the *anchor*: the token ids or, where the embeddings are more than a table, the
input of the first block. Its first two axes give a call's batch size and length. Every node that
depends on it joins the body if a rule takes it, and what follows a refused node is the postlude.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from recipemgr.engine.graph.layers import CONVOLUTIONS, WeightLayer
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Graph, Unsupported
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.lowering.algebra import to_float
from recipemgr.engine.tokens import attention, rules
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
from recipemgr.engine.tokens.patterns import fused_forms
from recipemgr.engine.tokens.readers import Reader, pooling_reader, reader_of
from recipemgr.engine.tokens.sizes import Dimensions, ancestors, inferred_shapes
from recipemgr.engine.tokens.sources import Result
from recipemgr.engine.tokens.values import FLOAT, Bias, Tokens

RULES = rules.RULES | attention.RULES

_LEAST_SHARE = 0.5  # of the weights that must be in the body
_NORMS = ("LayerNormalization", "RMSNormalization", "ReduceMean", "GlobalAveragePool", "Pow")
_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")
_ARITHMETIC = ("Add", "Cast", "Clip", "DequantizeLinear", "Div", "Mul", "Round", "Sub")
_TOKEN_BY_TOKEN = (*_NORMS, *_QUANTIZERS, *_ARITHMETIC, "Dropout", "Flatten", "Identity", "Reshape")


class Export(NamedTuple):
    """A tensor that leaves the body, with what reads it. None stands for the caller."""

    tensor: Tokens
    readers: list[Reader | None]
    result: Result


class Body(NamedTuple):
    """A lowered body.

    Attributes:
        anchor_axes: The anchor's axes of sequences and of positions.
        nodes: The nodes that it computes, and ``postlude`` those that make the outputs from it.
        refused: Why nodes of the postlude are not in the body.
    """

    lowering: TokenLowering
    anchor: str
    anchor_axes: tuple[int, int]
    exports: dict[str, Export]
    nodes: list[Node]
    postlude: list[Node]
    refused: dict[Node, str]


class _Anchor(NamedTuple):
    """The anchor's name, whether it holds ids, and a layer that feeds the first attention."""

    name: str
    is_ids: bool
    layer: Node


def lower_body(graph: Graph, layers: Mapping[Node, WeightLayer], target: Target) -> Body:
    """Lower the graph's transformer.

    Raises:
        Unsupported: If it has none, or most of its weights would be left outside.
    """
    anchor, shapes, reasons = _anchor(graph, layers), inferred_shapes(graph), []
    # Only an attention shows which of the two axes is the batch.
    for axes in ((0, 1), (1, 0)):
        sizes = [_size(shapes.get(anchor.name, ()), axis) for axis in axes]
        batch, length = (size or each for size, each in zip(sizes, STAND_INS, strict=True))
        if length == 1:
            reasons.append(Unsupported("its sequences have only one token"))
            continue
        token_axes = (Factor("sequence", batch),) * (batch > 1), (Factor("position", length),)
        for may_pick in (True, False):
            lowering = TokenLowering(graph, layers, shapes, token_axes, target, may_pick)
            try:
                refused = _lower_nodes(lowering, [token_axes[axis] for axis in axes], anchor)
                return _body(lowering, anchor.name, axes, refused)
            except Unsupported as reason:
                reasons.append(reason)
            if not lowering.picked:
                break
    raise reasons[0]


def _size(shape: Dimensions, axis: int) -> int | None:
    return shape[axis] if axis < len(shape) else None


def _anchor(graph: Graph, layers: Mapping[Node, WeightLayer]) -> _Anchor:
    """Find the anchor, by walking back from the first softmax."""
    softmax = next((node for node in graph.nodes if node.op == "Softmax"), None)
    before = ancestors(graph, softmax.inputs, lambda _: False) if softmax else []
    linears = [node for node in before if node in layers and node.op not in CONVOLUTIONS]
    if not linears or not any(node.op == "MatMul" and node not in layers for node in before):
        raise Unsupported("it has no attention")
    anchor = name = linears[-1].inputs[0]
    is_past_a_layer = False
    while True:
        readers = {node.op for node in graph.consumers[name]}
        if not is_past_a_layer and readers & {*_NORMS, *_QUANTIZERS, "Abs", "ReduceMax"}:
            anchor = name
        node = graph.producers.get(name)
        if node and _is_embedding(node, graph):
            return _Anchor(node.inputs[1], True, linears[-1])
        if not node or not (node.op in _TOKEN_BY_TOKEN or node in linears):
            return _Anchor(anchor, False, linears[-1])
        is_past_a_layer |= node in linears
        name = next(name for name in node.inputs if not graph.is_constant(name))


def _is_embedding(node: Node, graph: Graph) -> bool:
    table = graph.constants.get(node.input(0))
    return (
        node.op == "Gather"
        and table is not None
        and (len(table.shape), node.attributes.get("axis", 0)) == (2, 0)
        and table.dtype in (np.float32, np.int8, np.uint8)
    )


def _lower_nodes(
    lowering: TokenLowering, leading: Sequence[Axis], anchor: _Anchor
) -> dict[Node, str]:
    """Lower what can be. The embedding tables before the first layer are part of the body."""
    graph, refused, after, early = lowering.graph, {}, set[str](), set[Node]()
    if anchor.is_ids:
        early.update(ancestors(graph, anchor.layer.inputs[:1], lambda _: False))
    else:
        axes = (*leading, channel_axis(lowering.layers[anchor.layer].inputs))
        view = lowering.imported(anchor.layer, anchor.name, axes)
        lowering.values[anchor.name] = Tokens.in_order(view, axes)
    for node in graph.nodes:
        reads_tokens = any(name in lowering.values for name in node.reads)
        if not after.isdisjoint(node.reads):
            after.update(node.outputs)
        elif node in early and _is_embedding(node, graph) and node.inputs[1] not in lowering.values:
            lowering.values[node.outputs[0]] = _embedding(lowering, node, leading, anchor.name)
        elif reads_tokens and (reason := _apply_rule(lowering, node)):
            refused[node] = reason
            after.update(node.outputs)
    return refused


def _embedding(lowering: TokenLowering, node: Node, leading: Sequence[Axis], anchor: str) -> Tokens:
    table, ids = np.ascontiguousarray(lowering.graph.constant(node.inputs[0])), node.inputs[1]
    rank = len(lowering.shapes.get(ids, leading))
    if rank > 2 or (ids == anchor and rank != 2):
        raise Unsupported("its ids are not a matrix")
    view = lowering.imported(node, ids, tuple(leading), np.dtype(np.int64), table)
    axes = (*leading[2 - rank :], channel_axis(table.shape[1]))
    if len(token_factors(axes)) < len(token_factors(leading)) and leading[0][0].kind == "position":
        raise Unsupported("its ids are not by position")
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
            tensors = result if isinstance(result, list) else [result]
            lowering.values.update(zip(form.outputs, tensors, strict=True))
            return None
    return reason


def _body(
    lowering: TokenLowering, anchor: str, axes: tuple[int, int], refused: dict[Node, str]
) -> Body:
    graph, shapes = lowering.graph, lowering.sizes.of_shapes
    inside = lowering.values.keys() - {anchor}
    postlude = ancestors(graph, graph.outputs, lambda name: name in inside or name in shapes)
    readers: dict[str, list[Reader | None]] = {n: [None] for n in graph.outputs if n in inside}
    for node, name in _reads(postlude):
        if name in inside:
            readers.setdefault(name, []).append(reader_of(lowering, node, name))
    nodes = [n for n in ancestors(graph, list(readers), lambda _: False) if n.outputs[0] in inside]

    weights = {node: math.prod(layer.shape) for node, layer in lowering.layers.items()}
    is_most = sum(weights.get(node, 0) for node in nodes) >= _LEAST_SHARE * sum(weights.values())
    if not is_most or not any(isinstance(array, Bias) for array in lowering.arrays):
        ends = (f"its blocks end at {node.name}, as {why}" for node, why in refused.items())
        raise Unsupported(next(ends, "most of its layers lie outside its blocks"))
    exports = {name: _export(lowering, name, own) for name, own in readers.items()}
    return Body(lowering, anchor, axes, exports, nodes, postlude, refused)


def _reads(nodes: Sequence[Node]) -> Iterator[tuple[Node, str]]:
    return ((node, name) for node in nodes for name in node.reads)


def _export(lowering: TokenLowering, name: str, readers: list[Reader | None]) -> Export:
    node, x = lowering.graph.producers[name], lowering.values[name].real()
    factors = sorted(token_factors(x.axes))
    sequences, positions = lowering.token_axes
    if lowering.picked:
        position, *others = lowering.picked
        if others or lowering.mixes_tokens:
            raise Unsupported("more than the picked tokens are needed")
        positions, readers = (PICKED,), [Reader.at(position)]
    if x.scores or not x.is_whole or factors != sorted([*sequences, *positions]):
        raise Unsupported(f"{name!r} is needed outside the transformer's body, and is not by token")
    values = permuted(node, x.expression, x.channels)
    arguments = [lowering.array_number(name), x.channels.size]
    is_kept = x.dtype in (FLOAT, np.int32)  # as it lies in a slot
    operands = [values if is_kept else to_float(values)]
    result = Result(0, node=node, operands=operands, kernel=ExportKernel(), arguments=arguments)
    return Export(x, readers, result)
