"""Bringing roundings next to the operators that they can fuse with.

A runtime computes an operator in integers only if its inputs were just dequantized, and its
result is only quantized.
"""

from __future__ import annotations

import onnx_ir as ir
import torch

from recipemgr.export import graph_edits
from recipemgr.export.graph_edits import attribute, before, constant, made_by, operand, optional
from recipemgr.export.int8.marker_nodes import (
    LAYERS,
    MOVERS,
    activation_mark,
    before_moves,
    rounding_of,
)
from recipemgr.export.markers import ACTIVATION, Markers, Rounding

# For a sigmoid's result inside SiLU or hard-swish, where the model itself does not round.
GATE = Rounding((1 / 255,), (-128,))


def arrange(graph: ir.Graph, marks: Markers) -> None:
    """Move and merge the roundings. The ``sites`` of each then list its quantizers."""
    for node in graph:
        if node.op_type == ACTIVATION:
            node.attributes.add(ir.AttrInt64s("sites", [attribute(node, "index")]))
        elif node.op_type == "Expand":
            _drop_copy(node)
        elif node.op_type == "ReduceMean":
            _mean_to_pool(node)
        elif node.op_type in LAYERS:
            _round_again(node, marks)
    for node in reversed(graph):
        for output in node.outputs:
            _merge_marks(output, marks)
        _round_earlier(node, marks)
    for value in graph.inputs:
        _merge_marks(value, marks)
    graph.sort()  # a mark that was kept may have come after the users of another
    for node in graph:
        if node.op_type == ACTIVATION:
            _merge_with_source(node, marks)
    for node in graph if not marks.tensorrt else ():
        if node.op_type in ("HardSwish", "Mul"):
            _round_gate(node, marks)


def _drop_copy(node: ir.Node) -> None:
    """Remove the ``Expand(rounded, Shape(x))`` that the older exporter writes for ``x.copy_``."""
    mark, shape = made_by(operand(node), ACTIVATION), made_by(operand(node, 1), "Shape")
    if mark and shape and operand(shape) is operand(mark):
        graph_edits.replace(node, operand(node))


def _mean_to_pool(node: ir.Node) -> None:
    source, axes = operand(node), constant(optional(node, 1))
    axes = torch.tensor(attribute(node, "axes", ())) if axes is None else axes
    rank = graph_edits.rank(source) or 0
    if rank > 2 and sorted((axes % rank).tolist()) == list(range(2, rank)):
        pooled = before(node, "GlobalAveragePool", source)
        keeps_axes = attribute(node, "keepdims", 1)
        graph_edits.replace(node, pooled if keeps_axes else before(node, "Flatten", pooled))


def _round_again(layer: ir.Node, marks: Markers) -> None:
    """Give a layer the mark that its input got before it was reshaped or transposed."""
    source = operand(layer)
    mark = made_by(before_moves(source), ACTIVATION)
    if mark is None or mark is source.producer():
        return
    rounding = marks.roundings[attribute(mark, "index")]
    if rounding.is_plain:
        layer.replace_input_with(0, activation_mark(layer, source, mark))
    elif rounding.is_dynamic and (moved := _moved_unrounded(layer, source, rounding)):
        layer.replace_input_with(0, activation_mark(layer, moved, mark))


def _moved_unrounded(layer: ir.Node, value: ir.Value, rounding: Rounding) -> ir.Value | None:
    """Return ``value`` without the dynamic rounding before it, if the ranges stay the same."""
    node = value.producer()
    assert node is not None
    if node.op_type == ACTIVATION:
        return operand(node)
    source = operand(node)
    if node.op_type == "Transpose":
        order = attribute(node, "perm")
        keeps_tokens = order[-1] == len(order) - 1
    elif node.op_type in ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"):
        keeps_tokens = bool(value.shape and source.shape and value.shape[-1] == source.shape[-1])
    else:
        return None
    earlier = _moved_unrounded(layer, source, rounding)
    if earlier is None or (rounding.per_token and not keeps_tokens):
        return None
    moved = before(layer, node.op_type, earlier, *node.inputs[1:], **node.attributes)
    moved.type, moved.shape = value.type, value.shape
    return moved


