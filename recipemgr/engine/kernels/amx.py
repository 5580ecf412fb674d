"""A dense product of bytes in Intel's matrix unit (AMX).

A *tile register* holds 16 lines of 64 bytes. One instruction multiplies a register of weights, with
a line for each output channel, by 16 rows of the panel, and adds that to a register of sums:

    for each four vectors of columns:
        copy all inputs to the panel
        for each strip of 32 channels:
            for each pair of those vectors:            panel 6   panel 7
                for each 64 inputs:        weights 4   sums 0    sums 1
                    four products          weights 5   sums 2    sums 3
            finish each channel of the strip
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from recipemgr.engine.kernels.code import Code, Value, Variable
from recipemgr.engine.kernels.epilogue import Epilogue, Finisher
from recipemgr.engine.kernels.formulas import Work
from recipemgr.engine.kernels.jit import Argument, KernelCall
from recipemgr.engine.kernels.panel import Fill, Filler, Source, column_ranges, fill_of
from recipemgr.engine.kernels.sizes import is_symbolic
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import LINE, Array, View, constant

STRIP, STEP = 32, 64  # the channels and the inputs of one round of products
_WIDTH = 4  # vectors of columns
_PITCH = (_WIDTH + 1) * LINE  # an odd number of lines, so that rows use all sets of a cache


def pack_tiles(matrix: Array) -> View:
    """Lay a matrix out by strip, step, channel and input."""
    matrix = np.pad(matrix, [(0, -len(matrix) % STRIP), (0, -matrix.shape[1] % STEP)])
    return constant(matrix.reshape(len(matrix) // STRIP, STRIP, -1, STEP).swapaxes(1, 2))


def amx_work(
    source: Source,
    weights: View,
    channels: int,
    epilogue: tuple[Epilogue, list[Argument]],
    threads: int,
    target: Target,
) -> Work:
    """Give each thread a run of columns or, where there are too few of those, of strips."""
    fill, fill_arguments = fill_of(source, 4, target)
    strips, steps, *_ = weights.shape
    panel = steps * STEP // 4 * _PITCH
    # The first kind of registers, and for each of eight the bytes of a line and the lines.
    shapes = np.concatenate([[1], [0] * 15, [LINE, 0] * 8, [0] * 16, [16] * 8, [0] * 8])
    shared: list[Argument] = [channels, source.inputs.size, weights, weights.strides[0], panel]
    shared += [constant(shapes.astype(np.uint8)), *fill_arguments, *epilogue[1]]

    def calls(own_strips: tuple[int, int], vectors: tuple[int, int]) -> Iterator[KernelCall]:
        start, stop = vectors
        rest = 0 if is_symbolic(stop) else (stop - start) % _WIDTH
        for width, first, end in ((_WIDTH, start, stop - rest), (rest, stop - rest, stop)):
            if first != end:
                arguments = [*own_strips, first * target.lanes, end * target.lanes, *shared]
                kernel = AmxKernel(width, fill, epilogue[0])
                yield KernelCall(kernel, arguments, panel + STRIP * _PITCH, source.reach)

    ranges = column_ranges(source.columns, True, threads, target, _WIDTH)
    if len(ranges) == threads:
        return [list(calls((0, strips), vectors)) for vectors in ranges]
    edges = [strips * part // threads for part in range(threads + 1)]
    return [list(calls(own, ranges[0])) for own in itertools.pairwise(edges)]


class TileRegisters:
    """The instructions of the matrix unit. Registers are numbered, and LLVM knows none of them."""

    def __init__(self, code: Code, shapes: Value) -> None:
        self._code = code
        code.instruction("ldtilecfg ($0)", shapes)

    def zero(self, register: int) -> None:
        self._code.instruction(f"tilezero %tmm{register}")

    def load(self, register: int, address: Value, pitch: int) -> None:
        self._code.instruction(f"tileloadd ($0,$1), %tmm{register}", address, address.like(pitch))

    def store(self, register: int, address: Value, pitch: int) -> None:
        self._code.instruction(f"tilestored %tmm{register}, ($0,$1)", address, address.like(pitch))

    def multiply(self, sums: int, weights: int, inputs: int) -> None:
        self._code.instruction(f"tdpbsud %tmm{inputs}, %tmm{weights}, %tmm{sums}")

    def release(self) -> None:
        """Mark the registers as unused, so that the system need not save them."""
        self._code.instruction("tilerelease")


@dataclass(frozen=True)
class AmxKernel:
    """The kernel for ``width`` vectors of columns at a time."""

    family = "dense INT8 by AMX"

    width: int
    fill: Fill
    epilogue: Epilogue

    def write(self, code: Code) -> None:
        first_strip, end_strip, first_column, end_column, channels, inputs = code.arguments(6)
        weights, strip_size, panel_size, shapes = code.arguments(4)
        fill, finish = Filler(code, self.fill), Finisher(code, self.epilogue)
        tiles, sums, span = TileRegisters(code, shapes), code.scratch + panel_size, self.width * 16

        for column in code.range(first_column, end_column, span):
            fill(code.scratch, _PITCH, self.width, inputs.like(0), inputs, column)
            ahead = (column + span).at_most(end_column - 1)
            for strip in code.range(first_strip, end_strip):
                own = weights + strip * strip_size
                for first in range(0, self.width, 2):
                    self._multiply(code, tiles, (own, own + strip_size), first, sums)
                first_channel = strip * STRIP
                for row in code.range(0, (channels - first_channel).at_most(STRIP)):
                    start = sums + row * _PITCH
                    results = [
                        code.load(code.integers, start + n * LINE) for n in range(self.width)
                    ]
                    finish(results, (first_channel + row, column))
                    finish.prefetch((first_channel + row, ahead), self.width)
        tiles.release()

    def _multiply(
        self, code: Code, tiles: TileRegisters, strip: tuple[Value, Value], first: int, sums: Value
    ) -> None:
        """Store a strip's sums for the ``first`` vector, and for the next if there is one."""
        vectors = range(min(2, self.width - first))
        products = list(itertools.product(range(2), vectors))
        for half, vector in products:
            tiles.zero(2 * half + vector)
        panel = Variable(code.scratch + first * LINE)
        for step in code.range(*strip, STRIP * STEP, is_never_empty=True):
            for half, vector in products:
                if not vector:
                    tiles.load(4 + half, step + half * 16 * STEP, STEP)
                if not half:
                    tiles.load(6 + vector, panel.value + vector * LINE, _PITCH)
                tiles.multiply(2 * half + vector, 4 + half, 6 + vector)
            panel.value += 16 * _PITCH
        for half, vector in products:
            place = half * 16 * _PITCH + (first + vector) * LINE
            tiles.store(2 * half + vector, sums + place, _PITCH)
