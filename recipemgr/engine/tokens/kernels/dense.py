"""The products of one band and one block of a dense stream, for any number of tokens in the tile.

A sum usually holds one output for a whole vector of tokens. That would waste lanes where the last
vector is not full, so there it holds several outputs for a *pair* of tokens. With 8 lanes:

    tokens   [t0 t1 t0 t1 t0 t1 t0 t1]
    weights  [w0 w0 w2 w2 w4 w4 w6 w6]  and  [w1 w1 w3 w3 w5 w5 w7 w7]

On x86 each of those is a plain load. There is a loop for each number of pairs, so this is a kernel
of its own, which is compiled once for all epilogues.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from recipemgr.engine.kernels.code import I64, Code, Value, Variable
from recipemgr.engine.kernels.int8 import transposed
from recipemgr.engine.kernels.views import LINE, ceil_div
from recipemgr.engine.tokens.kernels import dots
from recipemgr.engine.tokens.kernels.dots import AHEAD, Arithmetic
from recipemgr.engine.tokens.kernels.frame import Slot
from recipemgr.engine.tokens.kernels.streams import dense_span


@dataclass(frozen=True)
class DenseKernel:
    """A Linear layer's kernel calls it with what ``_Writer`` takes, and then the tile's pairs."""

    family = "dense products"

    arithmetic: Arithmetic

    def write(self, code: Code) -> None:
        writer, pairs = _Writer(code, self.arithmetic), code.argument()
        each = code.target.lanes // 2
        # One vector alone needs a load for each product, so pairs take what the registers allow.
        spare = 3 if code.target.dot == "pairs" else 2
        most = min(code.target.registers // 2 - spare, 2 * each - 1)
        vectors = (pairs > most).select((pairs + each // 8) / each, pairs.like(0))
        for width in dots.each_width(code, vectors):
            writer.by_vectors(width)
        with code.when((left := pairs - vectors * each) > 0):
            writer.by_pairs(left, most, vectors)


class _Writer:
    def __init__(self, code: Code, arithmetic: Arithmetic) -> None:
        self.code, self.arithmetic, self.size = code, arithmetic, code.target.vector_bytes
        self.stream, self.inputs, self.steps = code.argument(), _slot(code), code.argument()
        self.kept, self.outputs, self.resumes = _slot(code), code.argument(), code.argument() > 0

    def by_vectors(self, width: int) -> None:
        code, rows = self.code, dots.dense_rows(self.code.target)
        starts, places = self.inputs.starts(width), range(0, rows * self.size, self.size)
        for first in code.range(0, self.outputs, rows):
            memory = self.kept.moved(first * self.size).starts(width)
            sums = dots.resumed_sums(self.arithmetic, memory, places, self.resumes)
            for offset, cells in self._each_step(first, rows):
                tokens = [start + offset for start in starts]
                dots.add_step(self.arithmetic, sums, tokens, lambda row: cells + 4 * row)  # noqa: B023
            dots.keep_sums(memory, places, sums)

    def by_pairs(self, pairs: Value, most: int, after: Value) -> None:
        """Multiply so many pairs of tokens, which come ``after`` some whole vectors."""
        code, lanes, each = self.code, self.code.target.lanes, self.code.target.lanes // 2
        inputs, width = self.inputs.moved(after * self.inputs.stride), (pairs + each - 1) / each
        for first in code.range(0, self.outputs, lanes):
            kept = self.kept.moved(after * self.kept.stride + first * self.size)
            with code.when(self.resumes):
                self._transpose(kept, width)
            for count in range(1, most + 1):
                with code.when(pairs.compare("==", count)):
                    self._add_pairs(count, first, inputs, kept)
            self._transpose(kept, width)

    def _add_pairs(self, pairs: int, first: Value, inputs: Slot, kept: Slot) -> None:
        """Add to sums that lie transposed: for each pair the even outputs, then the odd ones."""
        code, size, each = self.code, self.size, self.code.target.lanes // 2
        starts = inputs.starts(width := ceil_div(pairs, each))
        memory = [kept.at(at // each) + at % each * 2 * size for at in range(width * each)]
        sums = dots.resumed_sums(self.arithmetic, memory[:pairs], (0, size), self.resumes)
        for offset, cells in self._each_step(first, 2 * each):
            # Each has a load of its own, or LLVM would spend a shuffle on it.
            loads = (code.load(code.floats, code.in_register(cells)) for _ in sums)
            weights = [_doubled(row, odd) for odd, row in enumerate(loads)]
            for pair in range(pairs):
                tokens = code.load(I64, starts[pair // each] + offset + pair % each * 8).splat()
                for own, cell in zip(sums, weights, strict=True):
                    dots.multiply_add(self.arithmetic, own[pair], tokens, cell)
        for own in sums:  # the last token fills its vector, as it does in every slot
            own += [Variable(_doubled(own[-1].value, 1))] * (len(memory) - pairs)
        dots.keep_sums(memory, (0, size), sums)

    def _transpose(self, kept: Slot, width: Value) -> None:
        """Transpose the even and the odd rows, as square matrices of pairs of lanes."""
        code, each = self.code, self.code.target.lanes // 2
        for square in code.range(0, width * 2):
            start = kept.at(square >> 1) + (square & 1) * self.size
            rows = [start + 2 * row * self.size for row in range(each)]
            found = [code.load(code.integers, row).view(I64) for row in rows]
            for row, value in zip(rows, transposed(found), strict=True):
                code.store(value, row)

    def _each_step(self, first: Value, rows: int) -> Iterator[tuple[Value, Value]]:
        """Write the loop over the depth, and give each step's offset and cells."""
        code, span = self.code, dense_span(self.code.target)
        cells = Variable(self.stream + ((first & -span) * self.steps + (first & span - 1)) * 4)
        ahead = Variable(self.stream + (first + span) * self.steps * 4 + AHEAD)
        for offset in code.range(0, self.steps * self.size, self.size, is_never_empty=True):
            code.prefetch(ahead.value, LINE)
            yield offset, cells.value
            cells.value += 4 * span
            ahead.value += 4 * rows


def _slot(code: Code) -> Slot:
    tile, stride = code.arguments(2)
    return Slot(tile, tile, stride)


def _doubled(vector: Value, odd: int) -> Value:
    """Put the even lane of each pair, or the odd one, into both."""
    return vector.shuffle(lane // 2 * 2 + odd for lane in range(vector.lanes))
