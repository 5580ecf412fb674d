"""Which layers must be kept away from the INT8 kernels of x86 CPUs without VNNI.

Those add two products of uint8 and int8 in 16 bits, which overflows when both activations
and both weights are large. In a first layer, that costs several percent of the output.
"""

from __future__ import annotations

from typing import Literal

import onnx_ir as ir

from recipemgr.export.graph_edits import attribute, made_by, operand
from recipemgr.export.int8.roundings import sole_rounding
from recipemgr.export.markers import ACTIVATION, Markers, Weight

Guard = Literal["none", "likely", "all"]

_RARE = 0.02  # of the values being large, so that two side by side hardly ever are


def needs_guard(user: ir.Node, weight: Weight, marks: Markers, guard: Guard) -> bool:
    if guard == "none" or weight.bits < 8:
        return False
    source = made_by(operand(user), ACTIVATION)
    if user.op_type != "Conv" or source is None:
        return True
    is_depthwise = weight.codes.shape[1] == 1 < attribute(user, "group", 1) == len(weight.codes)
    if is_depthwise and sole_rounding(user.outputs[0], marks):
        return False  # QLinearConv's depthwise kernels add in 32 bits
    index = attribute(source, "index")
    rounding = marks.roundings[index]
    if rounding.bits < 8:
        return False
    # An image can be bright all over, and a signed value's code is large even at zero.
    is_rectified = rounding.zero == (-128,) and weight.codes.shape[1] >= 16
    return guard == "all" or not is_rectified or marks.large_share.get(index, 1) > _RARE
