"""A window that slides over each channel alone: depthwise convolutions and pools.

    for each plane:                      # one channel of one image
        copy it to scratch memory as floats, with its padding, and split into phases along x
        for each stack of output vectors, one above the other:
            for each column of taps:
                load each input vector once, for all the outputs and taps that use it

The other geometry is in tables, so that any rank, padding and dilation will do. Sums of products
of bytes are exact in float32 for the windows that come here.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recipemgr.engine.kernels.code import F32, I32, Code, Value, Variable
from recipemgr.engine.kernels.epilogue import Epilogue, Finisher
from recipemgr.engine.kernels.formulas import Work, load_lanes
from recipemgr.engine.kernels.functions import OPERATIONS
from recipemgr.engine.kernels.geometry import SlidingWindow, grid_offsets, strides_of
from recipemgr.engine.kernels.jit import Argument, KernelCall
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Array, Shape, View, ceil_div, constant, round_up

MOST_INTEGER_TAPS = 2**24 // (255 * 255)

_STACK = 8  # output vectors at a time, at most
_COPY = np.dtype([("source", "i4"), ("scratch", "i4"), ("whole_vectors", "i4"), ("rest", "i4")])
_OUTPUT = np.dtype([("scratch", "i4"), ("column", "i4")])


class Planes(NamedTuple):
    """What a window slides over.

    Attributes:
        images: Indexed by image, channel, and then the window's axes.
        zero_point: One element, which is taken off integers as they are copied.
        weights: By channel, and then by the window's axes. With None it takes the maximum.
    """

    images: View
    zero_point: View | None
    weights: Array | None


class _Scratch(NamedTuple):
    """A padded plane for each phase. Each row's first pixel starts a vector."""

    strides: Array
    plane: int
    origin: int
    size: int


def fits_tables(planes: Planes, window: SlidingWindow, target: Target) -> bool:
    """Tell whether each offset into the images and a padded plane fits the tables' 32 bits."""
    scratch = _scratch(window, _last_axis(window), target.lanes)
    return max(planes.images.buffer.size, scratch.size) < 2**31


def window_work(
    planes: Planes,
    window: SlidingWindow,
    epilogue: tuple[Epilogue, list[Argument]],
    threads: int,
    target: Target,
) -> Work:
    """Give each thread a run of channels, which are the rows of the output."""
    images, strides = planes.images, planes.images.strides[2:]
    across = _last_axis(window)
    scratch = _scratch(window, across, target.lanes)
    height = window.outputs[-2]
    stack = ceil_div(height, ceil_div(height, _STACK))
    step = window.strides[-1] * strides[-1]
    kernel = WindowKernel(
        images.dtype.name,
        step if step <= 2 * images.dtype.itemsize else None,
        int(scratch.strides[-2]),
        _Stack(stack, window.kernel[-2], window.strides[-2], window.dilations[-2]),
        takes_maximum=planes.weights is None,
        centers=planes.zero_point is not None,
        epilogue=epilogue[0],
    )
    weights = images
    if planes.weights is not None:
        by_column = planes.weights.reshape(-1, *window.kernel).swapaxes(-1, -2)
        weights = constant(by_column.astype(np.float32))
    shared: list[Argument] = [images, images.shape[0], *images.strides[:2]]
    shared += [window.inputs[-2], strides[-2], step, planes.zero_point or images]
    shared += [math.prod(window.outputs), window.outputs[-1], scratch.size, weights]
    for table in (
        _copies(window, across, strides, scratch, target.lanes),
        _tap_columns(window, across, scratch),
        _stacks(window, stack, scratch, target.lanes),
    ):
        shared += [constant(table), table.nbytes]
    edges = [images.shape[1] * part // threads for part in range(threads + 1)]
    reach = step * target.lanes
    return [
        [KernelCall(kernel, [*edges[part : part + 2], *shared, *epilogue[1]], scratch.size, reach)]
        for part in range(threads)
    ]


def _last_axis(window: SlidingWindow) -> SlidingWindow:
    return SlidingWindow(*(field[-1:] for field in window.fields()))


def _scratch(window: SlidingWindow, across: SlidingWindow, lanes: int) -> _Scratch:
    phases, _, shifts = across.phases()
    spans = np.multiply(np.subtract(window.kernel, 1), window.dilations) + 1
    reads = np.multiply(np.subtract(window.outputs, 1), window.strides) + spans
    sizes = np.maximum(reads, np.add(window.pads, window.inputs))
    # The padding to the right of a row is also the padding to the left of the next.
    left = max(0, -int(shifts.min()))
    sizes[-1] = round_up(max(left + across.grid[0], across.outputs[0] + shifts.max()), lanes)
    plane, origin = 4 * math.prod(sizes.tolist()), 4 * round_up(left, lanes)
    size = round_up(origin + len(phases) * plane + 4 * lanes, 64)
    return _Scratch(4 * strides_of(sizes), plane, origin, size)


def _copies(
    window: SlidingWindow, across: SlidingWindow, strides: Shape, scratch: _Scratch, lanes: int
) -> Array:
    """Make a ``_COPY`` for each phase of each two-dimensional slice of a plane."""
    slices, tables = (*window.inputs[:-2], 1, 1), []
    first_pixel = scratch.origin + window.pads[:-1] @ scratch.strides[:-1]
    for number, phase in enumerate(across.phases()[0]):
        (width,) = across.extent(phase)
        table = np.empty(math.prod(slices), _COPY)
        table["source"] = phase[0] * strides[-1] + grid_offsets(slices, strides)
        table["scratch"] = (
            number * scratch.plane + first_pixel + grid_offsets(slices, scratch.strides)
        )
        table["whole_vectors"] = max(0, width - 1) // lanes
        table["rest"] = width - lanes * table["whole_vectors"]
        tables.append(table)
    return np.concatenate(tables)


def _tap_columns(window: SlidingWindow, across: SlidingWindow, scratch: _Scratch) -> Array:
    _, phase_of_tap, shifts = across.phases()
    slices = grid_offsets((*window.kernel[:-2], 1, 1), scratch.strides * window.dilations)
    columns = phase_of_tap * scratch.plane + 4 * shifts[:, 0]
    return np.asarray(np.add.outer(slices, columns).ravel(), np.int32)


def _stacks(window: SlidingWindow, stack: int, scratch: _Scratch, lanes: int) -> Array:
    """Make an ``_OUTPUT`` for each stack. The right edge spills over, so it goes first."""
    *outer, height, width = window.outputs
    tops = np.minimum(np.arange(0, height, stack), height - stack)
    axes = [*map(np.arange, outer), tops, np.arange(0, width, lanes)[::-1]]
    positions = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))
    table = np.empty(len(positions), _OUTPUT)
    table["scratch"] = scratch.origin + positions @ (scratch.strides * (*window.strides[:-1], 1))
    table["column"] = positions @ strides_of(window.outputs)
    return table


