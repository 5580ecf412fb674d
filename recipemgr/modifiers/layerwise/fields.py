"""SparseML's fields that several of these tags have."""

from __future__ import annotations

from typing import Any

from pydantic import model_validator

from recipemgr.errors import RecipeError
from recipemgr.modifiers.base import Spec
from recipemgr.modifiers.fields import Count, Many, NonNegative


class Sequential(Spec):
    """How SparseML was told to walk the model, which needs no telling here."""

    sequential_update: bool | None = None
    """Accepted, with no effect: each layer always sees the compressed layers before it."""
    target_ids: Many[str] | None = None
    """Accepted, with no effect: the model's own `forward` passes its inputs on."""


class Solver(Spec):
    """The settings of the methods that invert the Gram matrix."""

    dampening_frac: NonNegative = 0.01
    """Added to the Gram matrix's diagonal, as a share of it."""
    percdamp: NonNegative | None = None
    """An older name of `dampening_frac`."""
    block_size: Count = 128
    """Accepted, with no effect: the size of a solver's blocks changes only its speed."""

    @model_validator(mode="before")
    @classmethod
    def _one_dampening(cls, fields: Any) -> Any:
        if (older := fields.get("percdamp")) is not None and fields.get(
            "dampening_frac", older
        ) != older:
            raise RecipeError(
                "is another name of dampening_frac: give one of them", field="percdamp"
            )
        return fields

    @property
    def dampening(self) -> float:
        """The value of whichever of its two names was given.

        :meta private:
        """
        return self.dampening_frac if self.percdamp is None else self.percdamp
