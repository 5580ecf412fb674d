"""A Linear layer's weights as streams of bytes, which its kernel reads once, in order.

A *cell* is 32 bits of one output's weights: one float, or two or four integers. The *depth* of
a matrix is its number of cells for each output. The depth is cut into *blocks*, so that a block of
a tile's inputs stays in a near cache, and the outputs into *bands*.

The dense stream holds every cell: for each block, for each few outputs, for each step in depth.

The sparse stream holds only the cells that are not zero. Within a block and a band, the outputs
are sorted by how many they have, and taken four at a time, as a *group*:

    4 x uint16    uint64     4 x uint16   4 x cell    4 x uint16   4 x cell    ...
    the outputs   the size   offsets      weights     offsets      weights
    `------- header -----'   `------ entry ------'    `------ entry ------'

An entry has one cell for each of the four outputs, and the offset of its inputs in the block.
Where single zeros leave few cells empty, a *gathered* cell has the weights of any four inputs
instead of four neighbours, and so four offsets.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recipemgr.engine.kernels.packing import in_fours, run_starts, without_saturation
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Array, View, ceil_div, constant, round_up
from recipemgr.engine.tokens.kernels.dots import TILE, dense_rows

# In outputs. The sums of a band wait in the first-level cache for the epilogue. Where none has to
# wait, a wide band puts more groups of one size in a row, so the end of their loop is predicted.
BAND, _WIDE_BAND, GROUP = 128, 1024, 4
OUTPUT_STEP = 16  # a dense stream's outputs are filled up to a multiple of it, with rows of zeros
HEADER_BYTES = 16
# Bytes. Dense products read their inputs in order, and slowly enough for the second-level cache.
_DENSE_BLOCK = 2**18


def dense_span(target: Target) -> int:
    """Count the outputs whose cells lie together in the dense stream."""
    return max(target.lanes, dense_rows(target))


def entry_bytes(terms: int) -> int:
    """Give the size of an entry whose cells have so many offsets each."""
    return GROUP * (2 * terms + 4)


@dataclass(frozen=True)
class PackedLinear:
    """The two streams, either of which may be missing.

    Attributes:
        terms: The offsets of each sparse cell: 1, or 4 if they are gathered. It is 0 with none.
        depth: That of the matrix, and ``block`` that of a block.
        outputs: Those of the streams, with any rows of zeros, and ``band`` those of a band.
        is_fused: Whether the epilogue is to take each group's sums as they are ready.
    """

    dense: View | None
    sparse: View | None
    terms: int
    depth: int
    block: int
    outputs: int
    band: int
    is_fused: bool


class _Sparse(NamedTuple):
    """A block's cells, output by output. Gathered cells have their four offsets in 64 bits."""

    offsets: Array
    cells: Array
    counts: Array


