"""Keeping ONNX Runtime's INT8 exact on every CPU, and fast where it is exact anyway.

On x86 without VNNI, ONNX Runtime adds pairs of uint8 by int8 products in 16 bits, which can
overflow. Weights that are shifted to uint8 take other kernels, which are exact but slower on every
CPU. A portable export has that guard. The engine takes it off on reading, as its own kernels need
none, and puts it on whatever it hands to ONNX Runtime on a CPU that needs it.
"""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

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


def remove_guard(node: ir.Node) -> None:
    """Give a node the int8 form of its weights, if a portable export has guarded them."""
    if node.graph is not None and not node.domain:
        (_choose_signed if node.op_type == "If" else _unshift)(node, node.graph)


def _choose_signed(node: ir.Node, graph: ir.Graph) -> None:
    """Replace an If by its first branch, if the other dequantizes the same weights from uint8."""
    first, other = (node.attributes[f"{name}_branch"].as_graph() for name in ("then", "else"))
    signed, guarded = (_producer(each.outputs[0], "DequantizeLinear") for each in (first, other))
    if not signed or not guarded or len(first) != 1 or len(node.outputs) != 1:
        return
    if first.initializers or not (unshifted := _unshifted(guarded)) or len(signed.inputs) < 3:
        return
    zero, axes = (
        _stored(signed.inputs[2]),
        [n.attributes.get_int("axis") for n in (signed, guarded)],
    )
    is_same = signed.inputs[:2] == (unshifted[0], guarded.inputs[1]) and axes[0] == axes[1]
    if is_same and zero is not None and np.array_equal(zero.numpy(), unshifted[1]):
        chosen = ir.node(signed.op_type, signed.inputs, signed.attributes)
        ir.convenience.replace_nodes_and_values(
            graph, node, [node], [chosen], node.outputs, chosen.outputs
        )


def _unshift(node: ir.Node, graph: ir.Graph) -> None:
    if unshifted := _unshifted(node):
        (codes, zero), name = unshifted, f"{node.outputs[0].name}/signed_zero_point"
        graph.register_initializer(value := ir.val(name, const_value=ir.tensor(zero, name=name)))
        for position, operand in zip(_WEIGHTS[node.op_type], (codes, value), strict=True):
            node.replace_input_with(position, operand)


def _unshifted(node: ir.Node) -> tuple[ir.Value, Array] | None:
    """Find the int8 weights that the graph shifts to uint8 for a node, and their zero point."""
    weight_at, zero_at = _WEIGHTS.get(node.op_type, (0, len(node.inputs)))
    if len(node.inputs) <= zero_at:
        return None
    zero = _stored(node.inputs[zero_at])
    narrowed = _producer(node.inputs[weight_at], "Cast", ir.DataType.UINT8)
    shifted = narrowed and _producer(narrowed.inputs[0], "Add")
    widened = shifted and _producer(shifted.inputs[0], "Cast", ir.DataType.INT32)
    if zero is None or not shifted or not widened or not widened.inputs[0]:
        return None
    offset, codes = _stored(shifted.inputs[1]), _stored(widened.inputs[0])
    if offset is None or codes is None or codes.dtype != ir.DataType.INT8:
        return None
    is_shift = offset.shape == () and offset.numpy() == 128
    return (widened.inputs[0], _shifted(zero.numpy(), np.int8)) if is_shift else None


def _producer(value: ir.Value | None, op: str, to: ir.DataType | None = None) -> ir.Node | None:
    node = None if value is None else value.producer()
    is_match = node is not None and (node.domain, node.op_type) == ("", op)
    return node if node and is_match and node.attributes.get_int("to") == to else None


def _stored(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return an initializer's tensor, unless a call may override it."""
    return None if value is None or value.is_graph_input() else value.const_value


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
