"""A window that slides over each channel alone: depthwise convolutions and pools.

    for each plane:                      # one channel of one image
        copy it to scratch memory as floats, with its padding, and with strides taken out
        for a few vectors of outputs at a time:
            for each tap: results += weight * scratch[vector + tap]

All geometry is in tables, so one kernel serves any rank, size, padding and dilation. Sums of
products of bytes are exact in float32 for the windows that come here.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recipemgr.engine.kernels.code import F32, I32, Code, Value, Variable
from recipemgr.engine.kernels.formulas import Epilogue, Finisher, Work, load_lanes
from recipemgr.engine.kernels.geometry import Window, grid_offsets
from recipemgr.engine.kernels.jit import Argument, Call
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Array, View, ceil_div, constant, round_up

MOST_INTEGER_TAPS = 2**24 // (255 * 255)

_GROUP = 7  # output vectors at a time: enough to hide latency, and it divides the usual sizes
_COPY = np.dtype([("source", "i4"), ("scratch", "i4"), ("lanes", "i4")])
_OUTPUT = np.dtype([("scratch", "i4"), ("column", "i4")])


class Planes(NamedTuple):
    """What a window slides over.

    Attributes:
        images: Indexed by image, channel, and then the window's axes.
        zero_point: One element, which is taken off integers as they are copied.
        weights: By channel and tap. With None the window takes the maximum.
    """

    images: View
    zero_point: View | None
    weights: View | None


class _Tables(NamedTuple):
    copies: Array
    taps: Array
    outputs: Array
    scratch: int


def window_work(
    planes: Planes,
    window: Window,
    epilogue: tuple[Epilogue, list[Argument]],
    threads: int,
    target: Target,
) -> Work:
    """The output's rows are the channels. Threads take a run of them each."""
    images = planes.images
    tables = _tables(window, images.strides[2:], target.lanes)
    step = window.strides[-1] * images.strides[-1]
    group = min(_GROUP, len(tables.outputs))
    outputs = np.append(tables.outputs, tables.outputs[-1:].repeat(-len(tables.outputs) % group))
    kernel = WindowKernel(
        images.dtype.name,
        step if step <= 2 * images.dtype.itemsize else None,
        group,
        takes_maximum=planes.weights is None,
        centers=planes.zero_point is not None,
        epilogue=epilogue[0],
    )
    shared: list[Argument] = [images, images.shape[0], *images.strides[:2], step]
    shared += [math.prod(window.outputs), tables.scratch]
    shared += [planes.zero_point or images, planes.weights or images]
    for table in (tables.copies, tables.taps, outputs):
        shared += [constant(table), table.nbytes]
    edges = [images.shape[1] * part // threads for part in range(threads + 1)]
    reach = step * target.lanes
    return [
        [Call(kernel, [*edges[part : part + 2], *shared, *epilogue[1]], tables.scratch, reach)]
        for part in range(threads)
    ]


def _tables(window: Window, source_strides: tuple[int, ...], lanes: int) -> _Tables:
    """Scratch memory has a padded plane for each phase. Its rows start on whole vectors."""
    phases, phase_of_tap, shifts = window.phases()
    before = np.maximum(0, -shifts.min(axis=0))
    ends = np.maximum(window.grid, window.outputs + shifts.max(axis=0))
    sizes = before + ends
    # The padding to the right of a row is also the padding to the left of the next.
    sizes[-1] = round_up(max(before[-1] + window.grid[-1], ends[-1]), lanes)
    before[-1] = round_up(before[-1], lanes)
    strides = 4 * np.append(np.cumprod(sizes[:0:-1])[::-1], 1)
    plane = round_up(int(4 * sizes.prod()), 64)
    origin = int(before @ strides)

    copies = []
    for number, phase in enumerate(phases):
        extent = window.extent(phase)
        steps = np.multiply(window.strides, source_strides)
        table = np.empty(math.prod(extent[:-1]) * ceil_div(extent[-1], lanes), _COPY)
        table["source"] = phase @ source_strides + grid_offsets(extent, steps, lanes)
        table["scratch"] = number * plane + origin + grid_offsets(extent, strides, lanes)
        table["lanes"] = extent[-1] - grid_offsets(extent, np.eye(len(extent))[-1], lanes)
        copies.append(table)

    outputs = np.empty(
        math.prod(window.outputs[:-1]) * ceil_div(window.outputs[-1], lanes), _OUTPUT
    )
    outputs["scratch"] = origin + grid_offsets(window.outputs, strides, lanes)
    columns = np.append(np.cumprod(window.outputs[:0:-1])[::-1], 1)
    outputs["column"] = grid_offsets(window.outputs, columns, lanes)
    taps = (phase_of_tap * plane + shifts @ strides).astype(np.int32)
    scratch = round_up(len(phases) * plane + 4 * int(before[-1] + 2 * lanes), 64)
    return _Tables(np.concatenate(copies), taps, outputs, scratch)


@dataclass(frozen=True)
class WindowKernel:
    """``step`` is the bytes between the inputs of neighbouring lanes, if it is a usual one."""

    family = "window"

    dtype: str
    step: int | None
    group: int
    takes_maximum: bool
    centers: bool
    epilogue: Epilogue

    def write(self, code: Code) -> None:
        first_channel, end_channel, source, images, image_stride, channel_stride = code.arguments(6)
        step, plane_columns, scratch_size, zero_point, weights = code.arguments(5)
        copies, copies_size, taps, taps_size, outputs, outputs_size = code.arguments(6)
        finish = Finisher(code, self.epilogue)

        padding = code.constant(code.floats, -math.inf if self.takes_maximum else 0.0)
        for address in code.range(
            code.scratch, code.scratch + scratch_size, code.target.vector_bytes
        ):
            code.store(padding, address)
        center = load_lanes(code, self.dtype, zero_point, 0) if self.centers else None

        for channel in code.range(first_channel, end_channel):
            for image in code.range(0, images):
                plane = source + channel * channel_stride + image * image_stride
                for copy in code.range(copies, copies + copies_size, _COPY.itemsize):
                    start, end = (code.load_offset(I32, copy + i) for i in (0, 4))
                    vector = load_lanes(code, self.dtype, plane + start, self.step or step)
                    vector = (vector if center is None else vector - center).to(F32)
                    inside = code.lane_numbers() < code.load(I32, copy + 8).splat()
                    code.store(inside.select(vector, padding), code.scratch + end)

                size = _OUTPUT.itemsize
                for group in code.range(outputs, outputs + outputs_size, self.group * size):
                    members = [group + number * size for number in range(self.group)]
                    starts = [code.load_offset(I32, member) for member in members]
                    own_weights = weights + channel * taps_size
                    results = self._slide(code, starts, padding, taps, taps_size, own_weights)
                    for member, result in zip(members, results, strict=True):
                        column = image * plane_columns + code.load_offset(I32, member + 4)
                        finish([result], (channel, column))

    def _slide(
        self,
        code: Code,
        starts: list[Value],
        initial: Value,
        taps: Value,
        taps_size: Value,
        weights: Value,
    ) -> list[Value]:
        results = [Variable(initial) for _ in starts]
        for tap in code.range(0, taps_size, 4):
            shifted = code.in_register(code.scratch + code.load_offset(I32, taps + tap))
            for start, result in zip(starts, results, strict=True):
                vector = code.load(code.floats, shifted + start)
                if self.takes_maximum:
                    result.value = result.value.at_least(vector)
                else:
                    result.value += vector * code.load(F32, weights + tap).splat()
        return [result.value for result in results]
