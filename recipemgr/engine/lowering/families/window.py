"""The family that slides a window over each channel: depthwise convolutions and pools."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from recipemgr.engine.graph.layers import WeightLayer
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.kernels.formulas import Expression, Producer, Work, apply, epilogue_of
from recipemgr.engine.kernels.geometry import SlidingWindow
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Layout, Shape, View, constant
from recipemgr.engine.kernels.window import (
    MOST_INTEGER_TAPS,
    Planes,
    WindowKernel,
    fits_tables,
    window_work,
)
from recipemgr.engine.lowering.algebra import Quantized, multiply, real
from recipemgr.engine.lowering.context import Lowering, Value
from recipemgr.engine.lowering.family import Activations, Family, convolution_check
from recipemgr.engine.lowering.windows import image_layout, window_of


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


def _cycles(layer: WeightLayer, columns: int, target: Target) -> float:
    if not layer.is_depthwise or layer.inputs > MOST_INTEGER_TAPS:
        return math.inf
    return columns / target.lanes * layer.channels * (layer.inputs + 6) / 2


def _lower(lowering: Lowering, layer: WeightLayer, x: Activations) -> Expression:
    window = window_of(lowering, layer.node, layer.shape[2:])
    images = lowering.store(x.values, x.dtype, image_layout(len(x.values.shape)))
    zero = constant(x.zero_point) if isinstance(x.zero_point, np.ndarray) else x.zero_point
    sums = slide(lowering, Planes(images, zero, layer.weights()), window)
    return apply("to_integer", sums) if layer.is_integer else sums


FAMILY = Family(
    WindowKernel.family,
    partial(convolution_check, is_integer=False, is_depthwise=True),
    _cycles,
    _lower,
    {"AveragePool": _average_pool, "MaxPool": _max_pool},
)
