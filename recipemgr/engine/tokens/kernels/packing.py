"""A Linear layer's weights as streams of bytes, which its kernel reads once, in order.

A *cell* is 32 bits of one output's weights: one float, or the bytes of four inputs. The *depth* of
a matrix is its number of cells for each output. The depth is cut into *blocks*, so that a block of
a tile's inputs stays in the first-level cache, and the outputs into *bands*.

The dense stream holds every cell: for each block, for each few outputs, for each step in depth.

The sparse stream holds only the cells that are not zero. Within a block and a band, the outputs
are sorted by how many they have, and taken four at a time, as a *group*:

    4 x uint8     uint32     4 x uint16   4 x cell    4 x uint16   4 x cell    ...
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

from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Array, View, ceil_div, constant, round_up
from recipemgr.engine.tokens.kernels.dots import TILE, dense_rows

BAND, GROUP = 128, 4  # outputs
OUTPUT_STEP = 8  # the outputs are filled up to a multiple of it, with rows of zeros
HEADER_BYTES = 8


def entry_bytes(terms: int) -> int:
    """Give the size of an entry whose cells have so many offsets each."""
    return GROUP * (2 * terms + 4)


@dataclass(frozen=True)
class PackedLinear:
    """The two streams, either of which may be missing.

    Attributes:
        terms: The offsets of each sparse cell: 1, or 4 if they are gathered. It is 0 with none.
        depth: That of the matrix, and ``block`` that of a block.
    """

    dense: View | None
    sparse: View | None
    terms: int
    depth: int
    block: int


class _Sparse(NamedTuple):
    """The cells of one block: for each its output, its inputs' rows in the block, its weights."""

    outputs: Array
    inputs: Array
    cells: Array


def pack_linear(matrix: Array, target: Target) -> PackedLinear:
    """Pack a matrix of float32 or int8, with a row for each output, in its fastest form."""
    cells = _cells(matrix)
    by_pairs = matrix.dtype == np.int8 and target.dot == "pairs"
    terms = _fastest_form(cells, matrix.dtype == np.int8, target)
    step = (4 if terms == 4 else TILE) * target.vector_bytes  # of a block's inputs, for each cell
    depth, outputs = cells.shape
    block = ceil_div(depth, ceil_div(depth, min(target.cache * 3 // 4, 2**16) // step))
    dense, sparse = [], []
    for start in range(0, depth, block):
        part = cells[start : start + block]
        if terms:
            found = _gathered(part) if terms == 4 else _not_zero(part)
            sparse.append(_without_saturation(found) if by_pairs else found)
            continue
        if by_pairs:
            rest = np.zeros_like(part)
            risky = _can_saturate(part)
            part[risky], rest[risky] = _halves(part[risky])
            sparse.append(_not_zero(rest))
        dense.append(part.reshape(len(part), -1, dense_rows(target)).swapaxes(0, 1))
    terms = terms or int(by_pairs)
    streams = dense, [_stream(each, outputs, target) for each in sparse]
    return PackedLinear(_joined(streams[0]), _joined(streams[1]), terms, depth, block)


def _fastest_form(cells: Array, is_integer: bool, target: Target) -> int:
    """Choose the offsets of each cell, 0 being dense, by the time of a cell against a dense one.

    A sparse cell costs a load for each product, and a gathered one shuffles besides.
    """
    by_pairs = is_integer and target.dot == "pairs"
    times = {0: cells.size, 1: np.count_nonzero(cells) * (1.2 if by_pairs else 1.45)}
    if is_integer:
        shuffles = 1.3 if target.quick_shuffles else 3.6
        each = 1.1 + shuffles / (2 if by_pairs else 1)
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


def _not_zero(block: Array) -> _Sparse:
    by_output = block.T.copy()
    found = np.flatnonzero(by_output != 0)
    outputs, inputs = np.divmod(found, by_output.shape[1])
    return _Sparse(outputs, inputs[:, None], by_output.ravel()[found])


def _gathered(block: Array) -> _Sparse:
    """Put each output's weights into cells, with its lowest beside its highest, and so on inwards.

    A pair of products whose weights have opposite signs cannot saturate.
    """
    by_output = block.T.copy().view(np.int8)
    found = np.flatnonzero(by_output != 0)
    outputs, weights = found // by_output.shape[1], by_output.ravel()[found]
    order = (outputs * 256 + weights).argsort(kind="stable")
    counts = np.bincount(outputs, minlength=len(by_output))
    sizes, rank = -(-counts // 4), np.arange(len(found)) - _starts(counts)[outputs]
    places = 4 * _starts(sizes)[outputs] + np.minimum(2 * rank, 2 * (counts[outputs] - rank) - 1)
    inputs, cells = np.zeros(4 * sizes.sum(), np.int64), np.zeros(4 * sizes.sum(), np.int8)
    inputs[places], cells[places] = found[order] % by_output.shape[1], weights[order]
    return _Sparse(
        np.arange(len(sizes)).repeat(sizes), inputs.reshape(-1, 4), cells.view(np.uint32)
    )


def _starts(counts: Array) -> Array:
    starts: Array = np.cumsum(counts) - counts
    return starts


def _can_saturate(cells: Array) -> Array:
    """Mark the cells in which 255 times the sum of a pair of weights overflows 16 bits."""
    weights = cells.view(np.int8).reshape(*cells.shape, 4)
    first, second = (weights[..., at].astype(np.int16) + weights[..., at + 1] for at in (0, 2))
    risky: Array = np.maximum(np.abs(first), np.abs(second)) > 128
    return risky


def _halves(cells: Array) -> tuple[Array, Array]:
    half = cells.view(np.int8) // 2
    return half.view(np.uint32), (cells.view(np.int8) - half).view(np.uint32)


def _without_saturation(sparse: _Sparse) -> _Sparse:
    """Split each cell that could saturate into two halves."""
    risky = _can_saturate(sparse.cells)
    outputs, inputs, cells = (np.repeat(part, 1 + risky, axis=0) for part in sparse)
    first = _starts(1 + risky)[risky]
    cells[first], cells[first + 1] = _halves(cells[first])
    return _Sparse(outputs, inputs, cells)


def _stream(sparse: _Sparse, outputs: int, target: Target) -> Array:
    """Lay one block's cells out in groups."""
    terms = sparse.inputs.shape[1]
    counts, size = np.bincount(sparse.outputs, minlength=outputs), entry_bytes(terms)
    by_group = np.lexsort((counts, np.arange(outputs) // BAND)).reshape(-1, GROUP)
    sizes = counts[by_group[:, -1]] * size
    starts = _starts(sizes + HEADER_BYTES)

    words = np.zeros((starts[-1] + sizes[-1] + HEADER_BYTES) // 4, np.uint32)
    words[starts // 4] = (by_group % BAND).astype(np.uint8).view(np.uint32).ravel()
    words[starts // 4 + 1] = sizes
    group, member = np.divmod(by_group.ravel().argsort(), GROUP)
    # Where the entries would begin if all the cells before an output's own were in its group.
    origins = starts[group] + HEADER_BYTES - _starts(counts) * size
    entries = origins[sparse.outputs] + np.arange(len(sparse.outputs)) * size
    member = member[sparse.outputs]
    places = (entries // 2 + member * terms)[:, None] + np.arange(terms)
    words.view(np.uint16)[places] = sparse.inputs * target.vector_bytes
    words[(entries + size) // 4 - GROUP + member] = sparse.cells
    return words
