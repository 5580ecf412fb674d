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
        phases, phase_of_tap = np.unique(phase, axis=0, return_inverse=True)
        return phases, phase_of_tap.ravel(), shifts

    def inside(self, shape: Shape) -> Array:
        """Tell, by tap and by position of an output of ``shape``, whether it misses the padding."""
        inside = np.ones((1, 1), bool)
        for axis, size in enumerate(shape):
            taps = np.arange(self.kernel[axis]) * self.dilations[axis] - self.pads[axis]
            reads = taps[:, None] + np.arange(size) * self.strides[axis]
            inside = np.kron(inside, (reads >= 0) & (reads < self.inputs[axis]))
        return inside


def strides_of(shape: ArrayLike) -> Array:
    """Compute the strides of a contiguous array, in elements."""
    return np.append(np.cumprod(np.asarray(shape)[:0:-1], dtype=int)[::-1], 1)


def grid_offsets(shape: Shape, strides: ArrayLike) -> Array:
    """List the offset of each position of ``shape``, in order."""
    return np.asarray(np.asarray(strides) @ np.indices(shape).reshape(len(shape), -1))
