"""The families that slide a window over each channel: depthwise convolutions and pools."""

from __future__ import annotations

import itertools
import math
from functools import partial, reduce

import numpy as np

from recipemgr.engine.graph.layers import WeightLayer
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.kernels.byte_window import (
    ByteWindowKernel,
    byte_window_work,
    packed_cells,
    taps_of,
)
from recipemgr.engine.kernels.formulas import Expression, apply
from recipemgr.engine.kernels.geometry import SlidingWindow
from recipemgr.engine.kernels.sizes import is_symbolic, typical
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Array, Shape, View, computed, constant
from recipemgr.engine.kernels.window import (
    MOST_INTEGER_TAPS,
    Planes,
    WindowKernel,
    window_work,
)
from recipemgr.engine.lowering.algebra import Quantized, multiply, real, to_float
from recipemgr.engine.lowering.context import Lowering, Value
from recipemgr.engine.lowering.family import Activations, Family, Fused, convolution_check
from recipemgr.engine.lowering.padding import with_padding_copied
from recipemgr.engine.lowering.sources import less_zero_point
from recipemgr.engine.lowering.windows import image_layout, window_of


def _slide(
    lowering: Lowering,
    images: View,
    zero_point: View | Array | None,
    weights: Array | None,
    window: SlidingWindow,
) -> Expression:
    """Sum ``weights * (images - zero_point)`` in each window or, with no weights, take its maximum.

    The result is an integer if the images are.
    """
    shape, target = (*images.shape[:2], *window.outputs), lowering.target
    slid = partial(Fused, lowering, shape, image_layout(len(shape)))
    zero = constant(zero_point) if isinstance(zero_point, np.ndarray) else zero_point
    if is_symbolic(*window.pads):
        lowest = -np.inf if images.dtype.kind == "f" else np.iinfo(images.dtype).min
        filling = np.array(lowest if weights is None else 0, images.dtype)
        images, window = with_padding_copied(
            lowering, images, window, zero.first() if zero else filling
        )
    if len(window.inputs) == 1:  # a line is an image of one row
        line = images.reshaped((*images.shape[:2], 1, images.shape[2]))
        assert line
        images, window = line, window.with_one_row()
    if taps := taps_of(images, window, weights is None, target):
        cells = None if weights is None else packed_cells(weights, taps)
        calls = partial(byte_window_work, images, zero, cells, window, taps)
        result = lowering.defer(slid(calls, takes_bias=weights is not None))
        if weights is None or zero_point is None:
            return result
        totals = weights.reshape(len(weights), -1).sum(axis=1, dtype=np.int32)
        return less_zero_point(result, 1, totals, images.dtype, zero_point, target)
    planes = Planes(images, zero, weights)
    result = lowering.defer(slid(partial(window_work, planes, window), takes_bias=False))
    return result if images.dtype == np.float32 else apply("to_integer", result)


def _pool_window(lowering: Lowering, node: Node) -> SlidingWindow:
    window = window_of(lowering, node, tuple(node.attributes["kernel_shape"]))
    if len(node.outputs) > 1:
        raise Unsupported("it gives the positions of its maxima")
    if window.may_miss_image:
        raise Unsupported("some of its windows hold only padding")
    return window


def _max_pool(lowering: Lowering, node: Node) -> Value:
    window, value = _pool_window(lowering, node), lowering.value(node.inputs[0])
    layout = image_layout(2 + len(window.inputs))
    if isinstance(value, Quantized) and value.grid.is_uniform and real(value.grid.scale) > 0:
        codes = lowering.store(value.codes, value.grid.dtype, layout)
        return Quantized(_slide(lowering, codes, None, None, window), value.grid)
    return _slide(lowering, lowering.view(node.inputs[0], layout), None, None, window)


def _average_pool(lowering: Lowering, node: Node) -> Value:
    window, value = _pool_window(lowering, node), lowering.value(node.inputs[0])
    layout = image_layout(2 + len(window.inputs))
    factor = constant(real(1 / window.taps))
    may_overhang = node.attributes.get("ceil_mode") and is_symbolic(*window.outputs)
    if node.attributes.get("count_include_pad"):
        if node.attributes.get("ceil_mode") and window.reads_padding:
            raise Unsupported("it counts its padding, and may reach beyond that")
    elif may_overhang or window.reads_padding:
        shape = (lowering.shape(node.inputs[0])[0], 1, *window.outputs)
        sizes = (shape[0], *itertools.chain(*window.fields()))
        factor = computed(_shares, (), sizes, shape, np.float32)
    ones = np.ones((lowering.shape(node.inputs[0])[1], *window.kernel), np.int8)
    if isinstance(value, Quantized) and value.grid.is_uniform:
        codes = lowering.store(value.codes, value.grid.dtype, layout)
        sums = _slide(lowering, codes, np.asarray(value.grid.zero_point), ones, window)
        return multiply(multiply(to_float(sums), factor), value.grid.scale)
    images = lowering.view(node.inputs[0], layout)
    return multiply(_slide(lowering, images, None, ones, window), factor)


def _shares(batch: int, *fields: int) -> Array:
    """Give the share of each output that one of its inputs has, for a window's ``fields``."""
    window = SlidingWindow(*map(tuple, np.reshape(fields, (6, -1)).tolist()))
    return np.asarray(1 / reduce(np.multiply.outer, window.taps_inside(), np.ones(batch)))


def _cycles(is_integer: bool, layer: WeightLayer, positions: Shape, target: Target) -> float:
    columns = typical(math.prod(positions))
    if not layer.is_depthwise or layer.is_integer != is_integer:
        return math.inf
    if is_integer and layer.inputs > MOST_INTEGER_TAPS:
        return math.inf
    each = 1 + layer.inputs / 4 if is_integer else 3 + layer.inputs / 2
    return max(columns / target.lanes, 4) * layer.channels * each


def _lower(lowering: Lowering, layer: WeightLayer, x: Activations) -> Expression:
    window = window_of(lowering, layer.node, layer.shape[2:])
    images = lowering.store(x.values, x.dtype, image_layout(len(x.values.shape)))
    return _slide(lowering, images, x.zero_point, layer.weights(), window)


FAMILIES = [
    Family(
        kernel.family,
        partial(convolution_check, is_integer, is_depthwise=True),
        partial(_cycles, is_integer),
        _lower,
        {"AveragePool": _average_pool, "MaxPool": _max_pool},
    )
    for kernel, is_integer in ((WindowKernel, False), (ByteWindowKernel, True))
]
