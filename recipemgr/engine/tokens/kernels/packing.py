"""A Linear layer's weights as two streams of bytes, which its kernel reads once, in order.

A *cell* is 32 bits of one output's weights: one float, or the bytes of four neighbouring inputs.
The *depth* of a matrix is its number of cells for each output. The depth is cut into *blocks*, so
that a block of a tile's inputs stays in the first-level cache, and the outputs into *bands*.

The dense stream holds every cell: for each block, for each few outputs, for each step in depth.

The sparse stream holds only the cells that are not zero. Within a block and a band, the outputs
are sorted by how many they have, and taken four at a time, as a *group*:

    4 x uint8     uint32     4 x uint16   4 x cell    4 x uint16   4 x cell    ...
    the outputs   the size   offsets      weights     offsets      weights
    `------- header -----'   `------ entry ------'    `------ entry ------'

An entry has one cell for each of the four outputs, and the offset of its inputs in the block.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Array, View, ceil_div, constant, round_up
from recipemgr.engine.tokens.kernels.dots import TILE, dense_rows

BAND, GROUP = 64, 4  # outputs
HEADER_BYTES, ENTRY_BYTES = 8, 24


@dataclass(frozen=True)
class PackedLinear:
    """The two streams, either of which may be missing, and the depths of the matrix and a block."""

    dense: View | None
    sparse: View | None
    depth: int
    block: int


def pack_linear(matrix: Array, target: Target) -> PackedLinear:
    """Pack a matrix of float32 or int8, with a row for each output, in its faster form."""
    cells = _cells(matrix)
    by_pairs = matrix.dtype == np.int8 and target.dot == "pairs"
    # A sparse cell costs a load for each product, where a dense one shares it among the rows.
    is_dense = np.count_nonzero(cells) > cells.size * (0.8 if by_pairs else 0.62)
    parts = _without_saturation(cells) if by_pairs else [cells]

    depth, deepest = len(cells), min(target.cache * 3 // 4, 2**16) // (TILE * target.vector_bytes)
    block = ceil_div(depth, ceil_div(depth, deepest))
    blocks = [slice(start, start + block) for start in range(0, depth, block)]
    dense = sparse = None
    if is_dense:
        whole, rows = parts.pop(0), dense_rows(target)
        dense = _joined(
            [whole[b].reshape(-1, whole.shape[1] // rows, rows).swapaxes(0, 1) for b in blocks]
        )
    if parts:
        sparse = _joined([_sparse_block([part[b] for part in parts], target) for b in blocks])
    return PackedLinear(dense, sparse, depth, block)


def _joined(blocks: Sequence[Array]) -> View:
    return constant(np.concatenate([block.ravel() for block in blocks]))


def _cells(matrix: Array) -> Array:
    """Give the cells as uint32, by depth and then by output, with zeros to fill the last band."""
    outputs, inputs = matrix.shape
    each = 4 // matrix.itemsize
    cells = np.zeros((ceil_div(inputs, each), round_up(outputs, BAND), each), matrix.dtype)
    for number in range(each):
        part = matrix.T[number::each]
        cells[: len(part), :outputs, number] = part
    if matrix.dtype == np.float32:
        cells += 0  # which turns a negative zero into one with no bits set
    return cells.view(np.uint32)[..., 0]


def _without_saturation(cells: Array) -> list[Array]:
    """Split the cells into a sum of matrices in which no pair of products overflows 16 bits."""
    weights = cells.view(np.int8).reshape(*cells.shape, 4)
    first, second = (weights[..., at].astype(np.int16) + weights[..., at + 1] for at in (0, 2))
    risky = np.nonzero(np.maximum(np.abs(first), np.abs(second)) > 128)
    if not len(risky[0]):
        return [cells]
    rest = np.zeros_like(weights)
    rest[risky] = weights[risky] // 2
    weights[risky] -= rest[risky]
    return [cells, rest.view(np.uint32)[..., 0]]


def _sparse_block(parts: Sequence[Array], target: Target) -> Array:
    """Make the stream of one block, which is the sum of ``parts``."""
    depth, cells = len(parts[0]), np.concatenate(parts).T.copy()
    found = np.flatnonzero(cells != 0)
    row, step = np.divmod(found, cells.shape[1])
    counts = np.bincount(row, minlength=len(cells))
    order = counts.reshape(-1, BAND).argsort(axis=1, kind="stable")
    by_group = (order + np.arange(0, len(cells), BAND)[:, None]).reshape(-1, GROUP)
    sizes = counts[by_group[:, -1]] * ENTRY_BYTES
    starts = np.cumsum(sizes + HEADER_BYTES) - sizes - HEADER_BYTES

    words = np.zeros((starts[-1] + sizes[-1] + HEADER_BYTES) // 4, np.uint32)
    words[starts // 4] = order.astype(np.uint8).view(np.uint32).ravel()
    words[starts // 4 + 1] = sizes
    group, member = np.divmod(by_group.ravel().argsort(), GROUP)
    # Where each row's first entry would be, were the rows before it part of the same run.
    origins = starts[group] + HEADER_BYTES - (np.cumsum(counts) - counts) * ENTRY_BYTES
    entries, member = origins[row] + np.arange(len(row)) * ENTRY_BYTES, member[row]
    words.view(np.uint16)[entries // 2 + member] = step % depth * target.vector_bytes
    words[entries // 4 + 2 + member] = cells.ravel()[found]
    return words
