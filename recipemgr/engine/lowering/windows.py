"""The geometry of a convolution or a pool, read from its node."""

from __future__ import annotations

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.kernels.geometry import SlidingWindow
from recipemgr.engine.kernels.views import Layout, Shape, ceil_div
from recipemgr.engine.lowering.context import Lowering

_FARTHEST = 256  # pixels


def image_layout(rank: int) -> Layout:
    """Give each channel a row, in which the images of the batch follow one another."""
    return Layout((1,), (0, *range(2, rank)))


def window_of(lowering: Lowering, node: Node, kernel: Shape) -> SlidingWindow:
    if node in lowering.windows:
        return lowering.windows[node]
    inputs, outputs = lowering.shape(node.inputs[0])[2:], lowering.shape(node.outputs[0])[2:]
    rank, attributes = len(inputs), node.attributes
    strides, dilations = (tuple(attributes.get(n, [1] * rank)) for n in ("strides", "dilations"))
    pads = attributes.get("pads", [0] * 2 * rank)
    lengths = {len(kernel), len(strides), len(dilations), len(pads) / 2, len(outputs)}
    if lengths != {rank} or not rank or min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise Unsupported("its window does not fit its input")
    if tuple(attributes.get("kernel_shape", kernel)) != kernel:
        raise Unsupported("its kernel_shape does not fit its weights")
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    axes = list(zip(inputs, outputs, strides, spans, strict=True))
    mode = attributes.get("auto_pad", b"NOTSET")
    if mode.startswith(b"SAME"):
        reach = [(count - 1) * stride + span - size for size, count, stride, span in axes]
        if any(total < 0 for total in reach):
            raise Unsupported("runtimes differ on such automatic padding")
        pads = [total // 2 if mode == b"SAME_UPPER" else ceil_div(total, 2) for total in reach]
    elif mode == b"VALID":
        pads = [0] * rank
    strides = tuple(1 if count == 1 else stride for _, count, stride, _ in axes)
    # Kernels read up to a few strides or spans beyond a tensor, and the arena has to hold that.
    farthest = map(max, strides, spans)
    if any(far > a + b + _FARTHEST for far, a, b in zip(farthest, inputs, outputs, strict=True)):
        raise Unsupported("its stride or its dilation is far larger than its input")
    return SlidingWindow(inputs, outputs, kernel, strides, dilations, tuple(pads[:rank]))
