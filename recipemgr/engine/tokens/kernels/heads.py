"""The layout of queries, keys and values for attention.

Queries lie in a slot as usual. Keys and values are broadcast one by one, so they lie *by rows*: a
row for each channel, which runs through all tokens of the call.

In an INT8 model they are rounded to 16-bit integers, which multiply twice as fast as floats, with
a scale for each head of each token. Queries and keys get the same Euclidean length, so that no sum
can overflow, and keep about 12 bits. Values get the same peak. Where bytes multiply faster still,
each follows once more as bytes. So a slot has these parts, and each of them has all heads:

    16-bit cells | their scales | cells of bytes | their scales | what a sum of bytes starts from

Values have one scale for both. The last part is for keys: a query's bytes are unsigned, and so
128 too large.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from recipemgr.engine.kernels import int8
from recipemgr.engine.kernels.code import I8, I16, I32, I64, Code, Value, Variable
from recipemgr.engine.kernels.functions import OPERATIONS, nearest_integer
from recipemgr.engine.kernels.views import ceil_div
from recipemgr.engine.tokens.kernels.dots import LENGTH, SHORTEST, Arithmetic
from recipemgr.engine.tokens.kernels.frame import Frame
from recipemgr.engine.tokens.kernels.rows import FAMILY
from recipemgr.engine.tokens.kernels.slot_formulas import TOP_BITS, cell_of, reduced

Role = Literal["queries", "keys", "values"]
_Steps = Iterator[tuple[Value, list[Value]]]

# Bytes would gain little with few keys. With many, rounding that many weights to bytes would add
# more noise than the layers around them do.
_FEW_KEYS, _MANY_KEYS = 48, 320


def head_channels(depth: int, arithmetic: Arithmetic) -> int:
    """Count one head's 32-bit channels in the slot that ``HeadsKernel`` writes."""
    as_bytes = ceil_div(depth, 4) + 2 if arithmetic == "INT8" else 0
    return depth if arithmetic == "float" else depth // 2 + 1 + as_bytes


def has_byte_scores(keys: Value) -> Value:
    """Tell whether a sequence with so many keys may multiply its queries and keys as bytes."""
    return keys > _FEW_KEYS


def has_byte_weights(keys: Value) -> Value:
    """Tell whether a sequence with so many keys multiplies its weights and values as bytes."""
    return (keys > _FEW_KEYS) & (keys < _MANY_KEYS)


@dataclass(frozen=True)
class HeadsKernel:
    """Lays out queries, keys or values. An ``arithmetic`` of INT8 has 16-bit integers as well.

    It takes the two slots, a table of where each head's channels lie in the source, the number of
    heads, and the channels of one, which ``unroll`` must divide.
    """

    family = FAMILY

    role: Role
    arithmetic: Arithmetic
    unroll: int

    def write(self, code: Code) -> None:
        _Writer(self, Frame(code)).write()


