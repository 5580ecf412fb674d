"""The operators whose outputs have another shape in ONNX Runtime than ONNX's inference says.

Shapes are folded into constants while planning, so they must be the ones that a run would give.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.kernels.views import Array, Shape, ceil_div

_WINDOWS = ("AveragePool", "Conv", "ConvInteger", "LpPool", "MaxPool")


def runtime_shape(
    node: Node, inferred: Shape, inputs: Mapping[str, Shape], values: Mapping[str, Array]
) -> Shape | None:
    """The shape of a node's output in ONNX Runtime, or None if only a run can tell.

    Args:
        inferred: The shape by ONNX's inference, which has also checked the node's attributes.
        inputs: The shapes of the node's inputs.
        values: Those of its inputs that are small constants.
    """
    if node.op in _WINDOWS:
        return _window_shape(node, inferred, inputs)
    if node.op in ("Resize", "Upsample"):
        return _resized_shape(node, inferred, inputs[node.inputs[0]], values)
    return inferred


def _window_shape(node: Node, inferred: Shape, inputs: Mapping[str, Shape]) -> Shape | None:
    sizes, attributes = inputs[node.inputs[0]][2:], node.attributes
    rank = len(sizes)
    kernel = attributes.get("kernel_shape") or inputs[node.inputs[1]][2:]
    strides, dilations = (attributes.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads, mode = attributes.get("pads", [0] * 2 * rank), attributes.get("auto_pad", b"NOTSET")
    if {len(kernel), len(strides), len(dilations), len(pads) / 2} != {rank} or min(strides) < 1:
        return None
    if mode.startswith(b"SAME"):
        return None if max(dilations) > 1 else (*inferred[:2], *map(ceil_div, sizes, strides))
    outputs = []
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        before, after = (0, 0) if mode == b"VALID" else pads[axis::rank]
        room = before + size + after - (kernel[axis] - 1) * dilations[axis] - 1
        if room < 0:  # the window is larger than the padded input
            return None
        if attributes.get("ceil_mode"):  # no window may begin after the input's end
            outputs.append(min(ceil_div(room, stride) + 1, ceil_div(before + size, stride)))
        else:
            outputs.append(room // stride + 1)
    return (*inferred[:2], *outputs)


def _resized_shape(
    node: Node, inferred: Shape, source: Shape, values: Mapping[str, Array]
) -> Shape:
    """ONNX Runtime multiplies sizes by scales in float32, where 5 times 1.4 is 7 and not 6."""
    scales = values.get(node.input(1 if len(node.inputs) == 2 else 2), np.empty(0))
    axes, shape = node.attributes.get("axes", range(len(source))), list(inferred)
    if scales.shape == (len(axes),):
        for axis, scale in zip(axes, scales, strict=True):
            shape[axis] = int(np.float32(source[axis]) * scale)
    return tuple(shape)
