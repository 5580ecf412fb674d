"""A layer's input as the spmm kernel reads it: the rows of one matrix, and shifts along them."""

from __future__ import annotations

import numpy as np

from recipemgr.engine.kernels.geometry import SlidingWindow, strides_of
from recipemgr.engine.kernels.spmm import INPUT, SpmmInput
from recipemgr.engine.kernels.views import LINE, Array, Layout, View, allocate, constant, round_up
from recipemgr.engine.lowering.context import Lowering
from recipemgr.engine.lowering.windows import image_layout


def of_images(
    lowering: Lowering, images: View, window: SlidingWindow, channels: Array, taps: Array
) -> SpmmInput:
    """A convolution's source. ``channels`` and ``taps`` say what each weight's column reads."""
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
    """Each input of a Linear is a row of the matrix as it is."""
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
