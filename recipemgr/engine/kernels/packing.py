"""A weight matrix as the spmm kernel reads it: only its non-zeros, in the order of use.

The matrix has a row for each output channel, and a column for each input of an output. Its
columns are cut into *blocks*, so that the inputs of a block stay in the first-level cache. Within a
block, each row that has non-zeros gets a *record*, which owns a run of *entries*. An entry is
some weights, and the offsets in the panel of the inputs that they multiply. The *panel* is
the copy of a block's inputs that the kernel works on.

               block 0      block 1          records          entries (offset, weight)
    row 0    [ . a . b ]  [ . . c . ]        block 0: row 0   (1, a) (3, b)
    row 1    [ . . . . ]  [ d . . e ]        block 1: row 0   (2, c)
                                                      row 1   (0, d) (3, e)
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Array, View, advanced, ceil_div, constant

FIRST, LAST = 1, 2  # a record's flags: whether it is its row's first, and whether its last
BLOCK = np.dtype([("first_input", "i4"), ("inputs", "i4"), ("records", "i4")])
RECORD = np.dtype([("row", "i4"), ("size", "u2"), ("flags", "u2")])


class Encoding(NamedTuple):
    """What one entry holds.

    Attributes:
        rows: The neighbouring output channels that share it, and so share each load.
        adjacent: The neighbouring inputs that the panel has interleaved into one lane.
        terms: The rows of the panel, from anywhere in it, that it reads.
    """

    name: str
    is_integer: bool
    rows: int = 1
    adjacent: int = 1
    terms: int = 1

    @property
    def gathered(self) -> int:
        """The terms that the kernel itself interleaves into one lane."""
        return 4 if self.is_integer and self.adjacent == 1 else 1

    @property
    def entry(self) -> np.dtype[np.void]:
        weights = 4 * self.rows * self.terms // self.gathered
        return np.dtype([("offsets", "u2", (self.terms,)), ("weights", "u1", (weights,))])


FLOAT_SPARSE = Encoding("sparse float", False, terms=4)
FLOAT_DENSE = Encoding("dense float", False, rows=4)
INT8_GATHERED = Encoding("sparse INT8", True, terms=4)
INT8_BLOCK4 = Encoding("block4 INT8", True, adjacent=4, terms=4)
INT8_DENSE = Encoding("dense INT8", True, rows=4, adjacent=4)
ENCODINGS = (FLOAT_SPARSE, FLOAT_DENSE, INT8_GATHERED, INT8_BLOCK4, INT8_DENSE)


class Blocking(NamedTuple):
    """How a matrix is cut up for the caches and the threads.

    Attributes:
        pitch: The bytes of a row of the panel.
        depth: The most rows that the panel has.
        bands: The runs of output channels, each of which is a product of its own.
    """

    pitch: int
    depth: int
    bands: int


class Band(NamedTuple):
    rows: range
    blocks: View
    records: View
    entries: View


@dataclass(frozen=True)
class Packed:
    bands: list[Band]


def count_entries(nonzero: Array, encoding: Encoding) -> int:
    """Estimate how many entries ``pack`` would make, given the mask of the non-zero weights."""
    return ceil_div(int(np.count_nonzero(_occupied(nonzero, encoding))), encoding.terms)


def _cells(matrix: Array, encoding: Encoding) -> Array:
    """Index the matrix by group of rows, row in the group, lane, and input in the lane."""
    rows, inputs = matrix.shape
    if missing := -inputs % encoding.adjacent:
        matrix = np.pad(matrix, [(0, 0), (0, missing)])
    return matrix.reshape(rows // encoding.rows, encoding.rows, -1, encoding.adjacent)


def _occupied(nonzero: Array, encoding: Encoding) -> Array:
    cells = np.ascontiguousarray(_cells(nonzero, encoding))
    lanes = cells.view(f"u{encoding.adjacent}")[..., 0]
    return np.asarray(lanes.any(axis=1))


def pack(
    matrix: Array, groups: int, encoding: Encoding, blocking: Blocking, target: Target
) -> Packed:
    """Pack a matrix whose ``groups`` runs of rows each have inputs of their own."""
    cells, occupied = _cells(matrix, encoding), _occupied(matrix != 0, encoding)
    occupied[:, 0] |= ~occupied.any(axis=1)  # a row of zeros still has its bias to write
    rows, lanes_a_group = occupied.shape
    row, lane = np.divmod(np.flatnonzero(occupied), lanes_a_group)
    weights = cells[row, :, lane]
    lane += row // (rows // groups) * lanes_a_group
    lanes = groups * lanes_a_group
    depth = ceil_div(lanes, ceil_div(lanes, blocking.depth))  # so that no block is tiny
    block, place = np.divmod(lane, depth)

    # Non-zeros come sorted by row and then by block, so each run of both is a record.
    starts = np.flatnonzero(np.diff(row * lanes + block, prepend=-1))
    counts = np.diff(starts, append=len(row))
    offsets = (place * blocking.pitch).astype(np.uint16)[:, None]
    entries, counts = _entries(offsets, weights, counts, encoding, target)

    row, block = row[starts], block[starts]
    flags = FIRST * (np.diff(row, prepend=-1) > 0) + LAST * (np.diff(row, append=rows) > 0)
    edges = np.linspace(0, rows, min(blocking.bands, rows) + 1).astype(int)
    band = np.searchsorted(edges, row, side="right") - 1
    # Alike records run one after another, so that the CPU predicts their branches.
    order = np.lexsort((counts, flags, block, band))
    records = np.empty(len(order), RECORD)
    records["row"], records["flags"] = row[order] * encoding.rows, flags[order]
    records["size"] = counts[order] * entries.itemsize
    entries = entries.view(f"V{entries.itemsize}")[_runs(counts, order)]

    all_records, all_entries = constant(records), constant(entries)
    record_edges = np.searchsorted(band[order], np.arange(len(edges)))
    entry_edges = np.append(0, np.cumsum(records["size"], dtype=np.int64))[record_edges]
    bands = []
    for number, (first, end) in enumerate(itertools.pairwise(record_edges.tolist())):
        blocks = _block_table(block[order[first:end]], depth, lanes, encoding)
        channels = range(*(edges[number : number + 2] * encoding.rows))
        own_records = advanced(all_records, first * RECORD.itemsize)
        own_entries = advanced(all_entries, int(entry_edges[number]))
        bands.append(Band(channels, constant(blocks), own_records, own_entries))
    return Packed(bands)


def _entries(
    offsets: Array, weights: Array, counts: Array, encoding: Encoding, target: Target
) -> tuple[Array, Array]:
    """Make the entries for records of ``counts`` non-zeros, and count each record's entries."""
    can_saturate = encoding.is_integer and target.dot == "pairs"
    if can_saturate and encoding.adjacent > 1:
        offsets, weights, counts = _without_saturation(offsets, weights, counts)
    if encoding.terms > 1:
        offsets, weights, counts = _in_fours(offsets, weights, counts)
    if can_saturate and encoding.gathered > 1:
        offsets, weights = _paired_by_sign(offsets, weights, counts)
        offsets, weights, counts = _without_saturation(offsets, weights, counts)
    entries = np.empty(len(offsets), encoding.entry)
    entries["offsets"] = offsets
    entries["weights"] = np.ascontiguousarray(weights).reshape(len(offsets), -1).view(np.uint8)
    return entries, counts