def _merge(mark: ir.Node, into: ir.Node) -> None:
    sites = [*attribute(into, "sites", ()), *attribute(mark, "sites", ())]
    into.attributes.add(ir.AttrInt64s("sites", sites))
    graph_edits.replace(mark, into.outputs[0])


def _merge_marks(value: ir.Value, marks: Markers) -> None:
    """Of the marks that round ``value`` alike, keep one."""
    kept: dict[Rounding, ir.Node] = {}
    for mark in [user for user in value.consumers() if user.op_type == ACTIVATION]:
        first = kept.setdefault(marks.roundings[attribute(mark, "index")], mark)
        if first is not mark:
            _merge(mark, first)


def _merge_with_source(mark: ir.Node, marks: Markers) -> None:
    rounding, source = marks.roundings[attribute(mark, "index")], operand(mark)
    earlier = made_by(source, ACTIVATION)
    if earlier and rounding.is_plain and rounding_of(source, marks) == rounding:
        _merge(mark, earlier)


def sole_rounding(value: ir.Value, marks: Markers) -> Rounding | None:
    """Return the static per-tensor rounding that is the only use of ``value``, if there is one."""
    user = graph_edits.sole_user(value)
    rounding = rounding_of(user.outputs[0], marks) if user else None
    return rounding if rounding and rounding.is_plain else None


def _round_earlier(node: ir.Node, marks: Markers) -> None:
    """If the results of ``node`` are only rounded, round its inputs, where that changes nothing."""
    used = [output for output in node.outputs if output.uses() or output.is_graph_output()]
    roundings = {sole_rounding(output, marks) for output in used}
    if not _commutes(node) or len(roundings) != 1 or (rounding := roundings.pop()) is None:
        return
    if _is_implied(node, rounding):
        graph_edits.replace(node, operand(node))
        return
    mark = graph_edits.readers(used[0])[0]
    for position in range(len(node.inputs) if node.op_type == "Concat" else 1):
        source = operand(node, position)
        users = graph_edits.readers(source)
        has_float_reader = not all(_commutes(u) or u.op_type == ACTIVATION for u in users)
        if not has_float_reader and not made_by(source, ACTIVATION):
            node.replace_input_with(position, activation_mark(node, source, mark))


def _commutes(node: ir.Node) -> bool:
    if node.op_type == "Resize":
        return bool(attribute(node, "mode", "nearest") == "nearest")
    return node.op_type in (*MOVERS, "Concat", "Pad", "Relu", "Clip")


def _is_implied(node: ir.Node, rounding: Rounding) -> bool:
    """Tell whether ``node`` is a ReLU or a clip that cuts off only what the rounding would."""
    if node.op_type == "Relu":
        return cuts_to(rounding, 0, torch.inf)
    if node.op_type != "Clip":
        return False
    low, high = constant(optional(node, 1)), constant(optional(node, 2))
    return low is not None and high is not None and cuts_to(rounding, float(low), float(high))


def cuts_to(rounding: Rounding, low: float, high: float) -> bool:
    """Tell whether a plain rounding clamps all values to within ``low`` and ``high``."""
    half, scale, zero = 2 ** (rounding.bits - 1), rounding.scale[0], rounding.zero[0]
    return bool(low / scale < -half - zero + 0.5 and high / scale > half - zero - 1.5)


def _round_gate(node: ir.Node, marks: Markers) -> None:
    """Round the gate of a SiLU or hard-swish between two roundings, for an integer kernel."""

    def is_rounded(value: ir.Value) -> bool:
        return (rounding := rounding_of(value, marks)) is not None and rounding.is_plain

    if sole_rounding(node.outputs[0], marks) is None:
        return
    if node.op_type == "HardSwish" and is_rounded(features := operand(node)):
        gate = before(node, "HardSigmoid", features, alpha=1 / 6, beta=0.5)
    elif node.op_type == "Mul":
        pair = (operand(node), operand(node, 1))
        gate, features = sorted(pair, key=is_rounded)
        sigmoid = made_by(gate, "Sigmoid", "HardSigmoid")
        if not sigmoid or not is_rounded(features) or not is_rounded(operand(sigmoid)):
            return
    else:
        return
    marks.roundings.append(GATE)
    gate = before(node, ACTIVATION, gate, index=len(marks.roundings) - 1, approximate=1)
    graph_edits.replace(node, before(node, "Mul", features, gate))
