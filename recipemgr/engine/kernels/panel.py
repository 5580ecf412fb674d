"""Copying a layer's inputs to the *panel*, in the order and the form that its products read.

An *input* is a row of the source and a shift along it, so the taps of a convolution are only more
inputs. Where a shift crosses the image's border, a mask puts the padding in. A *tile* is a few
vectors of neighbouring columns. A row of the panel is one input's part of a tile or, for a dot
product of bytes, that of four inputs, interleaved:

    source   channel 0  a0 a1 a2 ...        panel   row 0  [a0 b0 c0 d0] [a1 b1 c1 d1] ...
             channel 1  b0 b1 b2 ...                row 1  [e0 f0 g0 h0] [e1 f1 g1 h1] ...
             ...
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from recipemgr.engine.kernels import int8
from recipemgr.engine.kernels.code import I8, I32, Code, Value, Variable, vector_of
from recipemgr.engine.kernels.jit import Argument, listed
from recipemgr.engine.kernels.sizes import is_symbolic, typical
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import LINE, View, ceil_div

INPUT = np.dtype([("row", "i4"), ("tap", "i4")])
"""Where an input's first column is: a row of the source, and the bytes into the list of taps."""
TAP_BYTES = 16


class Source(NamedTuple):
    """The activations of a matrix product.

    Attributes:
        inputs: An ``INPUT`` for each column of the weights.
        taps: For each tap its offset in the source, and that of its mask. Empty with no shift.
        masks: A byte for each kind of tap and column, which is 0 in the padding.
        padding: For integers, the one byte that stands for zero.
        reach: The longest shift, in bytes.
        in_fours: Whether each four neighbouring inputs are one tap of neighbouring rows.
    """

    matrix: View
    columns: int
    inputs: View
    taps: Sequence[int] = ()
    masks: View | None = None
    padding: View | None = None
    reach: int = 0
    in_fours: bool = False


def column_ranges(
    columns: int, is_integer: bool, threads: int, target: Target, tile: int = 1
) -> list[tuple[int, int]]:
    """Divide the vectors among the threads, unless they are too few to share out evenly.

    A thread that keeps to its columns, layer after layer, finds their inputs in its own cache. But
    with fewer than four lines each, the cores' prefetchers take each other's lines. A symbolic
    number of vectors is filled up to whole tiles.
    """
    vectors = ceil_div(columns, target.lanes)
    line = unit = LINE // target.lanes // (1 if is_integer else 4)
    if is_symbolic(columns):
        unit = tile
        vectors = ceil_div(columns, tile * target.lanes) * tile
    edges = [
        (2 * part * vectors + threads * unit) // (2 * threads * unit) * unit
        for part in range(threads)
    ]
    ranges = list(itertools.pairwise([*edges, vectors]))
    sizes = [typical(end - start) for start, end in ranges]
    is_even = min(sizes) >= 4 * line and max(sizes) <= 1.25 * sum(sizes) / threads
    return ranges if is_even else [(0, vectors)]


class Fill(NamedTuple):
    """How a kernel fills its panel.

    Attributes:
        adjacent: The inputs that are interleaved into one row of the panel.
        looked_up: How many of those are looked up in the table. The others are the next rows.
        flips_sign: Whether bytes change between signed and unsigned, to suit the dot product.
    """

    is_integer: bool
    adjacent: int
    looked_up: int
    has_taps: bool
    is_masked: bool
    flips_sign: bool


def fill_of(source: Source, adjacent: int, target: Target) -> tuple[Fill, list[Argument]]:
    """Describe how ``source`` gets to the panel, and list the arguments for that."""
    dtype = source.matrix.dtype
    is_integer = dtype.itemsize == 1
    looked_up = 1 if source.in_fours else adjacent
    flips = is_integer and (dtype == np.int8) != int8.takes_signed_activations(target)
    optional = (view or source.inputs for view in (source.masks, source.padding))
    arguments: list[Argument] = [source.matrix, source.matrix.strides[0], source.inputs, *optional]
    fill = Fill(is_integer, adjacent, looked_up, bool(source.taps), bool(source.masks), flips)
    return fill, arguments + listed(source.taps)


class Filler:
    """A fill inside a kernel. It takes the next arguments, as ``fill_of`` lists them."""

    def __init__(self, code: Code, fill: Fill) -> None:
        self._code, self._fill = code, fill
        self._source, self._row_stride, self._inputs, self._masks, padding = code.arguments(5)
        self._taps, _ = code.listed()
        self._padding = (
            code.load(I8, padding).splat() if fill.is_masked and fill.is_integer else None
        )

    def __call__(
        self, panel: Value, pitch: int, width: int, first: Value, count: Value, column: Value
    ) -> None:
        """Copy ``width`` vectors from ``column`` on, of ``count`` inputs from the ``first`` on."""
        code, fill, size = self._code, self._fill, self._code.target.vector_bytes
        source = code.in_register(self._source + column * (1 if fill.is_integer else 4))
        masks, table = self._masks + column, self._inputs + first * INPUT.itemsize
        panel_row = Variable(panel)
        step = fill.adjacent * INPUT.itemsize
        for entry in code.range(table, table + count * INPUT.itemsize, step):
            entries = [entry + number * INPUT.itemsize for number in range(fill.looked_up)]
            rows = [source + code.load_offset(I32, own) * self._row_stride for own in entries]
            kept = []
            for number, own in enumerate(entries if fill.has_taps else ()):
                shift, mask = code.entries(self._taps + code.load_offset(I32, own + 4), 2)
                rows[number] += shift
                kept += [masks + mask] * fill.is_masked
            rows += [rows[0] + self._row_stride * n for n in range(fill.looked_up, fill.adjacent)]
            for number in range(ceil_div(width, 4) if fill.is_integer else width):
                vectors = self._read(rows, kept, number)
                if fill.adjacent > 1:
                    vectors = int8.interleave(vectors)[: width - 4 * number]
                for place, vector in enumerate(vectors, start=number * fill.adjacent):
                    code.store(vector, panel_row.value + place * size)
            panel_row.value += pitch

    def _read(self, rows: list[Value], masks: list[Value], number: int) -> list[Value]:
        """Load one vector of each row, with the padding put in."""
        code, size, lanes = self._code, self._code.target.vector_bytes, self._code.target.lanes
        if not self._fill.is_integer:
            vector = code.load(code.integers, rows[0] + number * size)
            if masks:  # not by multiplying: what lies beyond the border may be NaN
                vector &= code.load(vector_of(I8, lanes), masks[0] + number * lanes).to(I32)
            return [vector]
        vectors = [code.load(code.bytes, row + number * size) for row in rows]
        if self._padding:
            kept = [code.load(code.bytes, mask + number * size) for mask in masks]
            vectors = [
                int8.masked(vector, kept[place % len(kept)], self._padding)
                for place, vector in enumerate(vectors)
            ]
        flipped = (vector ^ -128 if self._fill.flips_sign else vector for vector in vectors)
        return list(map(int8.prepare_for_interleave, flipped))
