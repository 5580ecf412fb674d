"""The weights and metadata of an ONNX file, read without running it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from recipemgr.errors import require
from recipemgr.report import LayerReport
from recipemgr.utils.onnx_metadata import BITS, ZEROS, read_about

_WEIGHT_OPERAND = {"Conv": 1, "ConvTranspose": 1, "Gemm": 1, "MatMul": 1, "Gather": 0}
_WEIGHT_OPERAND |= {"QLinearConv": 3, "QLinearMatMul": 3, "ConvInteger": 1, "MatMulInteger": 1}
_PASS_THROUGH = {"DequantizeLinear", "QuantizeLinear", "Cast", "Transpose", "Split", "Slice"}
_PASS_THROUGH |= {"Reshape", "Pad", "Round"}
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")  # that a file does on a weight as it is loaded


def read(path: Path) -> tuple[dict[str, Any], list[LayerReport]]:
    """What ``recipemgr export`` noted in the file, if anything, and each weight's counts."""
    model = require("onnx_ir", "onnx").load(path, format="protobuf")
    if not model.graph.outputs or not model.opset_imports:
        raise ValueError("it has no graph")
    return read_about(model.metadata_props, path), list(_layers(model.graph))


def _layers(graph: Any) -> Iterator[LayerReport]:
    seen = set()
    for node in graph.all_nodes():
        if node.op_type not in _WEIGHT_OPERAND:
            continue
        value, zero = _origin(node.inputs[_WEIGHT_OPERAND[node.op_type]])
        if value.const_value is None or value.name in seen:
            continue
        seen.add(value.name)
        weight = value.const_value.numpy()
        is_table = node.op_type == "Gather" and not value.name.endswith("weight")
        if weight.ndim > 1 and not is_table:
            bits = None if value.dtype.is_floating_point() else value.dtype.bitwidth
            bits = int(value.metadata_props.get(BITS, 0)) or bits
            zeros = int((weight == (zero(weight.ndim) if bits else 0)).sum())
            zeros = int(value.metadata_props.get(ZEROS, zeros))
            yield LayerReport(value.name, weight.shape, weight.size, zeros, bits)


def _origin(value: Any) -> tuple[Any, Any]:
    """The initializer behind ``value``, and a function that shapes its zero point for a rank."""
    zero, axis, start, is_computed = None, 0, value, False
    while (node := value.producer()) is not None:
        if node.op_type == "If":  # it picks the form of a weight that suits the CPU
            value = node.attributes["then_branch"].as_graph().outputs[0]
            continue
        widens = node.op_type == "Add" and node.inputs[1].name.startswith("unsigned_offset")
        if node.op_type not in (*_PASS_THROUGH, *_ARITHMETIC):
            break
        if node.op_type == "DequantizeLinear" and len(node.inputs) > 2 and node.inputs[2]:
            known = node.inputs[2].const_value
            zero = None if known is None else known.numpy().astype(int)
            axis = node.attributes.get_int("axis", 1)
        if widens and zero is not None:
            zero = zero - 128
        is_computed |= node.op_type in _ARITHMETIC and not widens
        value = node.inputs[0]
    return (
        start if is_computed and BITS not in value.metadata_props else value,
        lambda rank: 0 if zero is None else zero.reshape(-1, *[1] * (rank - 1 - axis % rank)),
    )
