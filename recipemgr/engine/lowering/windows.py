"""Pools and depthwise convolutions, and the geometry that they share with other convolutions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.kernels.formulas import Expression, Producer, Work, apply, epilogue_of
from recipemgr.engine.kernels.geometry import SlidingWindow
from recipemgr.engine.kernels.views import Layout, Shape, View, ceil_div, constant
from recipemgr.engine.kernels.window import Planes, fits_tables, window_work
from recipemgr.engine.lowering.algebra import Quantized, multiply, real
from recipemgr.engine.lowering.context import Lowering, Value
from recipemgr.engine.lowering.elementwise import Rule


def image_layout(rank: int) -> Layout:
    """A row for each channel, in which the images of the batch follow one another."""
    return Layout((1,), (0, *range(2, rank)))


def window_of(lowering: Lowering, node: Node, kernel: Shape) -> SlidingWindow:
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
    reach = (np.subtract(outputs, 1) * strides + spans - inputs).tolist()
    mode = attributes.get("auto_pad", b"NOTSET")
    if mode.startswith(b"SAME"):
        if min(reach) < 0:
            raise Unsupported("runtimes differ on such automatic padding")
        pads = [total // 2 if mode == b"SAME_UPPER" else ceil_div(total, 2) for total in reach]
    elif mode == b"VALID":
        pads = [0] * rank
    return SlidingWindow(inputs, outputs, kernel, strides, dilations, tuple(pads[:rank]))


@dataclass(eq=False)
class _SlidingWindow(Producer):
    lowering: Lowering
    shape: Shape
    layout: Layout
    planes: Planes
    window: SlidingWindow

    def work(self, expression: Expression, output: View) -> Work:
        lowering = self.lowering
        epilogue = epilogue_of(expression, output, lowering.as_matrix(self.shape, self.layout))
        threads = lowering.threads_for(output.size * self.window.taps)
        return window_work(self.planes, self.window, epilogue, threads, lowering.target)


def slide(lowering: Lowering, planes: Planes, window: SlidingWindow) -> Expression:
    """Slide the window over each plane. The result is a float, whatever the type of the planes."""
    if not fits_tables(planes, window, lowering.target):
        raise Unsupported("its input, or one padded plane of it, takes more than 2 GiB")
    shape = (*planes.images.shape[:2], *window.outputs)
    return lowering.defer(_SlidingWindow(lowering, shape, image_layout(len(shape)), planes, window))


def _pool_window(lowering: Lowering, node: Node) -> SlidingWindow:
    window = window_of(lowering, node, tuple(node.attributes["kernel_shape"]))
    if len(node.outputs) > 1:
        raise Unsupported("it gives the positions of its maxima")
    if not window.inside(window.outputs).any(axis=0).all():
        raise Unsupported("some of its windows hold only padding")
    return window


def _max_pool(lowering: Lowering, node: Node) -> Value:
    window, value = _pool_window(lowering, node), lowering.value(node.inputs[0])
    layout = image_layout(2 + len(window.inputs))
    if isinstance(value, Quantized) and value.grid.is_uniform and real(value.grid.scale) > 0:
        codes = lowering.store(value.codes, value.grid.dtype, layout)
        largest = slide(lowering, Planes(codes, None, None), window)
        return Quantized(apply("to_integer", largest), value.grid)
    images = lowering.view(node.inputs[0], layout)
    largest = slide(lowering, Planes(images, None, None), window)
    return largest if images.dtype == np.float32 else apply("to_integer", largest)


def _average_pool(lowering: Lowering, node: Node) -> Value:
    window, value = _pool_window(lowering, node), lowering.value(node.inputs[0])
    layout = image_layout(2 + len(window.inputs))
    counts = window.inside(window.outputs).sum(axis=0).reshape(window.outputs)
    if node.attributes.get("count_include_pad") and counts.min() < window.taps:
        if node.attributes.get("ceil_mode"):
            raise Unsupported("it counts its padding, and may reach beyond that")
        counts[...] = window.taps
    ones = np.ones((lowering.shape(node.inputs[0])[1], *window.kernel))
    factor = real(1 / (counts if np.ptp(counts) else counts.max()))
    if isinstance(value, Quantized) and value.grid.is_uniform:
        codes = lowering.store(value.codes, value.grid.dtype, layout)
        planes = Planes(codes, constant(np.asarray(value.grid.zero_point)), ones)
        return multiply(multiply(slide(lowering, planes, window), value.grid.scale), factor)
    planes = Planes(lowering.view(node.inputs[0], layout), None, ones)
    return multiply(slide(lowering, planes, window), factor)


RULES: dict[str, Rule] = {"AveragePool": _average_pool, "MaxPool": _max_pool}
