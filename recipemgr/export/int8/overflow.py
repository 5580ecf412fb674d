"""Which layers must be kept away from the INT8 kernels of x86 CPUs without VNNI.

Those add two products of uint8 and int8 in 16 bits, which overflows when both activations and both
weights are large. Any input can have such activations, so only the formats rule it out. A guarded
layer gets its weights as uint8, for which ONNX Runtime has exact kernels.

Those are as fast for a Linear, but take a convolution more than twice as long on a CPU with VNNI.
So by default a convolution has both forms of its weights in an If, whose condition is a product of
constants that overflows on just those CPUs. ONNX Runtime works it out on loading, and keeps one.
"""

from __future__ import annotations

from typing import Literal

import onnx_ir as ir
import torch

from recipemgr.export.graph_edits import attribute, before, made_by, operand
from recipemgr.export.int8.roundings import sole_rounding
from recipemgr.export.markers import ACTIVATION, Markers, Weight

Guard = Literal["none", "where needed", "all"]


def can_overflow(user: ir.Node, weight: Weight, marks: Markers) -> bool:
    """Tell whether some input would overflow the layer's sums, if its weights were int8."""
    if weight.bits < 8:
        return False
    source = made_by(operand(user), ACTIVATION)
    if user.op_type != "Conv" or source is None:
        return True
    is_depthwise = weight.codes.shape[1] == 1 < attribute(user, "group", 1) == len(weight.codes)
    if is_depthwise and sole_rounding(user.outputs[0], marks):
        return False  # QLinearConv's depthwise kernels add in 32 bits
    return bool(marks.roundings[attribute(source, "index")].bits == 8)


def sums_are_exact(node: ir.Node) -> ir.Value:
    """Add a test in front of ``node`` of whether this runtime's INT8 sums are exact on this CPU."""
    # They are expanded from scalars, so that no tool takes them for weights.
    scalars = torch.tensor(255).byte(), torch.tensor(127).char()
    largest = [before(node, "Expand", scalar, [4, 4]) for scalar in scalars]
    least = before(node, "ReduceMin", before(node, "MatMulInteger", *largest), keepdims=0)
    return before(node, "Equal", least, torch.tensor(4 * 255 * 127).int())


def either(condition: ir.Value, signed: ir.Value, guarded: ir.Value, node: ir.Node) -> ir.Value:
    """Move the nodes that dequantize a weight in each way into an If, in front of ``node``."""
    branches = {"then_branch": _as_branch(signed), "else_branch": _as_branch(guarded)}
    return before(node, "If", condition, **branches)


def _as_branch(result: ir.Value) -> ir.Graph:
    nodes, value = list[ir.Node](), result
    while (producer := value.producer()) is not None and producer.graph is not None:
        producer.graph.remove(producer)
        nodes.insert(0, producer)
        value = operand(producer)
    result.dtype = ir.DataType.FLOAT
    return ir.Graph([], [result], nodes=nodes, name="weights")
