"""What a modifier tells ``check`` and ``plan`` about a run that has not happened yet."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from recipemgr.utils.clock import Clock

SPARSITY = "sparsity"


@dataclass(frozen=True)
class Planned:
    """One value that a modifier schedules, as far as it is known without a model.

    Attributes:
        quantity: The title of its column in ``plan``, such as ``"sparsity"``.
        value_at: The value that an update at an epoch sets, or None if that depends on the
            model. An infinite epoch asks for the final value.
        params: The entries of ``params`` that it applies to.
        next_update: Given the clock and the epoch of the last update, the step of the next
            one. By default the value is updated at every step of the modifier's window.
        stays: Whether the last value still holds after the modifier's end.

    Example:
        >>> Planned("dropout", lambda epoch: min(0.1 * epoch, 0.5)).value_at(2)
        0.2
    """

    quantity: str
    value_at: Callable[[float], float | None]
    params: Sequence[str] = ()
    next_update: Callable[[Clock, float | None], int | None] | None = None
    stays: bool = True


@dataclass(frozen=True)
class Effect:
    """What a modifier does to the model that it is attached to.

    Attributes:
        tensors: The names of the parameters that it acts on.
        sparsities: For a pruner, the sparsity of each tensor at an epoch, which may be infinite.
        keeps_zeros: Whether it holds the zeros that the tensors have at its start.
        masks_until: The epoch at which it lets go of its masks.
        removes: Whether the tensors are gone from the model when the run ends.
    """

    tensors: Sequence[str]
    sparsities: Callable[[float], Mapping[str, float]] | None = None
    keeps_zeros: bool = False
    masks_until: float = math.inf
    removes: bool = False
