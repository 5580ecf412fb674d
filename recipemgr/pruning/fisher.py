"""The inverse H of F = damp * I + mean(g g^T), with only the diagonal blocks of F kept.

H is never stored: a few blocks at a time are factored when they are needed. That is done in
float64, because the usual damping, 1e-7, is smaller than the rounding of float32.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from recipemgr.errors import UserError

# In numbers: enough to keep a device busy, and few enough to stay in a processor's cache.
_CPU_PIECE = 1 << 18
_DEVICE_PIECE = 1 << 24


@dataclass(frozen=True)
class FisherBlocks:
    """A Fisher matrix's sizes: ``size`` weights, blocks of ``block``, ``samples`` gradients."""

    size: int
    block: int
    samples: int

    @property
    def blocks(self) -> int:
        return math.ceil(self.size / self.block)

    @property
    def low_rank(self) -> bool:
        """Whether the samples take less room than the blocks of F."""
        return self.samples < self.block

    @property
    def rows(self) -> int:
        """How many samples are held at a time."""
        return self.samples if self.low_rank else math.ceil(self.block / 2)

    @property
    def triangle(self) -> int:
        """How many sums are held for each block."""
        return 0 if self.low_rank else self.block * (self.block + 1) // 2

    @property
    def work(self) -> int:
        """How many numbers the largest matrix of one block has."""
        return min(self.samples, self.block) * self.block

    @property
    def held_bytes(self) -> int:
        return self.blocks * (4 * self.rows * self.block + 8 * self.triangle)

    @property
    def scratch_bytes(self) -> int:
        return 5 * 8 * self.work


class InverseFisher:
    """Takes ``layout.samples`` gradients through ``add``, then gives H's diagonals and products."""

    def __init__(self, layout: FisherBlocks, damp: float, device: torch.device) -> None:
        self._layout, self._damp = layout, damp
        self._rows = torch.empty(
            layout.blocks, layout.rows, layout.block, dtype=torch.float32, device=device
        )
        self._sums = self._rows.new_zeros(layout.blocks, layout.triangle, dtype=torch.float64)
        self._added = 0

    def add(self, gradient: Tensor) -> None:
        layout = self._layout
        row = self._added % layout.rows
        self._rows[:, row] = self._in_blocks(gradient)
        self._added += 1
        if not layout.low_rank and (row + 1 == layout.rows or self._added == layout.samples):
            i, j = self._lower_triangle()
            for piece in self._pieces():
                rows = self._rows[piece, : row + 1].double()
                self._sums[piece] += (
                    (rows.mT @ rows).flatten(1).index_select(1, i * layout.block + j)
                )

    def diagonals(self, offsets: Sequence[int]) -> Tensor:
        """Row k holds H[i, i + offsets[k]] at each i: 0 where that lies outside i's block."""
        layout = self._layout
        found = self._sums.new_zeros(len(offsets), layout.blocks, layout.block)
        for piece in self._pieces():
            # H is R^T R for a dense block, and (I - R^T R) / damp for a low-rank one.
            factor = self._factor(piece)
            if layout.low_rank:
                right = self._rows[piece].double()
            else:
                right = torch.eye(layout.block, dtype=factor.dtype, device=factor.device)
            root = torch.linalg.solve_triangular(factor, right, upper=False)
            for row, offset in enumerate(offsets):
                if (length := layout.block - offset) > 0:
                    entries = torch.linalg.vecdot(root[..., :length], root[..., offset:], dim=1)
                    if layout.low_rank:
                        entries = (float(offset == 0) - entries) / self._damp
                    found[row, piece, :length] = entries
        return found.flatten(1)[:, : layout.size]

    def times(self, vector: Tensor) -> Tensor:
        """H @ ``vector``."""
        columns = self._in_blocks(vector.double()).unsqueeze(-1)
        product = torch.empty_like(columns)
        for piece in self._pieces():
            column, factor = columns[piece], self._factor(piece)
            if self._layout.low_rank:  # by Woodbury's identity
                rows = self._rows[piece].double()
                explained = rows.mT @ torch.cholesky_solve(rows @ column, factor)
                product[piece] = (column - explained) / self._damp
            else:
                product[piece] = torch.cholesky_solve(column, factor)
        return product.flatten()[: self._layout.size]

    def _factor(self, piece: slice) -> Tensor:
        """The Cholesky factor of F, or for a low-rank block that of samples * damp * I + G G^T."""
        layout = self._layout
        if layout.low_rank:
            rows = self._rows[piece].double()
            matrix, damp = rows @ rows.mT, self._damp * layout.samples
        else:
            means, (i, j) = self._sums[piece] / layout.samples, self._lower_triangle()
            matrix, damp = means.new_empty(len(means), layout.block, layout.block), self._damp
            matrix[:, i, j] = matrix[:, j, i] = means
        matrix.diagonal(dim1=1, dim2=2).add_(damp)
        factor: Tensor
        factor, failures = torch.linalg.cholesky_ex(matrix)
        if failures.any():
            raise UserError(f"damp {self._damp:g} is too small for gradients this large: raise it")
        return factor

    def _lower_triangle(self) -> Tensor:
        block = self._layout.block
        return torch.tril_indices(block, block, device=self._rows.device)

    def _in_blocks(self, vector: Tensor) -> Tensor:
        return pad(vector, (0, -len(vector) % self._layout.block)).view(-1, self._layout.block)

    def _pieces(self) -> Iterator[slice]:
        numbers = _CPU_PIECE if self._rows.is_cpu else _DEVICE_PIECE
        blocks = max(1, numbers // self._layout.work)
        return (slice(first, first + blocks) for first in range(0, self._layout.blocks, blocks))
