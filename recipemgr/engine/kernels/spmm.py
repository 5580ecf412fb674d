"""A sparse matrix of weights times a matrix of activations: every convolution and Linear.

    for each tile of columns:            # a few vectors wide
        for each block of inputs:
            copy the inputs' part of the tile to the panel, which stays in the nearest cache
            for each record:             # an output channel
                sums = 0, or what the earlier blocks left
                for each entry: sums += weight * panel[offset]
                keep the sums; or, in the channel's last block, finish them

An input is a row of the source and a shift along it, so the taps of a convolution are only more
inputs. Where a shift crosses the image's border, a mask puts the padding in.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recipemgr.engine.kernels import int8
from recipemgr.engine.kernels.code import F32, I8, I16, I32, I64, Code, Value, Variable, vector_of
from recipemgr.engine.kernels.formulas import Epilogue, Finisher, Work
from recipemgr.engine.kernels.jit import Argument, KernelCall
from recipemgr.engine.kernels.packing import (
    BLOCK,
    FIRST,
    LAST,
    RECORD,
    Band,
    Blocking,
    Encoding,
    Packed,
)
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import LINE, View, ceil_div

INPUT = np.dtype([("source", "i8"), ("mask", "i8")])
"""Where an input's first column is: the bytes from the start of the source, and of the masks."""

_ENTRIES_AHEAD = 1024  # bytes
_PARTIAL_SUMS = 2**18  # bytes for each band, so that they stay in the second-level cache


class SpmmInput(NamedTuple):
    """The activations of a sparse matrix product (spmm).

    Attributes:
        inputs: An ``INPUT`` for each column of the weights.
        masks: A byte for each tap and column, which is 0 in the padding. None without padding.
        padding: For integers, the one byte that stands for zero.
        reach: The longest shift, in bytes.
    """

    matrix: View
    columns: int
    inputs: View
    masks: View | None = None
    padding: View | None = None
    reach: int = 0


def widest_tile(encoding: Encoding, target: Target) -> int:
    """Give the most vectors of sums that a row of a tile may have."""
    if encoding.rows > 1:
        return 3 if target.registers == 16 else 4
    return 5 if target.lanes == 16 and encoding.gathered == 1 else 8


def _column_ranges(encoding: Encoding, columns: int, threads: int, target: Target) -> list[range]:
    """Divide the vectors among the threads, unless they are too few to share out evenly.

    A thread that keeps to its columns, layer after layer, finds their inputs in its own cache. But
    with fewer than four lines each, the cores' prefetchers take each other's lines.
    """
    vectors = ceil_div(columns, target.lanes)
    unit = LINE // target.lanes // (1 if encoding.is_integer else 4)
    edges = [round(vectors * part / threads / unit) * unit for part in range(threads)] + [vectors]
    ranges = [range(*pair) for pair in itertools.pairwise(edges)]
    sizes = list(map(len, ranges))
    is_even = min(sizes) >= 4 * unit and max(sizes) <= 1.25 * vectors / threads
    return ranges if is_even else [range(vectors)]


