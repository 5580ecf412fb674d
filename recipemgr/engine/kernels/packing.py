"""A weight matrix as the spmm kernel reads it: only its non-zeros, in the order of use.

The matrix has a row for each output channel, and a column for each input of an output. A *cell*
is the weights that one instruction multiplies by one row of the panel: a float, or four bytes. The
columns are cut into *blocks*, whose panel fits the first-level cache. Within a block, a few rows
make a *record*, which owns a run of *entries* of each of two kinds. An entry has a cell for each
row, and the offsets in the panel of what they multiply. In a *separate* entry each row has an
offset of its own. In a *shared* entry neighbouring rows have the same, so one load serves them.

    panel row   0 1 2 3 4
    row 0     [ a . b c . ]        shared     (0: a d)
    row 1     [ d e . . f ]        separate   (2: b, 1: e) (3: c, 4: f)

Loads are what limits a sparse product. Rows with as many non-zeros go together, so that none waits
for another, and alike records follow one another, so that the CPU predicts their loops.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Array, View, ceil_div, constant

_WORTH_SHARING = 0.15  # of the cells must be non-zero, for shared entries to repay their loop
_CANDIDATES = 64  # rows, among which each finds its partner
_UNEVEN = 2  # the shared non-zeros that make up for one by which partners differ in length
FIRST, LAST = 1, 2  # a block's flags: whether it is the first of its rows, and whether the last
BLOCK = np.dtype([("first_input", "i4"), ("inputs", "i4"), ("records", "i4"), ("flags", "i4")])


class Encoding(NamedTuple):
    """What the entries hold.

    Attributes:
        adjacent: The neighbouring inputs of a cell, which the panel has interleaved.
        sharers: The rows that have one offset in a shared entry. With 0 there are no such entries.
        terms: The offsets of each row in a separate entry. With 0 there are no such entries, and
            with 4 the kernel itself interleaves those rows of the panel.
        rows: The output channels of a record.
    """

    name: str
    is_integer: bool
    adjacent: int = 1
    sharers: int = 2
    terms: int = 1
    rows: int = 4

    @property
    def gathered(self) -> int:
        """The rows of the panel that the kernel interleaves into one lane."""
        return max(self.terms, 1)

    @property
    def record(self) -> np.dtype[np.void]:
        """The bytes of a record's entries of each kind, and its rows, which may repeat."""
        return np.dtype([("shared", "u2"), ("separate", "u2"), ("rows", "i4", (self.rows,))])

    def entry(self, is_shared: bool) -> np.dtype[np.void]:
        """Describe an entry of one kind."""
        offsets = self.rows // (max(self.sharers, 1) if is_shared else 1) * self.gathered
        return np.dtype([("offsets", "u2", (offsets,)), ("cells", "u4", (self.rows,))])


# With no shared entries, a row's floats are added in one order however the matrix is cut up.
FLOAT_SPARSE = Encoding("sparse float", False, sharers=0)
FLOAT_DENSE = Encoding("dense float", False, sharers=4, terms=0)
INT8_GATHERED = Encoding("sparse INT8", True, terms=4)
INT8_BLOCK4 = Encoding("block4 INT8", True, adjacent=4)
INT8_DENSE = Encoding("dense INT8", True, adjacent=4, sharers=4, terms=0)
ENCODINGS = (FLOAT_SPARSE, FLOAT_DENSE, INT8_GATHERED, INT8_BLOCK4, INT8_DENSE)


class Blocking(NamedTuple):
    """How a matrix is cut up for the caches and the threads.

    Attributes:
        pitch: The bytes of a row of the panel.
        depth: The rows that the panel has.
        bands: The runs of output channels, each of which is a product of its own.
    """

    pitch: int
    depth: int
    bands: int


class Band(NamedTuple):
    rows: range
    blocks: View
    records: View
    shared: View
    separate: View


@dataclass(frozen=True)
class Packed:
    """A packed matrix. It has partial sums if its rows go through several blocks."""

    bands: list[Band]
    has_partial_sums: bool

    @property
    def has_shared(self) -> bool:
        return any(band.shared.size for band in self.bands)


