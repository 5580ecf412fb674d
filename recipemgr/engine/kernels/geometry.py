"""Where the taps of a convolution or a pool fall.

A stride is taken out by splitting the image into *phases*: with stride 2, the even and the odd
positions. Each tap then reads one phase, at a fixed shift from the output's own position. A *tap*
is one position of the window.

    image     a b c d e f      window of 3, stride 2, padding 1
    phase 0   a c e            tap 1 reads it at shift 0
    phase 1   b d f            tap 2 reads it at shift 0, and tap 0 at shift -1
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from recipemgr.engine.kernels.sizes import larger, smaller, typical
from recipemgr.engine.kernels.views import Array, Shape, ceil_div, offset_of

Box = tuple[tuple[int, int], ...]
"""The first place and the end, along each axis."""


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

    @functools.cached_property
    def grid(self) -> Shape:
        """The least shape that holds any phase, and the output too."""
        return tuple(map(larger, map(ceil_div, self.inputs, self.strides), self.outputs))

    def phases(self) -> tuple[list[Shape], list[int], list[Shape]]:
        """List the phases that are read, and for each tap its phase's number and its shifts."""
        by_axis = (
            [divmod(tap * dilation - pad, stride) for tap in range(taps)]
            for _, _, taps, stride, dilation, pad in self._axes()
        )
        shifts, own = zip(
            *(zip(*tap, strict=True) for tap in itertools.product(*by_axis)), strict=True
        )
        numbers = {phase: number for number, phase in enumerate(sorted(set(own)))}
        return list(numbers), [numbers[phase] for phase in own], list(shifts)

    def boxes(self) -> list[Box]:
        """Give for each tap the places of the grid at which it misses the padding."""
        by_axis = (
            [
                (max(ceil_div(-start, stride), 0), smaller(ceil_div(size - start, stride), places))
                for start in range(-pad, taps * dilation - pad, dilation)
            ]
            for places, (size, _, taps, stride, dilation, pad) in zip(
                self.grid, self._axes(), strict=True
            )
        )
        return list(itertools.product(*by_axis))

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
        pairs = zip(self.padded_inputs, self.inputs, strict=True)
        return any(self.pads) or any(typical(a) > typical(b) or a > b for a, b in pairs)

    @property
    def may_miss_image(self) -> bool:
        """Whether some output reads nothing but padding."""
        if max(self.dilations) > 1:
            return not all(counts.all() for counts in self.taps_inside())
        return any(
            pad >= taps or (outputs - 1) * stride - pad >= size
            for size, outputs, taps, stride, _, pad in self._axes()
        )

    def taps_inside(self) -> list[Array]:
        """Count, for each output along each axis, the taps that miss the padding."""
        counts = []
        for size, outputs, taps, stride, dilation, pad in self._axes():
            starts = np.arange(int(outputs)) * stride - pad
            first, end = (np.clip(-((starts - edge) // dilation), 0, taps) for edge in (0, size))
            counts.append(end - first)
        return counts

    def with_one_row(self) -> SlidingWindow:
        """Put an axis of size 1 in front."""
        fields = zip((1, 1, 1, 1, 1, 0), self.fields(), strict=True)
        return SlidingWindow(*((first, *rest) for first, rest in fields))


def grid_offsets(shape: Shape, strides: Sequence[int]) -> list[int]:
    """List the offset of each position of ``shape``, in order."""
    return [offset_of(position, strides) for position in itertools.product(*map(range, shape))]
