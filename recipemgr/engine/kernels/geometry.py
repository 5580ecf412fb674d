"""Where the taps of a convolution or a pool fall.

A stride is taken out by splitting the image into *phases*: with stride 2, the even and the odd
positions. Each tap then reads one phase, at a fixed shift from the output's own position. A *tap*
is one position of the window.

    image     a b c d e f      window of 3, stride 2, padding 1
    phase 0   a c e            tap 1 reads it at shift 0
    phase 1   b d f            tap 2 reads it at shift 0, and tap 0 at shift -1
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from recipemgr.engine.kernels.views import Array, Shape, ceil_div


@dataclass(frozen=True)
class SlidingWindow:
    """A window's geometry, with a number for each spatial axis. ``pads`` precede the image."""

    inputs: Shape
    outputs: Shape
    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: Shape

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def grid(self) -> Shape:
        """The least shape that holds any phase, and the output too."""
        return tuple(map(max, self.extent(np.zeros(len(self.inputs), int)), self.outputs))

    def extent(self, phase: Array) -> Shape:
        """Give the shape of a phase."""
        return tuple(map(ceil_div, np.subtract(self.inputs, phase).tolist(), self.strides))

    def phases(self) -> tuple[Array, Array, Array]:
        """List the phases that are read, and for each tap its phase's number and its shifts."""
        positions = np.indices(self.kernel).reshape(len(self.kernel), -1).T
        shifts, phase = np.divmod(positions * self.dilations - self.pads, self.strides)
        _, firsts, phase_of_tap = np.unique(phase @ strides_of(self.strides), True, True)
        return phase[firsts], phase_of_tap, shifts

    def masks(self) -> tuple[Array, Array]:
        """Mark the places of the grid at which each kind of tap misses the padding.

        This gives a row for each kind, and the kind of each tap.
        """
        inside, kind_of_tap = np.ones((1, 1), bool), np.zeros(1, int)
        for places, (size, _, taps, stride, dilation, pad) in zip(
            self.grid, self._axes(), strict=True
        ):
            starts = np.arange(taps) * dilation - pad
            ends = np.clip(-((starts[:, None] - (0, size)) // stride), 0, places)
            _, firsts, kinds = np.unique(ends @ (places + 1, 1), True, True)
            ends = ends[firsts]
            own = (np.arange(places) >= ends[:, :1]) & (np.arange(places) < ends[:, 1:])
            inside = np.kron(inside, own)
            kind_of_tap = np.add.outer(kind_of_tap * len(own), kinds).ravel()
        return inside, kind_of_tap

    def fields(self) -> tuple[Shape, ...]:
        return self.inputs, self.outputs, self.kernel, self.strides, self.dilations, self.pads

    def _axes(self) -> Iterator[tuple[int, ...]]:
        return zip(*self.fields(), strict=True)

    @property
    def padded_inputs(self) -> Shape:
        """The shape of what the window covers, with its padding."""
        return tuple(
            (outputs - 1) * stride + (taps - 1) * dilation + 1
            for _, outputs, taps, stride, dilation, _ in self._axes()
        )

    @property
    def reads_padding(self) -> bool:
        return any(self.pads) or any(map(operator.gt, self.padded_inputs, self.inputs))

    def taps_inside(self) -> list[Array]:
        """Count, for each output along each axis, the taps that miss the padding."""
        counts = []
        for size, outputs, taps, stride, dilation, pad in self._axes():
            starts = np.arange(outputs) * stride - pad
            first, end = (np.clip(-((starts - edge) // dilation), 0, taps) for edge in (0, size))
            counts.append(end - first)
        return counts

    def with_one_row(self) -> SlidingWindow:
        """Put an axis of size 1 in front."""
        fields = zip((1, 1, 1, 1, 1, 0), self.fields(), strict=True)
        return SlidingWindow(*((first, *rest) for first, rest in fields))


def strides_of(shape: ArrayLike) -> Array:
    """Compute the strides of a contiguous array, in elements."""
    return np.append(np.cumprod(np.asarray(shape)[:0:-1], dtype=int)[::-1], 1)


def grid_offsets(shape: Shape, strides: ArrayLike) -> Array:
    """List the offset of each position of ``shape``, in order."""
    return np.asarray(np.asarray(strides) @ np.indices(shape).reshape(len(shape), -1))
