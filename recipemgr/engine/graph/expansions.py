"""Standard operators in the place of the fused ones that ONNX Runtime's optimizer writes.

Optimum's and fastembed's optimized files are made of such operators. Written out, they are fused
again by the engine. Only operators that mean the same in every opset from 11 on are used.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from recipemgr.engine.graph.nodes import Node, make_node
from recipemgr.engine.kernels.views import Array

_FLOAT, _INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64


class _Rare(Exception):
    """The node uses an option that its expansion lacks, so it stays as it is."""


class _Builder:
    """Collects the nodes that take the place of one. Numbers and lists become constants."""

    def __init__(
        self, node: Node, arrays: dict[str, Array], mask_ranks: dict[str, int], opset: int
    ) -> None:
        self.node, self.arrays, self.mask_ranks, self.opset = node, arrays, mask_ranks, opset
        self.nodes: list[Node] = []

    def __call__(self, op: str, *inputs: str | float | list[int], **attributes: Any) -> str:
        output, names = f"{self.node.outputs[0]}/{len(self.nodes)}", []
        for number, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{output}/{number}")
            if not isinstance(value, str):
                dtype = np.float32 if isinstance(value, float) else np.int64
                self.arrays[names[-1]] = np.array(value, dtype)
        self.nodes.append(make_node(op, names, output, **attributes))
        return output

    def inputs(self, count: int) -> list[str]:
        """List the node's first inputs, with ``""`` for any omitted. It must have no others."""
        if any(self.node.inputs[count:]):
            raise _Rare
        return [self.node.input(number) for number in range(count)]

    def weights(self, name: str, *dtypes: type) -> Array:
        if name not in self.arrays or self.arrays[name].dtype not in dtypes:
            raise _Rare
        return self.arrays[name]

    def sum(self, first: str, *others: str) -> str:
        for other in filter(None, others):
            first = self("Add", first, other)
        return first

    def norm(self, x: str, weight: str, bias: str) -> str:
        """Write a layer norm, which ONNX Runtime knows in every opset."""
        epsilon = self.node.attributes.get("epsilon", 1e-12)
        return self(
            "LayerNormalization", *filter(None, (x, weight, bias)), axis=-1, epsilon=epsilon
        )

    def positions(self, x: str) -> str:
        return self("Range", 0, self("Gather", self("Shape", x), 1), 1)


