"""Where a transformer's body begins, and where it can begin again after a node that it refuses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from onnx import helper

from recipemgr.engine.graph.layers import CONVOLUTIONS, WeightLayer
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Graph, Unsupported
from recipemgr.engine.graph.shapes import ShapeInfo, TensorType
from recipemgr.engine.tokens.sizes import ancestors

_NORMS = ("LayerNormalization", "RMSNormalization", "ReduceMean", "GlobalAveragePool", "Pow")
_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")
_ARITHMETIC = ("Add", "Cast", "Clip", "DequantizeLinear", "Div", "Mul", "Round", "Sub")
_TOKEN_BY_TOKEN = (*_NORMS, *_QUANTIZERS, *_ARITHMETIC, "Dropout", "Flatten", "Identity", "Reshape")
_SAMPLE_SIZES = 3, 23  # of a free first axis, and of any other free axis


class Anchor(NamedTuple):
    """The token ids or, where the embeddings are more than a table, the first block's input.

    Its first two axes give a call's batch size and length.

    Attributes:
        layer: A layer that feeds the first attention.
    """

    name: str
    is_ids: bool
    layer: Node


def find_anchor(graph: Graph, layers: Mapping[Node, WeightLayer]) -> Anchor:
    """Find the anchor, by walking back from the first attention."""
    first = next((node for node in graph.nodes if node.op in ("Softmax", "Attention")), None)
    before = [*ancestors(graph, first.inputs), first] if first else []
    linears = [node for node in before if node in layers and node.op not in CONVOLUTIONS]
    if not linears or not any(n.op in ("MatMul", "Attention") and n not in layers for n in before):
        raise Unsupported("it has no attention")
    anchor, name, is_past_a_layer = linears[-1].inputs[0], linears[-1].inputs[0], False
    while True:
        for value, node in _way_back(graph, name):
            readers = {reader.op for reader in graph.consumers[value]}
            if not is_past_a_layer and readers & {*_NORMS, *_QUANTIZERS, "Abs", "ReduceMax"}:
                anchor = value
            if node and is_embedding(node, graph):
                return Anchor(node.inputs[1], True, linears[-1])
        if node is None or node not in linears:
            return Anchor(anchor, False, linears[-1])
        name, is_past_a_layer = node.inputs[0], True


def _way_back(graph: Graph, name: str) -> Iterator[tuple[str, Node | None]]:
    """Yield a value and those before it, with their nodes, while these treat each token alone."""
    while True:
        yield name, (node := graph.producers.get(name))
        if node is None or node.op not in _TOKEN_BY_TOKEN:
            return
        name = next((name for name in node.inputs if not graph.is_constant(name)), "")


def is_embedding(node: Node, graph: Graph) -> bool:
    """Tell whether a node looks rows up in a constant table."""
    table = graph.constants.get(node.input(0))
    return (
        node.op == "Gather"
        and table is not None
        and (len(table.shape), node.attributes.get("axis", 0)) == (2, 0)
        and table.dtype in (np.float32, np.int8, np.uint8)
    )


def input_shapes(graph: Graph) -> dict[str, TensorType]:
    """Give a sample shape for each input that declares its rank."""
    types = {}
    for value in graph.skeleton.graph.input:
        tensor = value.type.tensor_type
        if tensor.HasField("shape") and not graph.is_constant(value.name):
            sizes = (max(size.dim_value, 0) for size in tensor.shape.dim)
            shape = tuple(size or _SAMPLE_SIZES[axis > 0] for axis, size in enumerate(sizes))
            types[value.name] = TensorType(helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape)
    return types


def find_entries(
    sample: ShapeInfo, layers: Mapping[Node, WeightLayer], anchor: Anchor
) -> dict[str, int]:
    """Find each layer's input in floats, and its width, if a sample call has the anchor's tokens.

    Each call checks that shape again.
    """
    graph, entries = sample.graph, {}
    if anchor.name not in sample.types:
        return {}
    for node in layers.keys() - ancestors(graph, [anchor.name]):
        layer, is_float = layers[node], not layers[node].is_integer
        wanted = TensorType(
            np.dtype(np.float32), (*sample.types[anchor.name].shape[:2], layer.inputs)
        )
        for name, source in _way_back(graph, node.inputs[0]) if node.op not in CONVOLUTIONS else ():
            if is_float and source and sample.types.get(name) == wanted:
                entries[name] = layer.inputs
                break
            is_float |= source is not None and source.op in _QUANTIZERS
    return entries
