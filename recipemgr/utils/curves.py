"""Sparsity ramps and learning rate curves, as pure functions."""

from __future__ import annotations

import math
from collections.abc import Callable

from recipemgr.utils.clock import TOLERANCE, Window, whole_periods

# Each maps progress, from 0 to 1, to the share of the way that has been covered.
CURVES: dict[str, Callable[[float], float]] = {
    "linear": lambda x: x,
    "cubic": lambda x: 1 - (1 - x) ** 3,
    "inverse_cubic": lambda x: 1 - (1 - x) ** (1 / 3),
    "cosine": lambda x: (1 - math.cos(math.pi * x)) / 2,
}


def blend(init: float, final: float, share: float) -> float:
    """The value ``share`` of the way from ``init`` to ``final``, exact at both ends."""
    return final if share >= 1 else init + (final - init) * share


def sawtooth(epoch: float, window: Window, cycle: float, steps_per_epoch: float) -> float:
    """Rises from 0 at each cycle's first step to 1 at its last, even if it is cut short."""
    if window.is_over(epoch):
        return 1.0
    cycle_start = window.start + whole_periods(epoch - window.start, cycle) * cycle
    climb = min(cycle, window.end - cycle_start) - 1 / steps_per_epoch
    return 0.0 if climb <= TOLERANCE else min(1.0, max(0.0, epoch - cycle_start) / climb)


def cycle_progress(elapsed: float, cycle: float) -> float:
    """How far into its present cycle a repeating schedule is, from 0 up to 1."""
    return max(0.0, elapsed - whole_periods(elapsed, cycle) * cycle) / cycle
