"""Reading and making the nodes that mark a quantized weight or activation in a traced graph."""

from __future__ import annotations

import onnx_ir as ir

from recipemgr.export.graph_edits import attribute, before, constant, made_by, operand, optional
from recipemgr.export.markers import ACTIVATION, WEIGHT, Markers, Rounding, Weight

# A MatMul or Gemm with a quantized weight: inputs of any rank, the weight, and maybe a bias.
LINEAR = "Linear"
LAYERS = ("Conv", "ConvTranspose", LINEAR)

# These only pick or move the values of their first input.
MOVERS = {"Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Identity", "Expand"}
MOVERS |= {"Slice", "Split", "MaxPool", "DepthToSpace"}


def weight_of(value: ir.Value | None, marks: Markers) -> Weight | None:
    mark = made_by(value, WEIGHT)
    return None if mark is None else marks.weights[attribute(mark, "index")]


def rounding_of(value: ir.Value | None, marks: Markers) -> Rounding | None:
    mark = made_by(value, ACTIVATION)
    return None if mark is None else marks.roundings[attribute(mark, "index")]


def weight_mark(node: ir.Node, weight: Weight, marks: Markers) -> ir.Value:
    """Add a mark for a new weight in front of ``node``."""
    marks.weights.append(weight)
    return before(node, WEIGHT, index=len(marks.weights) - 1)


def activation_mark(node: ir.Node, source: ir.Value, like: ir.Node) -> ir.Value:
    """Round ``source`` in front of ``node``, in the way that the mark ``like`` rounds."""
    rounded = before(node, ACTIVATION, source, index=attribute(like, "index"))
    rounded.type, rounded.shape = source.type, source.shape
    return rounded


def before_moves(value: ir.Value) -> ir.Value:
    """Follow ``value`` back through reshapes and other moves to where it was computed."""
    while (mover := made_by(value, *MOVERS, "Pad")) and not _pads_with_new_values(mover):
        value = operand(mover)
    return value


def _pads_with_new_values(node: ir.Node) -> bool:
    """Tell whether a Pad adds values that may be off the grid. Zero and reflections are not."""
    if node.op_type != "Pad" or optional(node, 2) is None:
        return False
    filler = constant(optional(node, 2))
    return filler is None or bool(filler.any())
