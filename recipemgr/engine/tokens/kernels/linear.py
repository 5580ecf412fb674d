"""A Linear layer on a tile of tokens, with dense or sparse weights in float or integers.

    for each block of the depth:             # its inputs stay in the first-level cache
        for each band of outputs:
            sums = 0, or what the earlier blocks left
            add the products of the dense stream, then those of the sparse one
            in the last block, put the sums through the epilogue: by group, or else by band

``streams.py`` defines these terms. The input is read where the kernel before has left it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from recipemgr.engine.kernels import int8
from recipemgr.engine.kernels.code import I16, I32, I64, Code, Value, Variable
from recipemgr.engine.kernels.views import LINE, ceil_div
from recipemgr.engine.tokens.kernels import dots
from recipemgr.engine.tokens.kernels.dots import AHEAD, TILE, Arithmetic, Sums
from recipemgr.engine.tokens.kernels.frame import Frame, Slot
from recipemgr.engine.tokens.kernels.slot_formulas import UNROLL, FormulaWriter, SlotFormula
from recipemgr.engine.tokens.kernels.streams import (
    GROUP,
    HEADER_BYTES,
    PackedLinear,
    entry_bytes,
)


def panel_rows(packed: PackedLinear) -> int:
    """Count the channels of the slot for a *panel*: a block of inputs as gathered cells need it."""
    return ceil_div(4 * packed.block, TILE) if packed.terms == 4 else 0


class _Band(NamedTuple):
    """Some outputs in one block. It ``resumes`` if there are sums from before."""

    first: Value
    rows: Value
    sums: Slot
    resumes: Value
    is_last: Value


@dataclass(frozen=True)
class LinearKernel:
    """It takes the slots of its input, sums and panel, then the numbers that ``_Writer`` names.

    The sums may lie in a slot that the epilogue stores to. If they need not be kept from one block
    to the next, a pitch of 0 puts all bands in one place.
    """

    arithmetic: Arithmetic
    has_dense: bool
    terms: int
    is_fused: bool
    epilogue: SlotFormula

    @property
    def family(self) -> str:
        is_by_four = self.arithmetic == "INT8" and self.terms == 1
        form = "dense" if self.has_dense else "block4" if is_by_four else "sparse"
        return f"{form} {self.arithmetic}, by token"

    def write(self, code: Code) -> None:
        _Writer(self, Frame(code)).write()


class _Writer:
    def __init__(self, kernel: LinearKernel, frame: Frame) -> None:
        code = frame.code
        self.kernel, self.frame, self.code, self.size = (
            kernel,
            frame,
            code,
            code.target.vector_bytes,
        )
        self.source, self.kept, self.panel = frame.slot(), frame.slot(), frame.slot().origin
        self.dense, self.sparse = map(Variable, code.arguments(2))
        self.dense_kernel, self.channels, self.outputs, self.band = code.arguments(4)
        self.depth, self.block, self.kept_pitch = code.arguments(3)
        self.epilogue = FormulaWriter(frame, kernel.epilogue)

    def write(self) -> None:
        kernel, frame, code = self.kernel, self.frame, self.code
        for start in code.range(0, self.depth, self.block):
            steps, inputs = (
                (self.depth - start).at_most(self.block),
                self.source.moved(start * self.size),
            )
            is_last = self.depth.compare("==", start + steps)
            if kernel.terms == 4:
                vectors = [inputs.at((frame.count - 1).at_most(v)) for v in range(TILE)]
                _fill_panel(code, vectors, steps, self.panel)
            for first in code.range(0, self.outputs, self.band):
                rows, sums = (
                    (self.outputs - first).at_most(self.band),
                    self.kept.moved(first * self.kept_pitch),
                )
                if kernel.has_dense:
                    given = self.dense.value, *inputs[1:], steps, *sums[1:], rows, start
                    frame.call(self.dense_kernel, *given, frame.pairs)
                    self.dense.value += rows * steps * 4
                band = _Band(first, rows, sums, start > -int(kernel.has_dense), is_last)
                for width in dots.each_width(code, frame.count) if kernel.terms else ():
                    starts = [self.panel] * width if kernel.terms == 4 else inputs.starts(width)
                    self._sparse_band(band, starts)
                if not kernel.is_fused:
                    with code.when(is_last):
                        self._finish(band)

    def _finish(self, band: _Band) -> None:
        code, size, four = self.code, self.size, range(UNROLL)
        for vector in code.range(0, self.frame.count):
            with self.epilogue.on_vector(vector, band.first > 0) as step:
                rows = (self.channels - band.first).at_most(band.rows)
                for row in code.plain_range(0, rows, UNROLL):
                    start = band.sums.at(vector) + row * size
                    results = [code.load(code.integers, start + at * size) for at in four]
                    step([(band.first + row, at) for at in four], results)

    def _sparse_band(self, band: _Band, inputs: Sequence[Value]) -> None:
        code, kernel, memory = self.code, self.kernel, band.sums.starts(len(inputs))
        with ExitStack() as stack:
            vectors = map(band.first.like, range(len(inputs)) if kernel.is_fused else ())
            steps = [
                stack.enter_context(self.epilogue.on_vector(v, band.first > 0)) for v in vectors
            ]
            for _ in code.range(0, band.rows, GROUP):
                header = self.sparse.value
                places = [row * self.size for row in _rows_of(header)]
                sums = dots.resumed_sums(kernel.arithmetic, memory, places, band.resumes)
                self._add_group(sums, inputs)
                rows = _rows_of(header)  # loaded again, as the loop needs the registers
                finishes = band.is_last if kernel.is_fused else band.is_last.like(0)
                with code.branches(finishes) as (finish, keep):
                    with finish:
                        for step, own in zip(steps, zip(*sums, strict=True), strict=False):
                            step([(band.first + row, 0) for row in rows], [s.value for s in own])
                    with keep:
                        dots.keep_sums(memory, [row * self.size for row in rows], sums)

    def _add_group(self, sums: Sums, inputs: Sequence[Value]) -> None:
        code, kernel, header = self.code, self.kernel, self.sparse.value
        self.sparse.value += code.load_offset(I32, header + 2 * GROUP) + HEADER_BYTES
        for entry in code.range(
            header + HEADER_BYTES, self.sparse.value, entry_bytes(kernel.terms)
        ):
            code.prefetch(entry + AHEAD, LINE)
            cells = self._four_cells(entry + 2 * GROUP * kernel.terms)
            for own, vectors, weights in zip(sums, self._tokens(entry, inputs), cells, strict=True):
                for sum_, tokens in zip(own, vectors, strict=False):
                    dots.multiply_add(kernel.arithmetic, sum_, tokens, weights)

    def _tokens(self, entry: Value, inputs: Sequence[Value]) -> Iterator[list[Value]]:
        """Load, for each of an entry's cells in turn, the vectors that it multiplies."""
        code = self.code
        for word in range(self.kernel.terms):
            packed = code.in_register(code.load(I64, entry + 8 * word))
            offsets = [(packed >> 16 * at) & 0xFFFF for at in range(4)]
            if self.kernel.terms == 4:
                yield int8.interleave([code.load(code.bytes, inputs[0] + at) for at in offsets])
                continue
            for offset in offsets:
                yield [code.load(code.integers, start + offset) for start in inputs]

    def _four_cells(self, address: Value) -> Iterator[Value]:
        """Broadcast four cells in turn. Loads are what limits this loop, so one may do for all."""
        code, is_integer = self.code, self.kernel.arithmetic != "float"
        if not code.target.quick_shuffles or (code.target.dot == "pairs" and is_integer):
            return (code.load(I32, address + 4 * number).splat() for number in range(4))
        return code.each_of_four(I32, address)


def _rows_of(header: Value) -> list[Value]:
    return [header.code.load_offset(I16, header + 2 * at) for at in range(GROUP)]


def _fill_panel(code: Code, vectors: Sequence[Value], steps: Value, panel: Value) -> None:
    """Give each input one vector of bytes for the whole tile, as ``int8.interleave`` takes it."""
    size = code.target.vector_bytes
    for offset in code.range(0, steps * size, size):
        # Interleaving is a transposition of three indices, so doing it twice more undoes it.
        rows = [code.load(code.bytes, start + offset) for start in (*vectors, vectors[-1])]
        for number, row in enumerate(int8.interleave(int8.interleave(rows))):
            code.store(row, panel + offset * 4 + number * size)
