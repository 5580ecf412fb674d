"""A Linear layer on a tile of tokens, with dense or sparse weights in float or INT8.

    for each block of the depth:             # its inputs stay in the first-level cache
        for each band of outputs:
            sums = 0, or what the earlier blocks left
            add the products of the dense stream, then those of the sparse one
            in the last block, put the band's sums through the epilogue

``packing.py`` defines these terms. The input is read where the kernel before has left it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from recipemgr.engine.kernels import int8
from recipemgr.engine.kernels.code import I8, I32, I64, Code, Value, Variable
from recipemgr.engine.kernels.jit import Argument
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import LINE, ceil_div, round_up
from recipemgr.engine.tokens.kernels import dots
from recipemgr.engine.tokens.kernels.dots import TILE, Arithmetic, Sums
from recipemgr.engine.tokens.kernels.formulas import Formula, FormulaWriter
from recipemgr.engine.tokens.kernels.frame import Frame
from recipemgr.engine.tokens.kernels.packing import (
    BAND,
    GROUP,
    HEADER_BYTES,
    OUTPUT_STEP,
    PackedLinear,
    entry_bytes,
)

_AHEAD = 8192  # bytes of a stream that are asked for early, as weights are seldom still cached


def linear_arguments(
    packed: PackedLinear, outputs: int, target: Target
) -> tuple[list[Argument], int]:
    """Give the kernel's own arguments, and the channels of the slot that it works in.

    That slot holds the sums, after any *panel*: a block of inputs as gathered cells need them.
    """
    keeps_all = packed.block < packed.depth
    panel = ceil_div(4 * packed.block, TILE) if packed.terms == 4 else 0
    pitch = TILE * target.vector_bytes
    streams: list[Argument] = [packed.dense or 0, packed.sparse or 0]
    sizes = [outputs, packed.depth, packed.block, panel * pitch, keeps_all * pitch]
    return [*streams, *sizes], panel + (round_up(outputs, OUTPUT_STEP) if keeps_all else BAND)


@dataclass(frozen=True)
class LinearKernel:
    """It takes the slots of its input and its sums, ``linear_arguments``, and the epilogue's."""

    arithmetic: Arithmetic
    has_dense: bool
    terms: int
    epilogue: Formula

    @property
    def family(self) -> str:
        is_by_four = self.arithmetic == "INT8" and self.terms == 1
        form = "dense" if self.has_dense else "block4" if is_by_four else "sparse"
        return f"{form} {self.arithmetic}, by token"

    def write(self, code: Code) -> None:
        frame, size = Frame(code), code.target.vector_bytes
        source, panel = frame.slot(), frame.slot().origin
        dense, sparse = map(Variable, code.arguments(2))
        outputs, depth, block, panel_bytes, kept_pitch = code.arguments(5)
        finish = FormulaWriter(frame, self.epilogue)

        for start in code.range(0, depth, block):
            end = (start + block).at_most(depth)
            if self.terms == 4:
                vectors = [source.at((frame.count - 1).at_most(v)) for v in range(TILE)]
                _fill_panel(code, [v + start * size for v in vectors], end - start, panel)
            for band in code.range(0, outputs, BAND):
                memory = panel + panel_bytes + band * kept_pitch
                rows = ((outputs - band + OUTPUT_STEP - 1) & -OUTPUT_STEP).at_most(BAND)
                sums = memory, rows
                for width in dots.each_width(code, frame.count):
                    inputs = [code.in_register(source.at(v) + start * size) for v in range(width)]
                    if self.has_dense:
                        self._dense_band(code, dense, inputs, end - start, sums, start > 0)
                    if self.terms:
                        inputs = [code.in_register(panel)] * width if self.terms == 4 else inputs
                        resumes = start > -int(self.has_dense)
                        self._sparse_band(code, sparse, inputs, sums, resumes)
                with code.when(end.compare("==", depth)):
                    for vector in code.range(0, frame.count):
                        finish.run(
                            vector,
                            (band, (band + BAND).at_most(outputs)),
                            results=(memory + vector * size, TILE * size),
                            resumes=band > 0,
                        )

    def _dense_band(
        self,
        code: Code,
        stream: Variable,
        inputs: Sequence[Value],
        steps: Value,
        band: tuple[Value, Value],
        resumes: Value,
    ) -> None:
        size, rows = code.target.vector_bytes, dots.dense_rows(code.target)
        memory, outputs = band
        for first in code.range(memory, memory + outputs * (TILE * size), rows * TILE * size):
            addresses = [first + row * TILE * size for row in range(rows)]
            sums = self._begin(code, addresses, len(inputs), resumes)
            for offset in code.range(0, steps * size, size):
                cells = stream.value
                code.prefetch(cells + _AHEAD, LINE)
                tokens = [start + offset for start in inputs]
                dots.add_step(self.arithmetic, sums, tokens, lambda row: cells + 4 * row)  # noqa: B023
                stream.value += 4 * rows
            _keep(code, addresses, sums)

    def _sparse_band(
        self,
        code: Code,
        stream: Variable,
        inputs: Sequence[Value],
        band: tuple[Value, Value],
        resumes: Value,
    ) -> None:
        (memory, outputs), pitch = band, TILE * code.target.vector_bytes
        for _ in code.range(0, outputs, GROUP):
            header = stream.value
            addresses = [memory + code.load_offset(I8, header + i) * pitch for i in range(GROUP)]
            sums = self._begin(code, addresses, len(inputs), resumes)
            first = header + HEADER_BYTES
            stream.value = first + code.load_offset(I32, header + GROUP)
            for entry in code.range(first, stream.value, entry_bytes(self.terms)):
                code.prefetch(entry + _AHEAD, LINE)
                cells = self._four_cells(code, entry + 2 * GROUP * self.terms)
                rows = zip(sums, self._tokens(code, entry, inputs), cells, strict=True)
                for own, vectors, weights in rows:
                    for sum_, tokens in zip(own, vectors, strict=False):
                        dots.multiply_add(self.arithmetic, sum_, tokens, weights)
            _keep(code, addresses, sums)

    def _tokens(self, code: Code, entry: Value, inputs: Sequence[Value]) -> Iterator[list[Value]]:
        """Load, for each of an entry's cells in turn, the vectors that it multiplies."""
        for word in range(self.terms):
            packed = code.in_register(code.load(I64, entry + 8 * word))
            offsets = [(packed >> 16 * at) & 0xFFFF for at in range(4)]
            if self.terms == 4:
                yield int8.interleave([code.load(code.bytes, inputs[0] + at) for at in offsets])
                continue
            for offset in offsets:
                yield [code.load(code.integers, start + offset) for start in inputs]

    def _four_cells(self, code: Code, address: Value) -> Iterator[Value]:
        """Broadcast four cells in turn. Loads are what limits this loop, so one may do for all."""
        target = code.target
        if not target.quick_shuffles or (target.dot == "pairs" and self.arithmetic != "float"):
            return (code.load(I32, address + 4 * number).splat() for number in range(4))
        return code.each_of_four(I32, address)

    def _begin(self, code: Code, addresses: Sequence[Value], width: int, resumes: Value) -> Sums:
        sums = dots.zero_sums(code, self.arithmetic, len(addresses), width)
        with code.when(resumes):
            for row, vector, sum_ in dots.each_sum(sums):
                address = addresses[row] + vector * code.target.vector_bytes
                sum_.value = code.load(dots.sum_type(code, self.arithmetic), address)
        return sums


def _fill_panel(code: Code, vectors: Sequence[Value], steps: Value, panel: Value) -> None:
    """Give each input one vector of bytes for the whole tile, as ``int8.interleave`` takes it."""
    size = code.target.vector_bytes
    for offset in code.range(0, steps * size, size):
        # Interleaving is a transposition of three indices, so doing it twice more undoes it.
        rows = [code.load(code.bytes, start + offset) for start in (*vectors, vectors[-1])]
        for number, row in enumerate(int8.interleave(int8.interleave(rows))):
            code.store(row, panel + offset * 4 + number * size)


def _keep(code: Code, addresses: Sequence[Value], sums: Sums) -> None:
    for row, vector, sum_ in dots.each_sum(sums):
        code.store(sum_.value, addresses[row] + vector * code.target.vector_bytes)
