"""Writing the masks with which a convolution's panel puts the padding in.

A mask has a byte for each place of a grid. It is all ones in the *box* of places at which a tap
misses the padding, and 0 around that:

    0 1 1 1
    0 1 1 1        for the tap at the bottom left of a 3x3 window
    0 0 0 0
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from recipemgr.engine.kernels.code import I8, Code, Value, Variable
from recipemgr.engine.kernels.formulas import Work
from recipemgr.engine.kernels.geometry import Box
from recipemgr.engine.kernels.jit import Argument, KernelCall, listed
from recipemgr.engine.kernels.views import View


def masks_work(masks: View, boxes: Sequence[Box]) -> Work:
    """Write a mask for each box. ``masks`` has the axes box, image and those of the grid."""
    ends = [end for box in boxes for pair in box for end in pair]
    arguments: list[Argument] = [masks, masks.strides[0], *masks.shape[1:], *listed(ends)]
    return [[KernelCall(MasksKernel(len(masks.shape) - 2), arguments)]]


@dataclass(frozen=True)
class MasksKernel:
    """The kernel for grids of one rank. Each row spills into the next, which is written later."""

    family = "resample"  # and the check of each kind of convolution has padding

    rank: int

    def write(self, code: Code) -> None:
        masks, stride, images, *grid, width = code.arguments(3 + self.rank)
        size, mask = code.target.vector_bytes, Variable(masks)
        numbers = code.constant(code.bytes, list(range(size)))

        def is_before(end: Value) -> Value:
            return numbers < end.at_least(0).at_most(size).to(I8).splat()

        def write_rows(box: Value, axis: int, is_inside: Value) -> None:
            first, end = code.entries(box + 16 * axis, 2)
            if axis < len(grid):
                for place in code.range(0, grid[axis]):
                    is_between = place.compare(">=", first) & (place < end)
                    write_rows(box, axis + 1, is_inside & is_between.to(place.type))
                return
            for done in code.range(0, width, size):
                ones = is_before((end & is_inside) - done).to(I8)
                code.store(is_before(first - done).select(ones.like(0), ones), row.value + done)
            row.value += width

        for box in code.range(*code.listed(), 16 * self.rank):
            row = Variable(mask.value)
            for _ in code.range(0, images):
                write_rows(box, 0, width.like(-1))
            mask.value += stride
