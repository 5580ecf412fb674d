"""Saliency scores, and reading them in pieces small enough to stay in a processor's cache."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

# numpy compares and counts several times as fast as torch does on a CPU, so code that does
# little else is written once, in what numpy's arrays and a device's tensors have in common.
Array = Any

_CPU_PIECE = 1 << 16
_DEVICE_PIECE = 1 << 24


def array(tensor: Tensor) -> Array:
    """A numpy view of a CPU tensor. A tensor on another device is returned as it is."""
    return tensor.numpy() if tensor.is_cpu else tensor


def count(flags: Array) -> int:
    return int(flags.sum() if isinstance(flags, Tensor) else np.count_nonzero(flags))


def on_host(values: Array) -> np.ndarray[Any, Any]:
    return values.cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)


@dataclass(frozen=True)
class Saliency:
    """The scores of one parameter's weights or units. The lowest are pruned.

    With ``absolute`` they are ``abs(values)``, computed piece by piece to save memory.
    """

    name: str
    values: Tensor
    absolute: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.values.dtype == torch.float64 else torch.float32

    def whole(self) -> Tensor:
        values = self.values.to(self.dtype)
        return values.abs() if self.absolute else values

    def at(self, positions: np.ndarray[Any, Any], dtype: torch.dtype) -> Array:
        index = torch.from_numpy(positions).to(self.values.device)
        # MPS has no take. On a CPU it spares a copy of a tensor that is not contiguous.
        taken = self.values.take(index) if index.is_cpu else self.values.reshape(-1)[index]
        return self._read(taken, dtype)

    def pieces(self, keep: Tensor, dtype: torch.dtype) -> Iterator[tuple[Array, Array]]:
        """Runs of rows, in order: their scores, and a writable boolean view of their mask."""
        values, flags = torch.atleast_1d(self.values, keep.view(torch.bool))
        if values.numel() == 0:
            return
        size = _CPU_PIECE if values.is_cpu else _DEVICE_PIECE
        rows = max(1, size * len(values) // values.numel())
        for part, kept in zip(values.split(rows), flags.split(rows), strict=True):
            yield self._read(part, dtype), array(kept)

    def _read(self, values: Tensor, dtype: torch.dtype) -> Array:
        scores = array(values.to(dtype))
        return abs(scores) if self.absolute else scores
