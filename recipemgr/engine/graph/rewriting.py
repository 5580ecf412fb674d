"""Rewriting a graph into one standard form, with no change in its meaning."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from recipemgr.engine.graph.nodes import Node, make_node
from recipemgr.engine.graph.passes import needed_for
from recipemgr.engine.kernels.views import Array


class _Quantized(NamedTuple):
    """An integer operator's float form, and the positions of its inputs.

    Attributes:
        operands: Its tensors, each of which is followed by a scale and a zero point.
    """

    op: str
    operands: slice
    output_scale: int
    bias: int | None = None


_ONE, _TWO = slice(0, 1), slice(0, 4, 3)
_INTEGER_OPERATORS = {
    "QLinearConv": _Quantized("Conv", _TWO, 6, bias=8),
    "QLinearMatMul": _Quantized("MatMul", _TWO, 6),
    "com.microsoft.QGemm": _Quantized("Gemm", _TWO, 7, bias=6),
    "com.microsoft.QLinearAdd": _Quantized("Add", _TWO, 6),
    "com.microsoft.QLinearMul": _Quantized("Mul", _TWO, 6),
    "com.microsoft.QLinearConcat": _Quantized("Concat", slice(2, None, 3), 0),
    "com.microsoft.QLinearSigmoid": _Quantized("Sigmoid", _ONE, 3),
    "com.microsoft.QLinearLeakyRelu": _Quantized("LeakyRelu", _ONE, 3),
    "com.microsoft.QLinearSoftmax": _Quantized("Softmax", _ONE, 3),
    "com.microsoft.QLinearAveragePool": _Quantized("AveragePool", _ONE, 3),
    "com.microsoft.QLinearGlobalAveragePool": _Quantized("GlobalAveragePool", _ONE, 3),
}


def with_explicit_quantizers(
    nodes: Iterable[Node], arrays: dict[str, Array], opset: int
) -> list[Node]:
    """Rewrite operators such as ``QLinearConv`` as dequantize, float operator, quantize (QDQ)."""
    rewritten: list[Node] = []
    for node in nodes:
        rewritten += _as_qdq(node, arrays) if _has_qdq_form(node, opset) else [node]
    return rewritten


def _has_qdq_form(node: Node, opset: int) -> bool:
    form = _INTEGER_OPERATORS.get(node.op)
    return (
        form is not None
        and not node.attributes.get("channels_last")
        and bool(node.input(form.output_scale + 1))  # the zero point gives the output's type
        # QLinearSoftmax names its own opset, and the meaning of its axis changed in opset 13.
        and (node.attributes.get("opset", opset) < 13) == (opset < 13)
    )


def _as_qdq(node: Node, arrays: dict[str, Array]) -> Iterator[Node]:
    form = _INTEGER_OPERATORS[node.op]
    output, operands = node.outputs[0], []
    is_by_rows = form.op == "Conv" or node.attributes.get("transB")

    def axis_of(scale: str, axis: int) -> dict[str, int]:
        """Give the attribute only to a vector of scales, as opsets before 13 lack it."""
        return {} if scale in arrays and arrays[scale].size == 1 else {"axis": axis}

    for start in range(len(node.inputs))[form.operands]:
        operands.append(f"{output}/operand{start}")
        axis = axis_of(node.inputs[start + 1], -2 if start == 0 else 0 if is_by_rows else -1)
        yield make_node("DequantizeLinear", node.inputs[start : start + 3], operands[-1], **axis)
    if form.bias and node.input(form.bias):
        operands.append(f"{output}/bias")
        scale, alpha = f"{output}/scale", f"{output}/alpha"
        arrays[alpha] = np.array(node.attributes.get("alpha", 1), np.float32)
        yield make_node("Mul", [node.inputs[1], node.inputs[4]], f"{scale}s")
        yield make_node("Mul", [f"{scale}s", alpha], scale)
        axis = axis_of(node.inputs[4], -1)
        yield make_node("DequantizeLinear", [node.inputs[form.bias], scale], operands[-1], **axis)
    real = onnx.helper.make_node(form.op, operands, [f"{output}/real"], node.proto.name)
    real.attribute.extend(
        a for a in node.proto.attribute if a.name not in ("channels_last", "opset")
    )
    if form.op == "Softmax" and "axis" not in node.attributes:  # Softmax's default varies by opset
        real.attribute.append(onnx.helper.make_attribute("axis", -1))
    yield Node(real)
    grid = node.inputs[form.output_scale : form.output_scale + 2]
    yield make_node("QuantizeLinear", [real.output[0], *grid], output)


def transposed(dequantizer: Node, transpose: Node, arrays: dict[str, Array]) -> Node:
    """Replace a constant's dequantizer and its transpose by a dequantizer of transposed codes."""
    codes, output = arrays[dequantizer.inputs[0]], transpose.outputs[0]
    axes = list(transpose.attributes.get("perm", range(codes.ndim)[::-1]))
    arrays[f"{output}/codes"] = codes.transpose(axes)
    inputs = [f"{output}/codes", *dequantizer.inputs[1:]]
    if "axis" not in dequantizer.attributes and arrays[inputs[1]].size == 1:
        return make_node("DequantizeLinear", inputs, output)
    axis = axes.index(dequantizer.attributes.get("axis", 1) % codes.ndim)
    return make_node("DequantizeLinear", inputs, output, axis=axis)


def with_private_dequantizers(nodes: Sequence[Node], outputs: Sequence[str]) -> list[Node]:
    """Give each user of a dequantized value a dequantizer of its own, directly before it.

    What is stored and passed between the engine and ONNX Runtime is then always the bytes.
    """
    dequantizers = {n.outputs[0]: n for n in nodes if n.op == "DequantizeLinear"}
    rewritten = []
    for node in nodes:
        own = {
            name: f"{name}/for/{node.outputs[0]}"
            for name in node.inputs
            if name in dequantizers and node.op != "DequantizeLinear"
        }
        rewritten += [dequantizers[name].rewired(outputs=[copy]) for name, copy in own.items()]
        rewritten.append(
            node.rewired([own.get(name, name) for name in node.inputs]) if own else node
        )
    return needed_for(outputs, rewritten)
