"""Writing marks as QuantizeLinear and DequantizeLinear, with the weights stored as integers."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from recipemgr.export import graph_edits
from recipemgr.export.fusion import by_channel, weight_of, with_weight
from recipemgr.export.graph_edits import (
    attribute,
    before,
    constant,
    made_by,
    operand,
    optional,
    stored,
)
from recipemgr.export.markers import ACTIVATION, WEIGHT, Markers, Rounding, Weight
from recipemgr.export.overflow import Guard, needs_guard
from recipemgr.utils.onnx_metadata import BITS

_LARGEST_BIAS = 2**30  # half of int32, which leaves room for the sum of the products


class Storage(NamedTuple):
    """Whether weights are stored as integers, and which of them are guarded from overflow."""

    integers: bool
    guard: Guard


def lower(graph: ir.Graph, marks: Markers, storage: Storage) -> None:
    for node in graph:
        if node.op_type in ("Conv", "ConvTranspose", "Gemm"):
            _integer_bias(graph, node, marks)
    for node in graph:
        if node.op_type == WEIGHT and node.outputs[0].uses():
            _weight(graph, node, marks, storage)
    for node in graph:
        if node.op_type == ACTIVATION:
            _activation(graph, node, marks.roundings[attribute(node, "index")])


def _parameters(graph: ir.Graph, name: str, scale: Tensor, zero: Tensor) -> list[ir.Value]:
    return [
        stored(graph, f"{name}_scale", scale.squeeze()),
        stored(graph, f"{name}_zero_point", zero.squeeze()),
    ]


def _activation(graph: ir.Graph, node: ir.Node, rounding: Rounding) -> None:
    name, half = f"activation{attribute(node, 'index')}", 2 ** (rounding.bits - 1)
    # TensorRT, for which symmetric activations are meant, takes only int8.
    dtype, offset = (torch.int8, 0) if rounding.symmetric else (torch.uint8, half)
    zero = (torch.tensor(rounding.zero) + offset).to(dtype)
    grid = _parameters(graph, name, torch.tensor(rounding.scale), zero)
    axis = {} if rounding.axis is None else {"axis": rounding.axis}
    codes = before(node, "QuantizeLinear", [operand(node), *grid], **axis)
    if rounding.bits < 8:
        ends = torch.tensor([offset - half, offset + half - 1], dtype=dtype)
        codes = before(node, "Clip", [codes, *(stored(graph, f"{name}_end", e) for e in ends)])
    graph_edits.replace(node, before(node, "DequantizeLinear", [codes, *grid], **axis))


def _weight(graph: ir.Graph, node: ir.Node, marks: Markers, storage: Storage) -> None:
    weight, users = marks.weights[attribute(node, "index")], node.outputs[0].consumers
    steps = weight.codes - by_channel(weight.zero.float(), weight)
    values = weight.codes if storage.integers else steps * by_channel(weight.scale, weight)
    codes = stored(graph, weight.name, values)
    codes.metadata_props[BITS] = str(weight.bits)
    for user in users() if storage.integers else ():
        if user.op_type == "Gather" and attribute(user, "axis", 0) == weight.axis == 0:
            _lookup(graph, user, codes, weight)
    guarded = any(needs_guard(user, weight, marks, storage.guard) for user in users())
    zero = (weight.zero.int() + 128).to(torch.uint8) if guarded else weight.zero
    grid = _parameters(graph, weight.name, weight.scale, zero)
    if not storage.integers:
        codes = before(node, "QuantizeLinear", [codes, *grid], axis=weight.axis)
    elif guarded:
        codes = _unsigned(graph, node, codes)
    graph_edits.replace(node, before(node, "DequantizeLinear", [codes, *grid], axis=weight.axis))


def _unsigned(graph: ir.Graph, node: ir.Node, codes: ir.Value) -> ir.Value:
    """Shift int8 weights to uint8. A runtime folds this on loading, and picks uint8 kernels."""
    wide = before(node, "Cast", [codes], to=ir.DataType.INT32)
    offset = stored(graph, "unsigned_offset", torch.tensor(128, dtype=torch.int32))
    return before(node, "Cast", [before(node, "Add", [wide, offset])], to=ir.DataType.UINT8)


def _lookup(graph: ir.Graph, gather: ir.Node, codes: ir.Value, weight: Weight) -> None:
    """Pick an embedding's rows first, or each call would dequantize the whole table."""

    def picked(suffix: str, values: Tensor) -> ir.Value:
        name = f"{weight.name}_{suffix}"
        if len(values) == 1:
            return stored(graph, name, values.float().squeeze())
        table = stored(graph, name, by_channel(values.float(), weight))
        return before(gather, "Gather", [table, operand(gather, 1)])

    rows = before(gather, "Gather", [codes, operand(gather, 1)])
    rows = before(gather, "Cast", [rows], to=ir.DataType.FLOAT)
    if weight.zero.any():
        rows = before(gather, "Sub", [rows, picked("zero_point", weight.zero)])
    graph_edits.replace(gather, before(gather, "Mul", [rows, picked("scale", weight.scale)]))


def _integer_bias(graph: ir.Graph, layer: ir.Node, marks: Markers) -> None:
    """Integer kernels add the bias in units of the input's scale times the weight's."""
    weight, bias = weight_of(operand(layer, 1), marks), constant(optional(layer, 2))
    source = made_by(operand(layer), ACTIVATION)
    if weight is None or bias is None or source is None:
        return
    rounding = marks.roundings[attribute(source, "index")]
    if rounding.axis is not None or bias.shape != (weight.codes.shape[weight.axis],):
        return
    least = bias.abs() / (rounding.scale[0] * _LARGEST_BIAS)
    if (weight.scale < least).any():  # a channel that is pruned away, or nearly
        weight = _rescaled(weight, weight.scale.maximum(least))
        layer.replace_input_with(1, with_weight(layer, operand(layer, 1), weight, marks))
    name, scale = f"{weight.name}_bias", weight.scale * rounding.scale[0]
    codes = stored(graph, name, (bias.double() / scale).round().int())
    inputs = [codes, stored(graph, f"{name}_scale", scale.squeeze())]
    layer.replace_input_with(2, before(layer, "DequantizeLinear", inputs, axis=0))


def _rescaled(weight: Weight, scale: Tensor) -> Weight:
    zero = by_channel(weight.zero.float(), weight)
    steps = ((weight.codes - zero) * by_channel(weight.scale / scale, weight)).round()
    return dataclasses.replace(
        weight, codes=(steps + zero).char(), scale=scale, zero=weight.zero.expand(len(scale))
    )