def _gelu(add: _Builder) -> list[str]:
    x = add.sum(*add.inputs(2))
    if add.node.op.endswith("FastGelu"):
        cubic = add("Add", x, add("Mul", add("Pow", x, 3.0), 0.044715))
        step = add("Tanh", add("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        step = add("Erf", add("Mul", x, math.sqrt(0.5)))
    return [add("Mul", add("Mul", x, add("Add", step, 1.0)), 0.5)]


def _skip_norm(add: _Builder) -> list[str]:
    x, skip, weight, shift, bias = add.inputs(5)
    add.weights(weight, np.float32)
    total = add.sum(x, bias, skip)
    return [add.norm(total, weight, shift), "", "", total]


def _embeddings(add: _Builder) -> list[str]:
    """The quantized form has a scale and a zero point for each of its five constants."""
    is_quantized = "QEmbed" in add.node.op
    ids, segments, *tables, weight, bias, mask = (given := add.inputs(18 if is_quantized else 9))[
        :8
    ]
    add.weights(weight, np.uint8 if is_quantized else np.float32)

    def real(x: str, number: int) -> str:
        return add("DequantizeLinear", x, *given[8 + number :: 5]) if is_quantized else x

    total, positions = "", "" if is_quantized else given[8]
    for number, (table, index) in enumerate(zip(tables, (ids, positions, segments), strict=True)):
        if table:
            rows = real(add("Gather", table, index or add.positions(ids)), number)
            total = add.sum(total, rows) if total else rows
    lengths = ""
    if mask and add.node.attributes.get("mask_index_type", 1):
        axes: tuple[Any, ...] = ([1],) if add.opset >= 13 else ()
        lengths = add("ReduceSum", mask, *axes, keepdims=0, **({} if axes else {"axes": [1]}))
        add.mask_ranks.update(dict.fromkeys(add.node.proto.output[1:2], 1))
    return [add.norm(total, real(weight, 3), real(bias, 4)), lengths, total]


def _integer_product(add: _Builder, x: str, weights: str, *params: str) -> str:
    """``params`` are the input's scale and the weights', and then their zero points."""
    add.weights(weights, np.int8, np.uint8)
    sums = add("Cast", add("MatMulInteger", x, weights, *params[2:]), to=_FLOAT)
    return add("Mul", sums, add("Mul", *params[:2]))


def _integers_to_floats(add: _Builder) -> list[str]:
    *operands, bias = add.inputs(7)
    add.weights(operands[3], np.float32)
    return [add.sum(_integer_product(add, *operands), bias)]


def _dynamic_product(add: _Builder) -> list[str]:
    x, weights, scale, zero, bias = add.inputs(5)
    names = [f"{add.node.outputs[0]}/{part}" for part in ("codes", "scale", "zero")]
    add.nodes.append(Node(onnx.helper.make_node("DynamicQuantizeLinear", [x], names)))
    return [
        add.sum(_integer_product(add, names[0], weights, names[1], scale, names[2], zero), bias)
    ]


def _attention(add: _Builder) -> list[str]:
    attributes = add.node.attributes
    if any(attributes.get(name) for name in ("unidirectional", "do_rotary")):
        raise _Rare
    if add.node.op.endswith("QAttention"):
        x, weights, bias, *scales, mask, zero, weights_zero = add.inputs(8)
        add.weights(bias, np.float32)
        product = _integer_product(add, x, weights, *scales, zero, weights_zero)
    else:
        x, weights, bias, mask = add.inputs(4)
        add.weights(weights, np.float32)
        product = add("MatMul", x, weights)
    heads, width = attributes["num_heads"], add.arrays[weights].shape[-1] // 3
    if set(attributes.get("qkv_hidden_sizes", [width])) != {width}:
        raise _Rare
    parts = add("Reshape", add.sum(product, bias), [0, 0, 3, heads, width // heads])
    queries, keys, values = (
        add("Transpose", add("Gather", parts, number, axis=2), perm=order)
        for number, order in enumerate(([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
    )
    scale = attributes.get("scale") or (width // heads) ** -0.5
    scores = add("Mul", add("MatMul", queries, keys), scale)
    if mask:
        low = attributes.get("mask_filter_value", -1e4)
        scores = add("Add", scores, add("Where", _visible_keys(add, mask, x), 0.0, low))
    mixed = add("MatMul", add("Softmax", scores, axis=3), values)
    return [add("Reshape", add("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, width])]


def _visible_keys(add: _Builder, mask: str, x: str) -> str:
    """A mask has the length of each sequence, or else a 1 for each of its tokens."""
    if add.mask_ranks.get(mask) not in (1, 2):
        raise _Rare
    numbers = add("Reshape", add("Cast", mask, to=_INT64), [0, 1, 1, -1])
    return add("Greater", numbers, add.positions(x) if add.mask_ranks[mask] == 1 else 0)


_EXPANSIONS: dict[str, Callable[[_Builder], list[str]]] = {
    "Attention": _attention,
    "BiasGelu": _gelu,
    "DynamicQuantizeMatMul": _dynamic_product,
    "EmbedLayerNormalization": _embeddings,
    "FastGelu": _gelu,
    "Gelu": _gelu,
    "MatMulIntegerToFloat": _integers_to_floats,
    "QAttention": _attention,
    "QEmbedLayerNormalization": _embeddings,
    "SkipLayerNormalization": _skip_norm,
}


def with_fusions_expanded(
    nodes: Sequence[Node], arrays: dict[str, Array], graph: onnx.GraphProto, opset: int
) -> list[Node]:
    """Write out the fused operators of a float32 graph, and add their constants to ``arrays``."""
    if opset < 11 or any(array.dtype == np.float16 for array in arrays.values()):
        return list(nodes)
    # An input of one axis may hold where each sequence starts, after the lengths.
    ranks = {value.name: 2 for value in graph.input if len(value.type.tensor_type.shape.dim) == 2}
    read = {name for node in nodes for name in node.reads} | {value.name for value in graph.output}
    expanded: list[Node] = []
    for node in nodes:
        ranks |= _known_rank(node, ranks)
        domain, _, op = node.op.rpartition(".")
        add = _Builder(node, arrays, ranks, opset)
        try:
            if domain != "com.microsoft" or op not in _EXPANSIONS:
                raise _Rare
            results = _EXPANSIONS[op](add)
            expanded += [*add.nodes, *_named(results, node, read)]
        except _Rare:
            expanded.append(node)
    return expanded


def _known_rank(node: Node, ranks: Mapping[str, int]) -> dict[str, int]:
    """Follow the rank of a mask through the cast and the sum that the optimizer puts after it."""
    if node.op == "Cast" and node.inputs[0] in ranks:
        return {node.outputs[0]: ranks[node.inputs[0]]}
    is_total = node.op == "ReduceSum" and not node.attributes.get("keepdims", 1)
    return {node.outputs[0]: 1} if is_total and ranks.get(node.inputs[0]) == 2 else {}


def _named(results: Sequence[str], node: Node, read: set[str]) -> Iterable[Node]:
    """Give the results the names of those of the node's outputs that are read."""
    wanted = {name: at for at, name in enumerate(node.proto.output) if name in read}
    if not all(at < len(results) and results[at] for at in wanted.values()):
        raise _Rare
    return [make_node("Identity", [results[at]], name) for name, at in wanted.items()]
