"""Tensors as the kernels see them: strided views of buffers that have no address yet.

A kernel writes a *matrix*: some of the tensor's axes, usually the channels, number its rows, and
the others run along a row. Vectors lie along rows, so they hold neighbouring pixels or tokens.

    channel 0   [ image 0: pixel 0, 1, 2 ... | image 1: pixel 0, 1, 2 ... ] spill
    channel 1   [ image 0: pixel 0, 1, 2 ... | image 1: pixel 0, 1, 2 ... ] spill

The *spill* is room for the part of a row's last vector that lies past its end.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from recipemgr.engine.kernels.sizes import Size, exact_quotient, is_symbolic, typical

Array = NDArray[Any]
Shape = tuple[int, ...]

LINE = 64  # bytes of a cache line, and of the widest vector
SPILL = 16  # kernels write whole vectors, so up to this many elements past a row's end
SYMBOLIC_SPILL = 64  # on a row of unknown length they write whole tiles
OVERREAD = 1024  # the bytes that any kernel may read past the end of a view


def ceil_div(number: int, divisor: int) -> int:
    return (number + (divisor - 1)) // divisor


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def odd_lines(size: int) -> int:
    """Round bytes up to an odd number of lines, so that rows use all sets of a cache."""
    return LINE * (ceil_div(size, LINE) // 2 * 2 + 1)


def strides_of(shape: Sequence[int], unit: int = 1) -> Shape:
    """Compute the strides of a contiguous array whose elements take ``unit`` each."""
    return tuple(unit * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def offset_of(position: Sequence[int], strides: Sequence[int]) -> int:
    return sum(index * stride for index, stride in zip(position, strides, strict=True))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Broadcast as numpy does. A symbolic size fits only itself and 1."""
    if len(distinct := set(shapes) - {()}) < 2:
        return distinct.pop() if distinct else ()
    axes = [
        set(sizes) - {1} for sizes in itertools.zip_longest(*map(reversed, distinct), fillvalue=1)
    ]
    if max(map(len, axes)) > 1:
        raise ValueError(f"{shapes} do not broadcast")
    return tuple(sizes.pop() if sizes else 1 for sizes in reversed(axes))


def slice_of(size: int, part: slice) -> tuple[int, int]:
    """Give the first position and the length of a slice that steps forwards."""
    ends = (part.start or 0, size if part.stop is None else part.stop)
    start, stop = (min(max(end + size, 0) if end < 0 else end, size) for end in ends)
    return start, max(ceil_div(stop - start, part.step or 1), 0)


def aligned_bytes(size: int) -> Array:
    raw = np.zeros(size + LINE, np.uint8)
    start = -raw.ctypes.data % LINE
    return raw[start : start + size]


@dataclass(eq=False)
class Buffer:
    """Bytes in a plan's arena or, if it has ``data``, a constant."""

    size: int
    data: Array | None = None

    @functools.cached_property
    def address(self) -> int:
        assert self.data is not None
        return self.data.ctypes.data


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
        shape, strides = list(self.shape), list(self.strides)
        start, shape[axis] = slice_of(shape[axis], part)
        strides[axis] *= 1 if shape[axis] in (0, 1) else part.step or 1
        return self._with(shape, strides, start * self.strides[axis])

    def cropped(self, shape: Shape) -> View:
        """Keep only the first so many elements along each axis."""
        return self._with(shape, self.strides)

    def first(self) -> View:
        """Take the first element, as a scalar."""
        return self._with((), ())

    def broadcast(self, shape: Shape) -> View:
        if broadcast_shapes(self.shape, shape) != shape:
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
            while exact_quotient(left, size) is None:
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
        keys = [(n != 1, -typical(s)) for n, s in zip(self.shape, self.strides, strict=True)]
        rows = sorted(range(len(keys)), key=keys.__getitem__)
        columns: list[int] = []
        run = self.dtype.itemsize
        while rows and self.shape[rows[-1]] != 1 and self.strides[rows[-1]] == run:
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
    elements = SYMBOLIC_SPILL if is_symbolic(size) else SPILL
    size = odd_lines(size + max(elements * dtype.itemsize, spill))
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


def computed(
    make: Callable[..., Array], fixed: tuple[Any, ...], sizes: Shape, shape: Shape, dtype: DTypeLike
) -> View:
    """Make the constant ``make(*fixed, *sizes)``. With symbolic sizes, each new shape does so."""
    dtype = np.dtype(dtype)
    if symbolic := [size for size in sizes if isinstance(size, Size)]:
        buffer = Buffer(0, np.empty(0))
        buffer.address = symbolic[0].symbols.address(_table, (make, dtype, *fixed), *sizes)
    else:
        buffer = _table(make, dtype, *fixed, *sizes)
    return View(buffer, dtype, shape, strides_of(shape, dtype.itemsize))


def _table(make: Callable[..., Array], dtype: DTypeLike, *arguments: Any) -> Buffer:
    return constant(np.asarray(make(*arguments), dtype)).buffer


def advanced(view: View, by: int) -> View:
    return dataclasses.replace(view, offset=view.offset + by)
