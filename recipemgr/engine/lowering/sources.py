"""A layer's input as the spmm kernel reads it: the rows of one matrix, and shifts along them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from recipemgr.engine.graph.constants import along
from recipemgr.engine.graph.layers import CONVOLUTIONS, WeightLayer
from recipemgr.engine.kernels.formulas import Expression, Producer, apply
from recipemgr.engine.kernels.geometry import SlidingWindow, strides_of
from recipemgr.engine.kernels.spmm import INPUT, SpmmInput
from recipemgr.engine.kernels.views import (
    LINE,
    Array,
    Layout,
    Shape,
    View,
    allocate,
    constant,
    round_up,
)
from recipemgr.engine.lowering.algebra import add, subtract
from recipemgr.engine.lowering.context import Lowering, layout_of
from recipemgr.engine.lowering.family import Activations
from recipemgr.engine.lowering.windows import image_layout, window_of


def multiplied(
    lowering: Lowering,
    layer: WeightLayer,
    x: Activations,
    adjacent: int,
    producer: Callable[[Shape, Layout, SpmmInput], Producer],
) -> Expression:
    """Lower a layer to the product that ``producer`` makes of a shape, a layout and a source.

    The source lists the inputs in the order of ``layer.matrix()``, and fills up each group's to a
    multiple of ``adjacent``.
    """
    channels, taps = layer.channels_and_taps(adjacent)
    if layer.node.op not in CONVOLUTIONS:
        *tokens, _ = x.values.shape
        # The tokens may be in any order, so they keep the one that they have.
        order = [axis for axes in layout_of(x.values) for axis in axes if axis < len(tokens)]
        layout = Layout((len(tokens),), tuple(order))
        source = of_tokens(lowering, lowering.store(x.values, x.dtype, layout), layout, channels)
        return centered(lowering, layer, producer((*tokens, layer.channels), layout, source), x)

    window = window_of(lowering, layer.node, layer.shape[2:])
    layout = image_layout(len(x.values.shape))
    images = lowering.store(x.values, x.dtype, layout)
    zero = constant(x.zero_point) if isinstance(x.zero_point, np.ndarray) else x.zero_point
    source = of_images(lowering, images, window, channels, taps)._replace(padding=zero)
    shape = (images.shape[0], layer.channels, *window.grid)
    sums = centered(lowering, layer, producer(shape, layout, source), x)
    if window.grid == window.outputs:
        return sums
    # Where padding does not keep the size, the edge is computed too, and then left out.
    view = lowering.store(sums, np.int32 if layer.is_integer else np.float32)
    for axis, size in enumerate(window.outputs, start=2):
        view = view.sliced(axis, slice(size))
    return view


def centered(
    lowering: Lowering, layer: WeightLayer, producer: Producer, x: Activations
) -> Expression:
    """Defer a kernel's sums, and take off what the input's zero point has added to them."""
    sums = lowering.defer(producer)
    if x.zero_point is None:
        return sums
    axis = 1 if layer.node.op in CONVOLUTIONS else len(producer.shape) - 1
    totals = along(layer.totals, axis, len(producer.shape))
    # The kernel reads bytes as signed or unsigned, whichever its instruction takes.
    shift = 128 * ((x.dtype == np.int8) - (lowering.target.dot == "sdot"))
    if isinstance(x.zero_point, View):
        zero = add(x.zero_point.first(), np.array(shift, np.int32))
        return subtract(sums, apply("multiply", zero, totals))
    return subtract(sums, np.asarray((int(x.zero_point) + shift) * totals, np.int32))


def of_images(
    lowering: Lowering, images: View, window: SlidingWindow, channels: Array, taps: Array
) -> SpmmInput:
    """Make a convolution's source. ``channels`` and ``taps`` say what each input reads."""
    phases, phase_of_tap, shifts = window.phases()
    batch, channel_count = images.shape[:2]
    if max(window.strides) == 1 and window.grid == window.inputs:
        matrix = _matrix(lowering, images, image_layout(len(images.shape)))
    else:
        matrix = _split_into_phases(lowering, images, window, phases)
    steps = strides_of(window.grid) * images.dtype.itemsize
    rows = phase_of_tap[taps] * channel_count + channels
    offsets = rows * matrix.strides[0] + (shifts @ steps)[taps]
    inside, columns = window.inside(window.grid), matrix.shape[1]
    reach = int(np.abs(shifts @ steps).max())
    if window.inside(window.outputs).all():
        return SpmmInput(matrix, columns, _inputs(offsets, 0), reach=reach)
    masks = np.zeros((window.taps, round_up(columns, LINE) | LINE), np.int8)
    masks[:, :columns] = -np.tile(inside, batch).view(np.int8)
    inputs = _inputs(offsets, taps * masks.shape[1])
    return SpmmInput(matrix, columns, inputs, constant(masks), reach=reach)


def of_tokens(lowering: Lowering, tokens: View, layout: Layout, channels: Array) -> SpmmInput:
    """Make a Linear's source, in which each input is a row of the matrix as it is."""
    matrix = _matrix(lowering, tokens, layout)
    return SpmmInput(matrix, matrix.shape[1], _inputs(channels * matrix.strides[0], 0))


def _split_into_phases(
    lowering: Lowering, images: View, window: SlidingWindow, phases: Array
) -> View:
    batch, channels, *_ = images.shape
    layout = image_layout(len(images.shape))
    planes = allocate((batch, len(phases) * channels, *window.grid), images.dtype, layout)
    for number, phase in enumerate(phases.tolist()):
        source = images
        output = planes.sliced(1, slice(number * channels, (number + 1) * channels))
        for axis, (start, stride) in enumerate(zip(phase, window.strides, strict=True), start=2):
            source = source.sliced(axis, slice(start, None, stride))
            output = output.sliced(axis, slice(source.shape[axis]))
        if source.size:
            lowering.write(source, output, layout)
    return _matrix(lowering, planes, layout)


def _matrix(lowering: Lowering, view: View, layout: Layout) -> View:
    matrix = view.matrix(layout)
    if matrix is None or (matrix.strides[1] == 0 and matrix.shape[1] > 1):
        matrix = lowering.copy(view, layout).matrix(layout)
    assert matrix
    return matrix


def _inputs(source_offsets: Array, mask_offsets: Array | int) -> View:
    table = np.empty(len(source_offsets), INPUT)
    table["source"], table["mask"] = source_offsets, mask_offsets
    return constant(table)