class _Writer:
    def __init__(self, kernel: HeadsKernel, frame: Frame) -> None:
        self.kernel, self.frame, self.code = kernel, frame, frame.code
        self.source, self.destination = frame.slot(), frame.slot()
        self.table, self.heads, self.depth = frame.code.arguments(3)
        self.size, self.by_rows = frame.code.target.vector_bytes, kernel.role != "queries"
        self.pitch = frame.capacity * self.size if self.by_rows else self.depth.like(self.size)
        self.scales = self.heads * self.depth / 2 * self.pitch
        self.bytes = self.scales + self.heads * self.pitch

    def write(self) -> None:
        kernel, frame, code = self.kernel, self.frame, self.code
        wanted = self._types(has_byte_weights if kernel.role == "values" else has_byte_scores)
        for head in code.range(0, self.heads):
            for vector in code.range(0, frame.count):
                column, origin = (frame.first + vector) * self.size, self.destination.origin
                start = origin + column if self.by_rows else self.destination.at(vector)
                each_step = functools.partial(self._each_step, self.source.at(vector), head)
                if kernel.arithmetic == "float":
                    for channel, values in each_step():
                        for at, value in enumerate(values):
                            code.store(value, start + (channel + at) * self.pitch)
                elif kernel.role == "values":
                    peak = self._peak(each_step)
                    code.store(peak * (1 / LENGTH), start + self.scales + head * self.pitch)
                    for each, is_wanted in wanted.items():
                        with code.when(is_wanted):
                            self._round_values(each_step, peak, each, origin + column / each)
                else:
                    self._round_channels(each_step, start, head, wanted.get(4))

    def _each_step(self, source: Value, head: Value) -> _Steps:
        """Write a loop over a head, and give each step's first channel and its values."""
        code, unroll = self.code, self.kernel.unroll
        for channel in code.range(head * self.depth, (head + 1) * self.depth, unroll, True):
            entries = (self.table + channel * 4 + 4 * at for at in range(unroll))
            offsets = (code.load_offset(I32, entry) for entry in entries)
            yield channel, [code.load(code.floats, source + offset) for offset in offsets]

    def _store(self, codes: Value, address: Value, each: int) -> None:
        """Store codes that lie ``each`` in a cell. Rows are far apart, so fetch the next head's."""
        self.code.store(codes, address)
        if self.by_rows:
            self.code.prefetch(address + self.depth * (self.pitch / each), 1, to_write=True)

    def _types(self, has_bytes: Callable[[Value], Value]) -> dict[int, Value]:
        """Tell, by the codes in a cell, whether any sequence in the tile has such codes."""
        frame = self.frame
        if self.kernel.arithmetic != "INT8":
            return {2: frame.count > 0}
        narrow, wide = (Variable(frame.count.like(0)) for _ in range(2))
        for sequence in frame.each_sequence():
            takes_bytes = has_bytes(frame.sequence(sequence)[3]).to(I64, signed=False)
            narrow.value += takes_bytes
            wide.value += takes_bytes ^ 1
        return {4: narrow.value > 0, 2: wide.value > 0}

    def _peak(self, each_step: Callable[[], _Steps]) -> Value:
        peak = Variable(self.code.constant(self.code.floats, SHORTEST))
        for _, values in each_step():
            peak.value = reduced("maximum", peak.value, [*map(OPERATIONS["absolute"], values)])
        return peak.value

    def _round_values(
        self, each_step: Callable[[], _Steps], peak: Value, each: int, start: Value
    ) -> None:
        """Store the values with ``each`` neighbouring tokens in a cell."""
        top, element, start = (127, I8, start + self.bytes) if each == 4 else (LENGTH, I16, start)
        factor, step = peak.like(top) / peak, self.pitch / each
        for channel, values in each_step():
            for at, value in enumerate(values):
                codes = nearest_integer(value * factor).to(element)
                self._store(codes, start + channel * step + step * at, each)

    def _round_channels(
        self, each_step: Callable[[], _Steps], start: Value, head: Value, has_bytes: Value | None
    ) -> None:
        """Store queries or keys with neighbouring channels in a cell."""
        code, pitch = self.code, self.pitch
        squares, peak = (Variable(code.constant(code.floats, least)) for least in (0, SHORTEST))
        for _, values in each_step():
            squares.value = reduced("add", squares.value, [value * value for value in values])
            peak.value = reduced("at_least", peak.value, [*map(OPERATIONS["absolute"], values)])
        length = OPERATIONS["sqrt"](squares.value).at_least(SHORTEST)
        code.store(length * (1 / LENGTH), start + self.scales + head * pitch)
        factor = length.like(LENGTH) / length
        for channel, values in each_step():
            for at in range(0, len(values), 2):
                cell = cell_of([nearest_integer(value * factor) for value in values[at : at + 2]])
                self._store(cell, start + (channel >> 1) * pitch + pitch * (at // 2), 2)
        if has_bytes:
            with code.when(has_bytes):  # the length carries any NaN, which the peak has passed over
                self._round_to_bytes(each_step, start + self.bytes, head, peak.value + length * 0)

    def _round_to_bytes(
        self, each_step: Callable[[], _Steps], start: Value, head: Value, peak: Value
    ) -> None:
        code, pitch, factor = self.code, self.pitch, peak.like(127) / peak
        excess = Variable(code.constant(code.integers, 0))
        for channel, values in each_step():
            for at in range(0, len(values), 4):
                cell = cell_of([nearest_integer(x * factor + 128) for x in values[at : at + 4]])
                if self.by_rows:
                    cell ^= TOP_BITS
                    excess.value = int8.add_dot4(code, excess.value, cell.like(TOP_BITS), cell)
                self._store(cell, start + (channel >> 2) * pitch + pitch * (at // 4), 4)
        scale = start + (self.heads * self.depth / 4 + head) * pitch
        code.store(peak * (1 / 127), scale)
        code.store(excess.value.like(0) - excess.value, scale + self.heads * pitch)