class _Stack(NamedTuple):
    """The outputs of a stack, and the window's geometry down the image."""

    outputs: int
    taps: int
    stride: int
    dilation: int


@dataclass(frozen=True)
class WindowKernel:
    """The kernel for one height of window, and one pitch of the rows in scratch memory.

    ``step`` is the bytes between the inputs of neighbouring lanes, if it is a usual one.
    """

    family = "window"

    dtype: str
    step: int | None
    pitch: int
    stack: _Stack
    takes_maximum: bool
    centers: bool
    epilogue: Epilogue

    def write(self, code: Code) -> None:
        first_channel, end_channel, source, images, image_stride, channel_stride = code.arguments(6)
        rows, row_stride, step, zero_point = code.arguments(4)
        plane_columns, row_columns, scratch_size, weights = code.arguments(4)
        copies, copies_size, taps, taps_size, stacks, stacks_size = code.arguments(6)
        finish = Finisher(code, self.epilogue)

        padding = code.constant(code.floats, -math.inf if self.takes_maximum else 0.0)
        for offset in code.range(0, scratch_size, code.target.vector_bytes):
            code.store(padding, code.scratch + offset)
        center = load_lanes(code, self.dtype, zero_point, 0) if self.centers else None
        reader = _Reader(self.dtype, self.step or step, center, rows, row_stride)

        for channel in code.range(first_channel, end_channel):
            own_weights = weights + channel * taps_size * self.stack.taps
            for image in code.range(0, images):
                plane = source + channel * channel_stride + image * image_stride
                for copy in code.range(copies, copies + copies_size, _COPY.itemsize):
                    self._copy(code, reader, plane, copy, padding)
                for stack in code.range(stacks, stacks + stacks_size, _OUTPUT.itemsize):
                    start = code.scratch + code.load_offset(I32, stack)
                    results = self._slide(code, start, padding, taps, taps_size, own_weights)
                    column = image * plane_columns + code.load_offset(I32, stack + 4)
                    for row, result in enumerate(results):
                        finish([result], (channel, column + row_columns * row))

    def _copy(self, code: Code, reader: _Reader, plane: Value, copy: Value, padding: Value) -> None:
        source, scratch, whole_vectors = (code.load_offset(I32, copy + i) for i in (0, 4, 8))
        inside = code.lane_numbers() < code.load(I32, copy + 12).splat()
        size = code.target.vector_bytes
        for row in code.range(0, reader.rows):
            start = plane + source + row * reader.row_stride
            end = code.scratch + scratch + row * self.pitch
            if self.pitch > size:
                for vector in code.range(0, whole_vectors):
                    code.store(reader.load(start, vector), end + vector * size)
            last = inside.select(reader.load(start, whole_vectors), padding)
            code.store(last, end + whole_vectors * size)

    def _slide(
        self, code: Code, start: Value, initial: Value, taps: Value, size: Value, weights: Value
    ) -> list[Value]:
        outputs, height, stride, dilation = self.stack
        results = [Variable(initial) for _ in range(outputs)]
        uses: dict[int, list[tuple[Variable, int]]] = {}
        for (output, result), tap in itertools.product(enumerate(results), range(height)):
            uses.setdefault(output * stride + tap * dilation, []).append((result, tap))
        for column in code.range(0, size, 4):
            top = code.in_register(start + code.load_offset(I32, taps + column))
            for row in sorted(uses):
                vector = code.load(code.floats, top + row * self.pitch)
                for result, tap in uses[row]:
                    if self.takes_maximum:
                        result.value = OPERATIONS["maximum"](result.value, vector)
                    else:
                        weight = code.load(F32, weights + column * height + 4 * tap)
                        result.value += vector * weight.splat()
        return [result.value for result in results]


class _Reader(NamedTuple):
    """How the rows of a plane are read."""

    dtype: str
    step: Value | int
    center: Value | None
    rows: Value
    row_stride: Value

    def load(self, row: Value, vector: Value) -> Value:
        address = row + vector * self.step * row.code.target.lanes
        values = load_lanes(row.code, self.dtype, address, self.step)
        return (values if self.center is None else values - self.center).to(F32)
