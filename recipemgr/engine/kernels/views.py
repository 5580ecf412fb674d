"""Tensors as the kernels see them: strided views of buffers that have no address yet.

A kernel writes a *matrix*: some of the tensor's axes, usually the channels, number its rows, and
the others run along a row. Vectors lie along rows, so they hold neighbouring pixels or tokens.

    channel 0   [ image 0: pixel 0, 1, 2 ... | image 1: pixel 0, 1, 2 ... ] spill
    channel 1   [ image 0: pixel 0, 1, 2 ... | image 1: pixel 0, 1, 2 ... ] spill

The *spill* is room for the part of a row's last vector that lies past its end.
"""

from __future__ import annotations

import dataclasses
import hashlib
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

LINE = 64  # bytes of a cache line, and of the widest vector
SPILL = 16  # kernels write whole vectors, so up to this many elements past a row's end
OVERREAD = 1024  # the bytes that any kernel may read past the end of a view


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def aligned_bytes(size: int) -> Array:
    raw = np.zeros(size + LINE, np.uint8)
    start = -raw.ctypes.data % LINE
    return raw[start : start + size]


@dataclass(eq=False)
class Buffer:
    """Bytes in a plan's arena or, if it has ``data``, a constant."""

    size: int
    data: Array | None = None


class Layout(NamedTuple):
    """Which axes number the rows of a matrix, and which its columns, each outermost first."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]


@dataclass(frozen=True)
class View:
    """A strided tensor in a buffer. As in numpy, the strides and the offset count bytes."""

    buffer: Buffer
    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def transposed(self, axes: Sequence[int]) -> View:
        return self._with([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def sliced(self, axis: int, part: slice) -> View:
        kept = range(self.shape[axis])[part]
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(kept), strides[axis] * (kept.step if kept[1:] else 1)
        return self._with(shape, strides, kept.start * self.strides[axis])

    def cropped(self, shape: Shape) -> View:
        """Keep only the first so many elements along each axis."""
        return self._with(shape, self.strides)

    def first(self) -> View:
        """Take the first element, as a scalar."""
        return self._with((), ())

    def broadcast(self, shape: Shape) -> View:
        if np.broadcast_shapes(self.shape, shape) != shape:
            raise ValueError(f"{self.shape} does not broadcast to {shape}")
        strides = [0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True)]
        return self._with(shape, [0] * (len(shape) - len(strides)) + strides)

    def reshaped(self, shape: Shape) -> View | None:
        """Give the view another shape, or return None if the elements would have to move."""
        if math.prod(shape) != self.size:
            raise ValueError(f"{self.shape} does not reshape to {shape}")
        old = [(n, s) for n, s in zip(self.shape, self.strides, strict=True) if n != 1]
        strides: list[int] = []
        left, stride = 1, 0  # what remains of the evenly spaced run that is being divided
        for size in reversed(shape):
            while left % size:
                length, step = old.pop()
                if left == 1:
                    stride = step
                elif step != stride * left:
                    return None
                left *= length
            strides.insert(0, stride)
            left, stride = left // size, stride * size
        return self._with(shape, strides)

    def matrix(self, layout: Layout) -> View | None:
        """See this as rows and columns, if the columns are adjacent or all the same element."""
        shape = tuple(math.prod(self.shape[axis] for axis in axes) for axes in layout)
        matrix = self.transposed(layout.rows + layout.columns).reshaped(shape)
        if matrix is None or shape[1] == 1:
            return matrix and matrix.broadcast(shape)
        return matrix if matrix.strides[1] in (0, self.dtype.itemsize) else None

    def layout(self) -> Layout:
        """Find the order of the axes in memory. The longest gapless run is the columns."""
        rows = sorted(range(len(self.shape)), key=lambda a: (self.shape[a] > 1, -self.strides[a]))
        columns: list[int] = []
        run = self.dtype.itemsize
        while rows and self.shape[rows[-1]] > 1 and self.strides[rows[-1]] == run:
            run *= self.shape[rows[-1]]
            columns.insert(0, rows.pop())
        return Layout(tuple(rows), tuple(columns))

    def _with(self, shape: Sequence[int], strides: Sequence[int], moved: int = 0) -> View:
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + moved)


def allocate(shape: Shape, dtype: DTypeLike, layout: Layout | None = None, spill: int = 0) -> View:
    """Make a matrix in the arena. With no layout it is one row, in the order of a C array.

    Its rows have room for the usual spill, or for ``spill`` bytes if that is more.
    """
    dtype = np.dtype(dtype)
    layout = layout or Layout((), tuple(range(len(shape))))
    strides, size = [0] * len(shape), dtype.itemsize
    for axis in reversed(layout.columns):
        strides[axis], size = size, size * shape[axis]
    # With an odd number of lines, rows do not compete for the same sets of the cache.
    size = LINE * (ceil_div(size + max(SPILL * dtype.itemsize, spill), LINE) | 1)
    for axis in reversed(layout.rows):
        strides[axis], size = size, size * shape[axis]
    return View(Buffer(size), dtype, shape, tuple(strides))


# The plans for different shapes have mostly the same biases and tables, so they share them.
_CONSTANTS: weakref.WeakValueDictionary[bytes, Buffer] = weakref.WeakValueDictionary()
_WORTH_COMPARING = 2**18  # bytes. Larger ones are weights, which their layers share already.


def constant(array: Array, order: Sequence[int] | None = None) -> View:
    """Copy an array to memory that is safe to read, with its axes lying in the given order."""
    order = range(array.ndim) if order is None else order
    data = aligned_bytes(array.nbytes + OVERREAD)
    copy = data[: array.nbytes].view(array.dtype).reshape([array.shape[axis] for axis in order])
    copy[...] = array.transpose(order)
    buffer = Buffer(data.nbytes, data)
    if array.nbytes <= _WORTH_COMPARING:
        buffer = _CONSTANTS.setdefault(hashlib.sha256(data.data).digest(), buffer)
    view = View(buffer, array.dtype, copy.shape, copy.strides)
    return view.transposed(np.argsort(order).tolist())


def advanced(view: View, by: int) -> View:
    return dataclasses.replace(view, offset=view.offset + by)