def pack_linear(matrix: Array, target: Target, in_any_order: bool) -> PackedLinear:
    """Pack a matrix of float32, int16 or int8, with a row for each output, in its fastest form.

    Args:
        in_any_order: Whether the epilogue can take the outputs in any order.
    """
    cells = _cells(matrix)
    by_pairs = matrix.dtype == np.int8 and target.dot == "pairs"
    terms = _fastest_form(cells, matrix.dtype == np.int8, target)
    cells = cells[:, : round_up(len(matrix), GROUP)] if terms else cells
    is_fused = bool(terms) and in_any_order and cells.shape[1] == len(matrix)
    band = _WIDE_BAND if is_fused else BAND
    step = (4 if terms == 4 else TILE) * target.vector_bytes  # of a block's inputs, for each cell
    depth = len(cells)
    room = min(target.cache * 3 // 4, 2**16) if terms or target.dot != "vnni" else _DENSE_BLOCK
    block = ceil_div(depth, ceil_div(depth, room // step))
    dense, sparse = [], []
    for start in range(0, depth, block):
        part, offsets = cells[start : start + block], np.arange(4 * block, dtype=np.uint16)
        offsets = offsets[: len(part) * max(terms, 1)] * np.uint16(target.vector_bytes)
        if terms == 4:
            singles = _not_zero(part.T.copy().view(np.int8), offsets)
            sparse.append(_Sparse(*in_fours(*singles, by_pairs)))
            continue
        parts = [*without_saturation(part)] if by_pairs else [part]
        if not terms:
            dense.append(parts.pop(0).reshape(len(part), -1, dense_span(target)).swapaxes(0, 1))
        if parts:
            sparse.append(_not_zero(np.concatenate(parts).T.copy(), np.tile(offsets, len(parts))))
    streams = _joined(dense), _joined([_stream(part, band) for part in sparse])
    return PackedLinear(
        *streams, terms or int(by_pairs), depth, block, cells.shape[1], band, is_fused
    )


def _fastest_form(cells: Array, is_integer: bool, target: Target) -> int:
    """Choose the offsets of each cell, 0 being dense, by the time of a cell against a dense one.

    A sparse cell costs a load for each product, and a gathered one shuffles besides. Both waste
    the lanes that a text's last vector leaves idle, which dense cells do not.
    """
    by_pairs = is_integer and target.dot == "pairs"
    times = {0: cells.size, 1: np.count_nonzero(cells) * (1.2 if by_pairs else 1.75)}
    if is_integer:
        quick, slow = (1.65, 2.9) if by_pairs else (3.3, 5.2)
        each = quick if target.quick_shuffles else slow
        times[4] = (np.count_nonzero(cells.view(np.uint8)) / 4 + cells.size / 150) * each
    return min(times, key=times.__getitem__)


def _joined(blocks: Sequence[Array]) -> View | None:
    return constant(np.concatenate([block.ravel() for block in blocks])) if blocks else None


def _cells(matrix: Array) -> Array:
    """Give the cells as uint32, by depth and then by output."""
    outputs, inputs = matrix.shape
    each = 4 // matrix.itemsize
    cells = np.zeros((ceil_div(inputs, each), round_up(outputs, OUTPUT_STEP), each), matrix.dtype)
    for number in range(each):
        part = matrix.T[number::each]
        cells[: len(part), :outputs, number] = part
    if matrix.dtype == np.float32:
        cells += 0  # which turns a negative zero into one with no bits set
    return cells.view(np.uint32)[..., 0]


def _not_zero(block: Array, offsets: Array) -> _Sparse:
    """List the elements of a block that are not zero, given the offset of each of its columns."""
    found = np.flatnonzero(block != 0)
    counts = np.bincount(found // len(offsets), minlength=len(block))
    return _Sparse(offsets[found % len(offsets)], block.ravel()[found], counts)


def _stream(sparse: _Sparse, band: int) -> Array:
    """Lay one block's cells out in groups."""
    counts, terms = sparse.counts, sparse.offsets.itemsize // 2
    size, outputs = entry_bytes(terms), np.arange(len(counts))
    by_group = np.lexsort((counts, outputs // band)).reshape(-1, GROUP)
    sizes = counts[by_group[:, -1]] * size
    starts = run_starts(sizes + HEADER_BYTES)

    words = np.zeros((starts[-1] + sizes[-1] + HEADER_BYTES) // 4, np.uint32)
    words.view(np.uint16)[starts[:, None] // 2 + np.arange(GROUP)] = by_group % band
    words[starts // 4 + 2] = sizes
    group, member = np.divmod(by_group.ravel().argsort(), GROUP)
    # Where the entries would begin if all the cells before an output's own were in its group.
    origins = starts[group] + HEADER_BYTES - run_starts(counts) * size
    entries, member = origins.repeat(counts) + np.arange(counts.sum()) * size, member.repeat(counts)
    words.view(sparse.offsets.dtype)[entries // (2 * terms) + member] = sparse.offsets
    words[(entries + size) // 4 - GROUP + member] = sparse.cells
    return words
