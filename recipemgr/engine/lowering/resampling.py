"""Changing the spacing of pixels: splitting an image into phases, and nearest upsampling."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from recipemgr.engine.kernels.geometry import SlidingWindow
from recipemgr.engine.kernels.resample import MOST_STRIDE, Rows, resample_work
from recipemgr.engine.kernels.views import LINE, Shape, View, advanced, allocate
from recipemgr.engine.lowering.context import Lowering
from recipemgr.engine.lowering.windows import image_layout


def split_into_phases(
    lowering: Lowering, images: View, window: SlidingWindow, phases: Sequence[Shape]
) -> View:
    """Copy the given phases of the images to the window's grid, each as channels of its own."""
    (batch, channels, *_), layout = images.shape, image_layout(len(images.shape))
    planes = allocate((batch, len(phases) * channels, *window.grid), images.dtype, layout, LINE)
    is_quick = window.strides[-1] <= MOST_STRIDE and images.strides[-1] == images.dtype.itemsize
    together: dict[Shape, list[tuple[int, View, View]]] = {}
    for number, phase in enumerate(phases):
        source = images
        for axis, (start, stride) in enumerate(zip(phase, window.strides, strict=True), start=2):
            source = source.sliced(axis, slice(start, None, stride))
        output = planes.sliced(1, slice(number * channels, (number + 1) * channels))
        if source.size and is_quick:
            together.setdefault(phase[:-1], []).append((phase[-1], source, output))
        elif source.size:
            lowering.write(source, output.cropped(source.shape), layout)
    for members in together.values():  # the phases that lie along the same rows
        starts, (source, *_), outputs = zip(*members, strict=True)
        axes = (0, *range(2, len(images.shape) - 1))
        loops = [Rows(source.shape[a], source.strides[a], planes.strides[a]) for a in axes]
        source = advanced(source, -starts[0] * images.dtype.itemsize)
        _emit(lowering, source, outputs, loops, source.shape[-1], (window.strides[-1], 1, starts))
    return planes


def upsampled(lowering: Lowering, images: View, shape: Shape, repeats: Sequence[int]) -> View:
    """Repeat each pixel a whole number of times along each axis, to fill ``shape``."""
    layout = image_layout(len(shape))
    if images.strides[-1] != images.dtype.itemsize:
        images = lowering.copy(images, layout)
    output, loops = allocate(shape, images.dtype, layout, LINE), []
    for axis in (0, *range(2, len(shape) - 1)):
        step = output.strides[axis]
        loops.append(Rows(images.shape[axis], images.strides[axis], step * repeats[axis]))
        loops.append(Rows(repeats[axis], 0, step))
    _emit(lowering, images, [output], loops, shape[-1], (1, repeats[-1], [0]))
    return output


def copy_planes(lowering: Lowering, copies: Sequence[tuple[View, View]]) -> None:
    """Copy single images to outputs with no gaps in a plane. Each may spill a line, in turn."""
    works = []
    threads = lowering.threads_for(sum(image.size for image, _ in copies))
    for image, output in copies:
        layout = image_layout(len(image.shape))
        if not (matrix := image.matrix(layout)) or not matrix.strides[1]:
            image = lowering.copy(image, layout)
        width, spacing = image.size // image.shape[1], (1, 1, [0])
        works.append(resample_work(image, [output], [], width, spacing, threads, lowering.target))
    work = [list(itertools.chain(*parts)) for parts in zip(*works, strict=True)]
    lowering.emit(work)


def _emit(
    lowering: Lowering,
    images: View,
    outputs: Sequence[View],
    loops: Sequence[Rows],
    width: int,
    spacing: tuple[int, int, Sequence[int]],
) -> None:
    threads = lowering.threads_for(
        math.prod(loop.count for loop in loops) * images.shape[1] * width
    )
    work = resample_work(images, outputs, loops, width, spacing, threads, lowering.target)
    lowering.emit(work)
