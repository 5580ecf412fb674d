"""Changing the spacing of pixels: splitting an image into phases, and nearest upsampling."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from recipemgr.engine.kernels.geometry import SlidingWindow, grid_offsets
from recipemgr.engine.kernels.resample import MOST_STRIDE, resample_work
from recipemgr.engine.kernels.views import LINE, Array, Shape, View, allocate
from recipemgr.engine.lowering.context import KernelStep, Lowering
from recipemgr.engine.lowering.windows import image_layout


def split_into_phases(
    lowering: Lowering, images: View, window: SlidingWindow, phases: Array
) -> View:
    """Copy the given phases of the images to the window's grid, each as channels of its own."""
    (batch, channels, *_), layout = images.shape, image_layout(len(images.shape))
    planes = allocate((batch, len(phases) * channels, *window.grid), images.dtype, layout, LINE)
    is_quick = window.strides[-1] <= MOST_STRIDE and images.strides[-1] == images.dtype.itemsize
    together: dict[Shape, list[tuple[int, View, View]]] = {}
    for number, phase in enumerate(phases.tolist()):
        source = images
        for axis, (start, stride) in enumerate(zip(phase, window.strides, strict=True), start=2):
            source = source.sliced(axis, slice(start, None, stride))
        output = planes.sliced(1, slice(number * channels, (number + 1) * channels))
        if source.size and is_quick:
            together.setdefault(tuple(phase[:-1]), []).append((phase[-1], source, output))
        elif source.size:
            lowering.write(source, output.cropped(source.shape), layout)
    for members in together.values():  # the phases that lie along the same rows
        starts, (source, *_), outputs = zip(*members, strict=True)
        rows = _row_offsets(source.shape, source), _row_offsets(source.shape, planes)
        rows = rows[0] - starts[0] * images.dtype.itemsize, rows[1]
        _emit(lowering, source, outputs, rows, source.shape[-1], (window.strides[-1], 1, starts))
    return planes


def upsampled(lowering: Lowering, images: View, shape: Shape) -> View:
    """Repeat each pixel a whole number of times along each axis, to fill ``shape``."""
    layout = image_layout(len(shape))
    if images.strides[-1] != images.dtype.itemsize:
        images = lowering.copy(images, layout)
    output = allocate(shape, images.dtype, layout, LINE)
    repeats = np.floor_divide(shape, images.shape)
    places = np.indices((shape[0], 1, *shape[2:-1], 1)).reshape(len(shape), -1)
    rows = images.strides @ (places // repeats[:, None]), output.strides @ places
    _emit(lowering, images, [output], rows, shape[-1], (1, int(repeats[-1]), [0]))
    return output


def copy_planes(lowering: Lowering, copies: Sequence[tuple[View, View]]) -> None:
    """Copy single images to outputs with no gaps in a plane. Each may spill a line, in turn."""
    works, start = [], np.zeros(1, int)
    threads = lowering.threads_for(sum(image.size for image, _ in copies))
    for image, output in copies:
        layout = image_layout(len(image.shape))
        if not (matrix := image.matrix(layout)) or not matrix.strides[1]:
            image = lowering.copy(image, layout)
        width, spacing = image.size // image.shape[1], (1, 1, [0])
        works.append(
            resample_work(image, [output], (start, start), width, spacing, threads, lowering.target)
        )
    work = [list(itertools.chain(*parts)) for parts in zip(*works, strict=True)]
    lowering.segment.steps.append(KernelStep(lowering.segment.nodes[-1], work))


def _row_offsets(shape: Shape, view: View) -> Array:
    return grid_offsets((shape[0], 1, *shape[2:-1], 1), view.strides)


def _emit(
    lowering: Lowering,
    images: View,
    outputs: Sequence[View],
    rows: tuple[Array, Array],
    width: int,
    spacing: tuple[int, int, Sequence[int]],
) -> None:
    threads = lowering.threads_for(len(rows[0]) * images.shape[1] * width)
    work = resample_work(images, outputs, rows, width, spacing, threads, lowering.target)
    lowering.segment.steps.append(KernelStep(lowering.segment.nodes[-1], work))
