"""A window that slides over each channel alone: depthwise convolutions and pools.

    for each plane:                      # one channel of one image
        copy it to scratch memory as floats, with its padding, and split into phases along x
        for each stack of output vectors, one above the other:
            for each column of taps:
                load each input vector once, for all the outputs and taps that use it

The other geometry is in lists, so that any rank, padding and dilation will do. Sums of products
of bytes are exact in float32 for the windows that come here.
"""

from __future__ import annotations

import itertools
import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recipemgr.engine.kernels.code import F32, I32, Code, Value, Variable
from recipemgr.engine.kernels.epilogue import Epilogue, Finisher
from recipemgr.engine.kernels.formulas import Work, load_lanes
from recipemgr.engine.kernels.functions import OPERATIONS
from recipemgr.engine.kernels.geometry import SlidingWindow, grid_offsets
from recipemgr.engine.kernels.jit import Argument, KernelCall, listed
from recipemgr.engine.kernels.sizes import is_symbolic, larger, typical
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import (
    Array,
    Shape,
    View,
    ceil_div,
    constant,
    offset_of,
    round_up,
    strides_of,
)

MOST_INTEGER_TAPS = 2**24 // (255 * 255)

_STACK = 8  # output vectors at a time, at most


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

    strides: Shape
    plane: int
    origin: int
    size: int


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
    *outer, height, width = window.outputs
    stack, pitch = _stack_of(height), scratch.strides[-2]
    step = window.strides[-1] * strides[-1]
    kernel = WindowKernel(
        images.dtype.name,
        None if is_symbolic(step) or step > 2 * images.dtype.itemsize else step,
        None if is_symbolic(pitch, height) else pitch,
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
    shared += [height, width, pitch, scratch.size, weights]
    steps = [a * b for a, b in zip(scratch.strides[:-2], window.strides[:-2], strict=True)]
    shared += listed([scratch.origin + offset for offset in grid_offsets(tuple(outer), steps)])
    shared += listed(_copies(window, across, strides, scratch, target.lanes))
    shared += listed(_tap_columns(window, across, scratch))
    edges = [images.shape[1] * part // threads for part in range(threads + 1)]
    reach = step * target.lanes
    return [
        [KernelCall(kernel, [*edges[part : part + 2], *shared, *epilogue[1]], scratch.size, reach)]
        for part in range(threads)
    ]


def _last_axis(window: SlidingWindow) -> SlidingWindow:
    return SlidingWindow(*(field[-1:] for field in window.fields()))


def _stack_of(height: int) -> int:
    return ceil_div(typical(height), ceil_div(typical(height), _STACK))


def _scratch(window: SlidingWindow, across: SlidingWindow, lanes: int) -> _Scratch:
    phases, _, shifts = across.phases()
    reads, height = list(window.padded_inputs), window.outputs[-2]
    reads[-2] += larger(_stack_of(height) - height, 0) * window.strides[-2]
    sizes = [larger(a, b + c) for a, b, c in zip(reads, window.pads, window.inputs, strict=True)]
    # The padding to the right of a row is also the padding to the left of the next.
    left = max(0, -min(shifts)[0])
    sizes[-1] = round_up(larger(left + across.grid[0], across.outputs[0] + max(shifts)[0]), lanes)
    plane, origin = 4 * math.prod(sizes), 4 * round_up(left, lanes)
    size = round_up(origin + len(phases) * plane + 4 * lanes, 64)
    return _Scratch(strides_of(sizes, 4), plane, origin, size)


def _copies(
    window: SlidingWindow, across: SlidingWindow, strides: Shape, scratch: _Scratch, lanes: int
) -> list[int]:
    """List each phase of each 2D slice: its offsets, its whole vectors, and its other pixels."""
    slices, copies = (*window.inputs[:-2], 1, 1), []
    first_pixel = scratch.origin + offset_of(window.pads[:-1], scratch.strides[:-1])
    offsets = [
        *zip(*(grid_offsets(slices, own) for own in (strides, scratch.strides)), strict=True)
    ]
    for number, (phase,) in enumerate(across.phases()[0]):
        width = ceil_div(across.inputs[0] - phase, across.strides[0])
        whole = larger(width - 1, 0) // lanes
        for source, place in offsets:
            copies += [phase * strides[-1] + source, number * scratch.plane + first_pixel + place]
            copies += [whole, width - lanes * whole]
    return copies


def _tap_columns(window: SlidingWindow, across: SlidingWindow, scratch: _Scratch) -> list[int]:
    _, phase_of_tap, shifts = across.phases()
    steps = [a * b for a, b in zip(scratch.strides, window.dilations, strict=True)]
    return [
        start + phase * scratch.plane + 4 * shift
        for start in grid_offsets((*window.kernel[:-2], 1, 1), steps)
        for phase, (shift,) in zip(phase_of_tap, shifts, strict=True)
    ]


class _Stack(NamedTuple):
    """The outputs of a stack, and the window's geometry down the image."""

    outputs: int
    taps: int
    stride: int
    dilation: int


@dataclass(frozen=True)
class WindowKernel:
    """The kernel for one height of window, and one pitch of the rows in scratch memory.

    ``step`` is the bytes between the inputs of neighbouring lanes, if it is a usual one. With no
    ``pitch`` the plane has a symbolic size, and may be lower than a stack.
    """

    family = "window"

    dtype: str
    step: int | None
    pitch: int | None
    stack: _Stack
    takes_maximum: bool
    centers: bool
    epilogue: Epilogue

    def write(self, code: Code) -> None:
        first_channel, end_channel, source, images, image_stride, channel_stride = code.arguments(6)
        rows, row_stride, step, zero_point = code.arguments(4)
        height, width, pitch, scratch_size, weights = code.arguments(5)
        slices, copies, taps = code.listed(), code.listed(), code.listed()
        pitch, lanes = pitch.like(self.pitch or pitch), code.target.lanes
        finish = Finisher(code, self.epilogue)

        padding = code.constant(code.floats, -math.inf if self.takes_maximum else 0.0)
        for offset in code.range(0, scratch_size, code.target.vector_bytes):
            code.store(padding, code.scratch + offset)
        center = load_lanes(code, self.dtype, zero_point, 0) if self.centers else None
        reader = _Reader(self.dtype, self.step or step, center, rows, row_stride)

        def slide_over(start: Value, channel: Value, first: Value) -> None:
            """Do one slice, whose outputs begin at the column ``first``."""
            own = weights + channel * ((taps[1] - taps[0]) >> 1) * self.stack.taps
            last = (width - 1) & -lanes
            for wanted in code.range(0, height, self.stack.outputs, is_never_empty=True):
                top = wanted.at_most(height - self.stack.outputs).at_least(0)
                # The right edge spills over, so it goes first.
                for done in code.range(0, width, lanes, is_never_empty=True):
                    corner = start + top * self.stack.stride * pitch + (last - done) * 4
                    results = self._slide(code, corner, pitch, padding, taps, own)
                    for row, result in enumerate(results):
                        with nullcontext() if self.pitch else code.when(height > row):
                            finish([result], (channel, first + (top + row) * width + last - done))

        for channel in code.range(first_channel, end_channel):
            column = Variable(width.like(0))
            for image in code.range(0, images):
                plane = source + channel * channel_stride + image * image_stride
                for copy in code.range(*copies, 32):
                    self._copy(code, reader, plane, copy, pitch, padding)
                for entry in code.range(*slices, 8):
                    slide_over(code.scratch + code.entries(entry, 1)[0], channel, column.value)
                    column.value += height * width

    def _copy(
        self, code: Code, reader: _Reader, plane: Value, copy: Value, pitch: Value, padding: Value
    ) -> None:
        source, scratch, whole_vectors, rest = code.entries(copy, 4)
        inside = code.lane_numbers() < rest.to(I32).splat()
        size = code.target.vector_bytes
        for row in code.range(0, reader.rows):
            start = plane + source + row * reader.row_stride
            end = code.scratch + scratch + row * pitch
            if self.pitch != size:
                for vector in code.range(0, whole_vectors):
                    code.store(reader.load(start, vector), end + vector * size)
            last = inside.select(reader.load(start, whole_vectors), padding)
            code.store(last, end + whole_vectors * size)

    def _slide(
        self,
        code: Code,
        start: Value,
        pitch: Value,
        initial: Value,
        taps: tuple[Value, Value],
        weights: Value,
    ) -> list[Value]:
        outputs, height, stride, dilation = self.stack
        results = [Variable(initial) for _ in range(outputs)]
        uses: dict[int, list[tuple[Variable, int]]] = {}
        for (output, result), tap in itertools.product(enumerate(results), range(height)):
            uses.setdefault(output * stride + tap * dilation, []).append((result, tap))
        for column in code.range(0, (taps[1] - taps[0]) >> 1, 4):
            top = code.in_register(start + code.entries(taps[0] + column * 2, 1)[0])
            for row in sorted(uses):
                vector = code.load(code.floats, top + pitch * row)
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
