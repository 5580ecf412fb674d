"""Keeping ONNX Runtime's INT8 exact on every CPU, and fast where it is exact anyway.

On x86 without VNNI, ONNX Runtime adds pairs of uint8 by int8 products in 16 bits, which can
overflow. Weights that are shifted to uint8 take other kernels, which are exact but slower on every
CPU. A portable export has that guard. The engine takes it off on reading, as its own kernels need
none, and puts it on whatever it hands to ONNX Runtime on a CPU that needs it.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.kernels.views import Array
from recipemgr.utils.onnx_runtime import int8_overflows

# The positions of the weights, and of their zero point.
_WEIGHTS = {
    "DequantizeLinear": (0, 2),
    "MatMulInteger": (1, 3),
    "QLinearConv": (3, 5),
    "QLinearMatMul": (3, 5),
    "QGemm": (3, 5),
}
_SAFE = 64  # two products of 255 and such a weight fit in 16 bits


def without_guards(
    nodes: Sequence[Node], arrays: dict[str, Array], overridable: Collection[str]
) -> list[Node]:
    """Give the nodes the int8 form of their weights, where a portable export has guarded them."""
    stored = {name: array for name, array in arrays.items() if name not in overridable}
    producers = {name: node for node in nodes for name in node.outputs}

    def unguarded(node: Node) -> Node:
        if node.op == "If":
            return _signed_branch(node, stored, producers) or node
        if not (unshifted := _unshifted(node, stored, producers)):
            return node
        inputs, (weight_at, zero_at) = list(node.inputs), _WEIGHTS[node.op]
        inputs[zero_at] = f"{node.outputs[0]}/signed_zero_point"
        inputs[weight_at], arrays[inputs[zero_at]] = unshifted
        return node.rewired(inputs)

    return [*map(unguarded, nodes)]


def _signed_branch(
    node: Node, stored: Mapping[str, Array], producers: Mapping[str, Node]
) -> Node | None:
    """Give an If's first branch, if the other dequantizes the same weights from uint8."""
    first, other = (node.attributes[f"{name}_branch"] for name in ("then", "else"))
    if len(first.node) != 1 or first.initializer or len(node.outputs) != 1:
        return None
    own = {name: each for each in map(Node, other.node) for name in each.outputs}
    signed, guarded = Node(first.node[0]), own.get(other.output[0].name)
    if not guarded or not signed.op == guarded.op == "DequantizeLinear":
        return None
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in other.initializer}
    unshifted = _unshifted(guarded, ChainMap(arrays, stored), ChainMap(own, producers))  # type: ignore[arg-type]
    is_same = (
        unshifted
        and signed.outputs == (first.output[0].name,)
        and signed.inputs[:2] == (unshifted[0], guarded.inputs[1])
        and signed.attributes == guarded.attributes
        and signed.input(2) in stored
        and np.array_equal(stored[signed.inputs[2]], unshifted[1])
    )
    return signed.rewired(outputs=node.outputs) if is_same else None


def _unshifted(
    node: Node, stored: Mapping[str, Array], producers: Mapping[str, Node]
) -> tuple[str, Array] | None:
    """Find the int8 weights that the graph shifts to uint8 for a node, and their zero point."""
    weight_at, zero_at = _WEIGHTS.get(node.op, (0, len(node.inputs)))
    if node.input(zero_at) not in stored:
        return None

    def source(user: Node | None, at: int, op: str, to: int | None = None) -> Node | None:
        found = producers.get(user.inputs[at]) if user else None
        return found if found and found.op == op and found.attributes.get("to") == to else None

    shifted = source(source(node, weight_at, "Cast", onnx.TensorProto.UINT8), 0, "Add")
    widened = source(shifted, 0, "Cast", onnx.TensorProto.INT32)
    if (
        not shifted
        or not widened
        or shifted.inputs[1] not in stored
        or widened.inputs[0] not in stored
    ):
        return None
    offset, codes = stored[shifted.inputs[1]], widened.inputs[0]
    is_shift = stored[codes].dtype == np.int8 and offset.shape == () and offset == 128
    return (codes, _shifted(stored[node.inputs[zero_at]], np.int8)) if is_shift else None


def _shifted(codes: Array, dtype: type[np.integer]) -> Array:
    """Turn int8 into uint8 by adding 128, or the other way round."""
    return np.asarray(codes.view(np.uint8) ^ np.uint8(128)).view(dtype)


def guarded_if_needed(model: onnx.ModelProto) -> onnx.ModelProto:
    """Prepare a model for ONNX Runtime on this CPU, in place."""
    if int8_overflows():
        _add_guard(model.graph)
    return model


def _add_guard(graph: onnx.GraphProto) -> None:
    """Shift to uint8 all int8 weights that are large enough to overflow."""
    overridable = {value.name for value in graph.input}
    stored = {t.name: t for t in graph.initializer if t.name not in overridable}
    groups = dict(filter(None, map(_groups_by_weights, graph.node)))
    unsigned = _unsigned_values(graph)
    for node in graph.node:
        weight_at, zero_at = _WEIGHTS.get(node.op_type, (0, 0))
        # Products with int8 activations are exact, and have no kernel for uint8 weights.
        if weight_at and unsigned.isdisjoint(node.input[:3:2]):
            continue
        weights = stored.get(node.input[weight_at]) if zero_at else None
        if weights is None or weights.data_type != onnx.TensorProto.INT8 or len(weights.dims) < 2:
            continue
        codes, zero_name = numpy_helper.to_array(weights), "".join(node.input[zero_at:][:1])
        is_safe = -_SAFE <= codes.min(initial=0) <= codes.max(initial=0) <= _SAFE
        count = groups.get(weights.name) or groups.get(node.output[0])
        is_depthwise = codes.shape[:2] == (count, 1)  # whose kernels add in 32 bits
        if is_safe or is_depthwise or (zero_name and zero_name not in stored):
            continue
        if zero_name:
            zero = numpy_helper.to_array(stored[zero_name])
        else:  # a dequantizer's has the shape of its scale
            scale = stored.get(node.input[1]) if node.op_type == "DequantizeLinear" else None
            zero = np.zeros(tuple(scale.dims) if scale else (), np.int8)
        node.input.extend([""] * (zero_at + 1 - len(node.input)))
        for position, signed in ((weight_at, codes), (zero_at, zero)):
            node.input[position] = name = f"{node.output[0]}/unsigned{position}"
            graph.initializer.append(numpy_helper.from_array(_shifted(signed, np.uint8), name))


def _unsigned_values(graph: onnx.GraphProto) -> set[str]:
    """Name the values that are plainly uint8, as an activation or its zero point always is."""
    uint8 = onnx.TensorProto.UINT8
    names = {tensor.name for tensor in graph.initializer if tensor.data_type == uint8}
    names |= {value.name for value in graph.input if value.type.tensor_type.elem_type == uint8}
    for node in graph.node:
        has_no_zero_point = node.op_type == "QuantizeLinear" and len(node.input) < 3
        if node.op_type == "DynamicQuantizeLinear" or (has_no_zero_point and not node.attribute):
            names.update(node.output)
    return names


def _groups_by_weights(node: onnx.NodeProto) -> tuple[str, int] | None:
    """Name the weights of a grouped convolution, and count its groups."""
    groups = max((each.i for each in node.attribute if each.name == "group"), default=1)
    position = {"Conv": 1, "QLinearConv": 3}.get(node.op_type)
    return (node.input[position], groups) if position and groups > 1 else None
