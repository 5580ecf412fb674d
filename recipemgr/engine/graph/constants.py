"""Constants that take little memory while they wait for a plan that needs them."""

from __future__ import annotations

import math

import numpy as np

from recipemgr.engine.kernels.views import Array

_SMALL = 4096  # elements


class Constant:
    """An array. If most of it is one number, as in a pruned layer, only the rest is kept."""

    def __init__(self, array: Array) -> None:
        self.dtype, self.shape = array.dtype, array.shape
        self._values, self._kept = array, None
        # Bytes are small already, and unpacking them would slow down the first call.
        if array.size < _SMALL or array.dtype.kind not in "fiu" or array.itemsize == 1:
            return
        flat = array.ravel()
        values, counts = np.unique(flat[:: len(flat) // 256 | 1], return_counts=True)
        if 3 * counts.max() > counts.sum():
            self._usual = values[counts.argmax()]
            kept = flat != self._usual
            self._values, self._kept = flat[np.flatnonzero(kept)], np.packbits(kept)

    def array(self) -> Array:
        if self._kept is None:
            return self._values
        flat = np.full(math.prod(self.shape), self._usual)
        flat[np.flatnonzero(np.unpackbits(self._kept).view(bool))] = self._values
        return flat.reshape(self.shape)


def along(values: Array, axis: int, rank: int) -> Array:
    """Shape a vector to broadcast along ``axis``. A single value becomes a scalar."""
    if values.size == 1:
        return values.reshape(())
    return values.reshape([-1 if other == axis % rank else 1 for other in range(rank)])