def cells_of(matrix: Array, adjacent: int) -> Array:
    """See each ``adjacent`` neighbours of a row as one unsigned integer, which is 0 if all are."""
    if matrix.dtype.kind == "f":
        matrix = matrix + np.float32(0)  # which turns -0 into 0
    if missing := -matrix.shape[1] % adjacent:
        matrix = np.pad(matrix, [(0, 0), (0, missing)])
    return np.ascontiguousarray(matrix).view(f"u{matrix.itemsize * adjacent}")


def pack(
    matrix: Array, groups: int, encoding: Encoding, blocking: Blocking, target: Target
) -> Packed:
    """Pack a matrix whose ``groups`` runs of rows each have inputs of their own."""
    cells = cells_of(matrix, encoding.adjacent).reshape(groups, len(matrix) // groups, -1)
    _, rows, lanes = cells.shape
    # A band is some whole groups or, if there is only one, some of its rows.
    size, unit = (len(matrix), rows if groups > 1 else encoding.rows)
    units = ceil_div(size, unit)
    edges = np.linspace(0, units, min(blocking.bands, units) + 1).astype(int) * unit
    bands = []
    for start, stop in itertools.pairwise(np.minimum(edges, size).tolist()):
        own = cells[start // rows : stop // rows] if groups > 1 else cells[:, start:stop]
        first_lane = start // rows * lanes
        bands.append(_band(own, range(start, stop), first_lane, encoding, blocking, target))
    return Packed(bands, lanes > blocking.depth)


def _band(
    cells: Array,
    channels: range,
    first_lane: int,
    encoding: Encoding,
    blocking: Blocking,
    target: Target,
) -> Band:
    groups, rows, lanes = cells.shape
    depth, count = blocking.depth, ceil_div(lanes, blocking.depth)
    if missing := count * depth - lanes:
        cells = np.pad(cells, [(0, 0), (0, 0), (0, missing)])
    cells = cells.reshape(groups, rows, count, depth).swapaxes(1, 2).reshape(-1, rows, depth)
    offsets = (np.arange(depth) * blocking.pitch).astype(np.uint16)
    can_saturate = encoding.is_integer and target.dot == "pairs"
    if can_saturate and encoding.adjacent > 1:
        cells, offsets = np.concatenate(without_saturation(cells), axis=-1), np.tile(offsets, 2)

    order = _records(cells, encoding)
    is_shared = _shared_cells(_of_rows(cells != 0, order), encoding)
    if encoding.terms and is_shared.any():
        alike = np.argsort(is_shared[:, :, 0].sum(axis=-1), axis=-1, kind="stable")
        order, is_shared = _of_rows(order, alike), _of_rows(is_shared, alike)
    # From here on the axes are: block, record, row of the record, and row of the panel.
    cells = _of_rows(cells, order)
    records = np.zeros(order.shape[:2], encoding.record)
    group, block = np.divmod(np.arange(len(cells)), count)
    records["rows"] = order + (channels.start + group * rows)[:, None, None]
    shared, sizes = _shared_entries(cells, is_shared, offsets, encoding)
    records["shared"] = sizes.reshape(records.shape) * shared.itemsize
    separate = np.empty(0, encoding.entry(is_shared=False))
    if encoding.terms:
        left = (cells != 0) & ~is_shared.repeat(max(encoding.sharers, 1), axis=2)
        separate, sizes = _separate_entries(cells, left, offsets, encoding, can_saturate)
        records["separate"] = sizes.reshape(records.shape) * separate.itemsize

    blocks = np.empty(len(cells), BLOCK)
    blocks["first_input"] = (first_lane + group * lanes + block * depth) * encoding.adjacent
    blocks["inputs"] = np.minimum(depth, lanes - block * depth) * encoding.adjacent
    blocks["flags"] = FIRST * (block == 0) + LAST * (block == count - 1)
    is_needed = (records["shared"] > 0) | (records["separate"] > 0) | (blocks["flags"] > 0)[:, None]
    blocks["records"] = is_needed.sum(axis=1)
    tables = (blocks[blocks["records"] > 0], records[is_needed], shared, separate)
    return Band(channels, *(constant(table.view(f"V{table.itemsize}")) for table in tables))


def _records(cells: Array, encoding: Encoding) -> Array:
    """Choose the rows of each record of each block. Without separate entries, they are in order."""
    blocks, rows, _ = cells.shape
    order = np.broadcast_to(np.arange(rows), (blocks, rows))
    if encoding.terms:
        order = np.argsort(np.count_nonzero(cells, axis=-1), axis=-1, kind="stable")
    order = np.pad(order, [(0, 0), (0, -rows % encoding.rows)], "edge")
    if (
        encoding.terms
        and encoding.sharers
        and np.count_nonzero(cells) >= _WORTH_SHARING * cells.size
    ):
        order = _paired_by_overlap(cells != 0, order)
    return order.reshape(blocks, -1, encoding.rows)


def _paired_by_overlap(occupied: Array, order: Array) -> Array:
    """Reorder each few rows, so that neighbours have many non-zeros in the same places."""
    if not (count := occupied.shape[1] // _CANDIDATES * _CANDIDATES):
        return order
    rows = order[:, :count].reshape(-1, _CANDIDATES)
    bits = (
        _of_rows(occupied, order[:, :count])
        .reshape(-1, _CANDIDATES, occupied.shape[-1])
        .astype(np.float32)
    )
    merits = bits @ bits.swapaxes(1, 2)
    sizes, groups = merits.diagonal(0, 1, 2).copy(), np.arange(len(merits))
    merits -= _UNEVEN * abs(sizes[:, :, None] - sizes[:, None])
    is_taken, paired = np.zeros(sizes.shape, bool), np.empty_like(rows)

    def take(place: int, scores: Array) -> Array:
        picks: Array = np.where(is_taken, -np.inf, scores).argmax(axis=1)
        is_taken[groups, picks], paired[:, place] = True, rows[groups, picks]
        return picks

    for place in range(0, _CANDIDATES, 2):  # the shortest row that is left, and its best partner
        take(place + 1, merits[groups, take(place, -sizes)])
    return np.concatenate([paired.reshape(len(order), -1), order[:, count:]], axis=1)


def _of_rows(by_block: Array, rows: Array) -> Array:
    """Pick the given rows of each block."""
    blocks = np.arange(len(rows)).reshape(-1, *[1] * (rows.ndim - 1))
    return np.asarray(by_block[blocks, rows])


def _shared_cells(occupied: Array, encoding: Encoding) -> Array:
    """Mark the rows of the panel that go into shared entries, for each run of sharers."""
    blocks, records, _, depth = occupied.shape
    runs = occupied.reshape(blocks, records, -1, max(encoding.sharers, 1), depth)
    if not encoding.terms:
        return np.asarray(runs.any(axis=3))
    if not encoding.sharers or np.count_nonzero(occupied) < _WORTH_SHARING * occupied.size:
        return np.zeros_like(runs[:, :, :, 0])
    is_shared = np.asarray(runs.all(axis=3))
    # The runs of a record need as many whole entries, so some give up their last.
    numbers = is_shared.cumsum(axis=-1, dtype=np.int16)
    kept = numbers[..., -1:].min(axis=2, keepdims=True) // encoding.terms * encoding.terms
    return np.asarray(is_shared & (numbers <= kept))


def _shared_entries(
    cells: Array, is_shared: Array, offsets: Array, encoding: Encoding
) -> tuple[Array, Array]:
    """Make the shared entries, and count those of each record."""
    sizes, terms = is_shared[:, :, 0].sum(axis=-1).ravel(), encoding.gathered
    entries, depth = np.empty(sizes.sum() // terms, encoding.entry(is_shared=True)), len(offsets)
    for run in range(is_shared.shape[2] if encoding.sharers else 0):
        record = np.repeat(np.arange(0, len(sizes) * depth, depth), sizes)
        lane = np.flatnonzero(is_shared[:, :, run]) - record
        entries["offsets"][:, run * terms : (run + 1) * terms] = offsets[lane].reshape(-1, terms)
        first = record * encoding.rows + lane
        for row in range(run * encoding.sharers, (run + 1) * encoding.sharers):
            entries["cells"][:, row] = cells.ravel()[row * depth :][first].view(np.uint32)
    return entries, sizes // terms


def _separate_entries(
    cells: Array, occupied: Array, offsets: Array, encoding: Encoding, can_saturate: bool
) -> tuple[Array, Array]:
    """Make the separate entries, and count those of each record."""
    places, counts = np.flatnonzero(occupied), occupied.sum(axis=-1).ravel()
    offsets, weights = offsets[places % len(offsets)], cells.ravel()[places]
    if encoding.terms > 1:
        offsets, weights, counts = in_fours(offsets, weights.view(np.int8), counts, can_saturate)
    # Each row of a record is filled up with zeros to the length of the longest.
    sizes = counts.reshape(-1, encoding.rows).max(axis=1)
    first_slots = (run_starts(sizes)[:, None] * encoding.rows + np.arange(encoding.rows)).ravel()
    slots = np.repeat(first_slots - encoding.rows * run_starts(counts), counts)
    slots += encoding.rows * np.arange(len(weights))
    entries = np.empty(sizes.sum(), encoding.entry(is_shared=False))
    for name, items in (("offsets", offsets), ("cells", weights)):
        spread = np.zeros(len(entries) * encoding.rows, items.dtype)
        spread[slots] = items
        entries[name] = spread.view(entries[name].dtype).reshape(entries[name].shape)
    return entries, sizes


def run_starts(counts: Array) -> Array:
    """Give where each run begins, if runs of these lengths follow one another."""
    starts: Array = np.cumsum(counts) - counts
    return starts


def in_fours(
    offsets: Array, weights: Array, counts: Array, can_saturate: bool
) -> tuple[Array, Array, Array]:
    """Join each row's single bytes into cells of four, and their offsets into 64 bits."""
    sizes = -(-counts // 4)
    places = np.repeat(4 * run_starts(sizes) - run_starts(counts), counts) + np.arange(len(offsets))

    def spread(items: Array) -> Array:
        filled = np.zeros(4 * sizes.sum(), items.dtype)
        filled[places] = items
        return filled

    offsets, weights = spread(offsets), spread(weights)
    if not can_saturate:
        return offsets.view(np.uint64), weights.view(np.uint32), sizes
    order = _paired_by_sign(weights, 4 * sizes)
    halves = np.stack(without_saturation(weights[order].view(np.uint32)), axis=1)
    is_kept = halves != 0
    rows = np.repeat(np.arange(len(sizes)), 2 * sizes)[is_kept.ravel()]
    offsets = np.repeat(offsets[order].view(np.uint64), is_kept.sum(axis=1))
    return offsets, halves[is_kept], np.bincount(rows, minlength=len(sizes))


def _paired_by_sign(weights: Array, counts: Array) -> Array:
    """Find the order that puts each row's lowest weight beside its highest, and so on inwards.

    Weights of opposite signs cannot saturate a pair's sum, and those left over are the smallest.
    """
    start, size = np.repeat(run_starts(counts), counts), np.repeat(counts, counts)
    ascending = np.argsort(start * 256 + weights, kind="stable")
    pair, is_second = np.divmod(np.arange(len(start)) - start, 2)
    return np.asarray(ascending[start + np.where(is_second, size - 1 - pair, pair)])


def without_saturation(cells: Array) -> tuple[Array, Array]:
    """Split cells into two parts, in neither of which 255 times a pair's sum overflows 16 bits.

    The second part is 0 for most.
    """
    first, second = cells.copy(), np.zeros(cells.shape, cells.dtype)
    pairs = first.view(np.int16)
    risky = np.abs((pairs >> 8) + (pairs << 8 >> 8)) > 128
    places = np.flatnonzero(risky.view(np.uint16))
    weights = first.ravel()[places].view(np.int8)
    first.ravel()[places] = (weights // 2).view(np.uint32)
    second.ravel()[places] = (weights - weights // 2).view(np.uint32)
    return first, second