def _block_table(block_of_record: Array, depth: int, lanes: int, encoding: Encoding) -> Array:
    """Make a ``BLOCK`` for each block that a band has records in. The last may be less deep."""
    used, sizes = np.unique(block_of_record, return_counts=True)
    blocks = np.empty(len(used), BLOCK)
    blocks["first_input"] = used * depth * encoding.adjacent
    blocks["inputs"] = np.minimum(depth, lanes - used * depth) * encoding.adjacent
    blocks["records"] = sizes
    return blocks


def _starts(counts: Array) -> Array:
    starts: Array = np.cumsum(counts) - counts
    return starts


def _runs(counts: Array, order: Array) -> Array:
    """Find the indices that put runs of ``counts`` items into ``order``."""
    shifts = _starts(counts)[order] - _starts(counts[order])
    return np.asarray(np.repeat(shifts, counts[order]) + np.arange(counts.sum()))


def _in_fours(offsets: Array, weights: Array, counts: Array) -> tuple[Array, Array, Array]:
    """Join each record's entries four at a time, and fill up its last with zeros."""
    sizes = -(-counts // 4)
    places = np.repeat(4 * _starts(sizes) - _starts(counts), counts) + np.arange(len(offsets))

    def spread(items: Array) -> Array:
        filled = np.zeros((4 * sizes.sum(), *items.shape[1:]), items.dtype)
        filled[places] = items
        return filled.reshape(sizes.sum(), -1)

    return spread(offsets), spread(weights), sizes


def _paired_by_sign(offsets: Array, weights: Array, counts: Array) -> tuple[Array, Array]:
    """Put each record's lowest weight beside its highest, and so on inwards.

    Weights of opposite signs cannot saturate a pair's sum, and those left over are the smallest.
    """
    sizes = 4 * counts
    start, size = np.repeat(_starts(sizes), sizes), np.repeat(sizes, sizes)
    ascending = np.argsort(start * 256 + weights.ravel(), kind="stable")
    pair, is_second = np.divmod(np.arange(len(start)) - start, 2)
    order = ascending[start + np.where(is_second, size - 1 - pair, pair)].reshape(-1, 4)
    return offsets.ravel()[order], weights.ravel()[order]


def _without_saturation(offsets: Array, weights: Array, counts: Array) -> tuple[Array, ...]:
    """Where 255 times a pair's sum could overflow 16 bits, split the entry into two halves."""
    pair_sums = weights[..., 0::2].astype(np.int16) + weights[..., 1::2]
    risky = (np.abs(pair_sums) > 128).reshape(len(weights), -1).any(axis=1)
    offsets, weights = (np.repeat(part, 1 + risky, axis=0) for part in (offsets, weights))
    first = _starts(np.asarray(1 + risky))[risky]
    weights[first] //= 2
    weights[first + 1] -= weights[first]
    return offsets, weights, counts + np.add.reduceat(risky, _starts(counts), dtype=np.int64)