def blocking_for(
    encoding: Encoding, channels: int, columns: int, threads: int, target: Target
) -> Blocking:
    widest = widest_tile(encoding, target)
    ranges = _column_ranges(encoding, columns, threads, target)
    if max(map(len, ranges)) <= 4 < widest:  # a narrower panel can be deeper
        widest = 4
    pitch = widest // encoding.gathered * target.vector_bytes
    bands = ceil_div(channels * widest * target.vector_bytes, _PARTIAL_SUMS)
    if len(ranges) < threads:
        bands = ceil_div(bands, threads) * threads
    return Blocking(pitch, min(target.cache * 7 // 8, 2**16) // pitch, bands)


def spmm_work(
    source: SpmmInput,
    packed: Packed,
    encoding: Encoding,
    blocking: Blocking,
    epilogue: tuple[Epilogue, list[Argument]],
    threads: int,
    target: Target,
) -> Work:
    """Give each thread a run of columns or, where there are too few of those, of bands."""
    widest = blocking.pitch // target.vector_bytes * encoding.gathered
    flips = (source.matrix.dtype == np.int8) != int8.takes_signed_activations(target)
    masks, padding = source.masks or source.inputs, source.padding or source.inputs

    def calls(bands: Sequence[Band], columns: range) -> Iterator[KernelCall]:
        for band in bands:
            for width, tiles in _tiles(columns, widest, encoding.gathered):
                kernel = SpmmKernel(
                    encoding,
                    width,
                    blocking.pitch,
                    masked=source.masks is not None,
                    flips_sign=encoding.is_integer and flips,
                    prefetches=len(columns) > widest,
                    epilogue=epilogue[0],
                )
                panel = blocking.pitch * blocking.depth
                row_bytes = width * target.vector_bytes
                arguments = [
                    *(tiles.start * target.lanes, tiles.stop * target.lanes),
                    *(source.matrix, source.inputs, masks, padding),
                    *(band.blocks, band.blocks.size, band.records, band.entries),
                    panel - band.rows.start * row_bytes,
                    *epilogue[1],
                ]
                yield KernelCall(
                    kernel, arguments, panel + len(band.rows) * row_bytes, source.reach
                )

    ranges = _column_ranges(encoding, source.columns, threads, target)
    if len(ranges) == threads:
        return [list(calls(packed.bands, own)) for own in ranges]
    return [list(calls(packed.bands[part::threads], ranges[0])) for part in range(threads)]


def _tiles(vectors: range, widest: int, granule: int) -> list[tuple[int, range]]:
    """Cut vectors into runs of tiles of one width, as alike as they can be."""
    if granule > 1:
        narrow, wide_tiles = len(vectors) % widest, len(vectors) // widest
        wide = widest
    else:
        narrow, wide_tiles = divmod(len(vectors), ceil_div(len(vectors), widest))
        wide = narrow + 1
    runs = ((wide, vectors[: wide * wide_tiles]), (narrow, vectors[wide * wide_tiles :]))
    return [(width, run) for width, run in runs if run]


@dataclass(frozen=True)
class SpmmKernel:
    """The kernel for tiles whose rows have ``width`` vectors of sums."""

    encoding: Encoding
    width: int
    pitch: int
    masked: bool
    flips_sign: bool
    prefetches: bool
    epilogue: Epilogue

    @property
    def family(self) -> str:
        return self.encoding.name

    def write(self, code: Code) -> None:
        first_column, end_column, source, inputs, masks, padding = code.arguments(6)
        blocks, block_count, records, entries, partial_sums = code.arguments(5)
        finish = Finisher(code, self.epilogue)
        element_size = 1 if self.encoding.is_integer else 4

        for column in code.range(first_column, end_column, self.width * code.target.lanes):
            next_record = Variable(records)
            stream = _Entries(Variable(entries), Variable(code.load(I64, entries)))
            for block in code.range(blocks, blocks + block_count * BLOCK.itemsize, BLOCK.itemsize):
                first, count, record_count = (code.load_offset(I32, block + i) for i in (0, 4, 8))
                table = inputs + first * INPUT.itemsize
                tile = _Tile(source + column * element_size, masks + column, padding)
                self._fill_panel(code, tile, table, table + count * INPUT.itemsize)

                first_record = next_record.value
                next_record.value += record_count * RECORD.itemsize
                for record in code.range(first_record, next_record.value, RECORD.itemsize):
                    self._run_record(code, record, stream, partial_sums, column, finish)

    def _fill_panel(self, code: Code, tile: _Tile, table: Value, end: Value) -> None:
        adjacent, size = self.encoding.adjacent, code.target.vector_bytes
        panel_row = Variable(code.scratch)
        for first in code.range(table, end, adjacent * INPUT.itemsize):
            rows = [self._read(code, tile, first + i * INPUT.itemsize) for i in range(adjacent)]
            vectors = rows[0]
            if adjacent > 1:
                fours = zip(*rows, strict=True)
                vectors = [v for four in fours for v in int8.interleave(four)][: self.width]
            for number, vector in enumerate(vectors):
                code.store(vector, panel_row.value + number * size)
            panel_row.value += self.pitch

    def _read(self, code: Code, tile: _Tile, table_row: Value) -> list[Value]:
        """Load one input's part of the tile."""
        source = tile.source + code.load(I64, table_row)
        mask = tile.masks + code.load(I64, table_row + 8)
        size, lanes = code.target.vector_bytes, code.target.lanes
        count = ceil_div(self.width, 4) if self.encoding.is_integer else self.width
        vectors = []
        for number in range(count):
            if self.encoding.is_integer:
                vector = code.load(code.bytes, source + number * size)
                if self.masked:
                    zero, kept = code.load(I8, tile.padding).splat(), mask + number * size
                    vector = ((vector ^ zero) & code.load(code.bytes, kept)) ^ zero
                vector = int8.prepare_for_interleave(vector ^ -128 if self.flips_sign else vector)
            else:
                vector = code.load(code.integers, source + number * size)
                if self.masked:  # not by multiplying: what lies beyond the border may be NaN
                    vector &= code.load(vector_of(I8, lanes), mask + number * lanes).to(I32)
            vectors.append(vector)
        return vectors

    def _run_record(
        self,
        code: Code,
        record: Value,
        stream: _Entries,
        partial_sums: Value,
        column: Value,
        finish: Finisher,
    ) -> None:
        row, flags = code.load_offset(I32, record), code.load(I16, record + 6)
        size, rows = code.target.vector_bytes, self.encoding.rows
        kind = code.integers if self.encoding.is_integer else code.floats
        sums = [Variable(code.constant(kind, 0)) for _ in range(rows * self.width)]
        kept = code.in_register(code.scratch + partial_sums + row * (self.width * size))
        with code.when((flags & FIRST).compare("==", 0)):
            for number, total in enumerate(sums):
                total.value = code.load(kind, kept + number * size)

        first_entry = stream.address.value
        code.prefetch(first_entry + _ENTRIES_AHEAD, 2 * LINE)  # weights are seldom still cached
        stream.address.value += code.load_offset(I16, record + 4, signed=False)
        for entry in code.range(first_entry, stream.address.value, self.encoding.entry.itemsize):
            offsets = stream.offsets.value
            following = entry + self.encoding.entry.itemsize
            stream.offsets.value = code.in_register(code.load(I64, following))
            self._add_entry(code, offsets, entry + 2 * self.encoding.terms, sums)

        with code.branches((flags & LAST).compare("==", 0)) as (more_to_come, complete):
            with more_to_come:
                for number, total in enumerate(sums):
                    code.store(total.value, kept + number * size)
            with complete:
                for offset in range(rows):
                    position = (row + offset, column)
                    own = sums[offset * self.width : (offset + 1) * self.width]
                    finish([total.value for total in own], position)
                    if self.prefetches:
                        finish.prefetch(position, self.width)

    def _add_entry(
        self, code: Code, offsets: Value, weights: Value, sums: Sequence[Variable]
    ) -> None:
        is_integer = self.encoding.is_integer
        starts = [code.scratch + ((offsets >> 16 * i) & 0xFFFF) for i in range(self.encoding.terms)]
        for vectors in self._inputs(code, starts):
            for row in range(self.encoding.rows):
                weight = code.load(I32 if is_integer else F32, weights).splat()
                weights += 4
                own = sums[row * self.width : (row + 1) * self.width]
                for total, vector in zip(own, vectors, strict=False):
                    if is_integer:
                        total.value = int8.add_dot4(code, total.value, vector, weight)
                    else:
                        total.value += vector * weight

    def _inputs(self, code: Code, starts: Sequence[Value]) -> Iterator[Iterable[Value]]:
        """Load what each weight multiplies, lazily, as early loads would run out of registers."""
        size, kind = (
            code.target.vector_bytes,
            code.integers if self.encoding.is_integer else code.floats,
        )
        if self.encoding.gathered == 1:
            for start in map(code.in_register, starts):
                yield [code.load(kind, start + number * size) for number in range(self.width)]
        else:
            fours = (
                [code.load(code.bytes, start + number * size) for start in starts]
                for number in range(ceil_div(self.width, 4))
            )
            yield (vector for four in fours for vector in int8.interleave(four))


class _Entries(NamedTuple):
    """The next entry. Its offsets are loaded an entry early, and at once, which saves 7%."""

    address: Variable
    offsets: Variable


class _Tile(NamedTuple):
    """The addresses of a tile's first column, and of the byte that pads."""

    source: Value
    masks: Value
    padding: Value
