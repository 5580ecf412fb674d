"""The settings of an optimizer's groups that a recipe drives: rates and weight decay."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from recipemgr.errors import RecipeError

_KEYS = ("lr", "weight_decay")


class Settings:
    """Writes them, and remembers what it wrote, so that a fresh optimizer can catch up."""

    def __init__(self, optimizer: Optimizer | None) -> None:
        self._optimizer = optimizer
        self._written: dict[str, dict[int, float]] = {key: {} for key in _KEYS}

    @property
    def _groups(self) -> list[dict[str, Any]]:
        # Never kept: loading an optimizer's state replaces them.
        return [] if self._optimizer is None else self._optimizer.param_groups

    def check(self, key: str, indices: Sequence[int] | None) -> None:
        if self._optimizer is None:
            return
        groups, kind = self._groups, type(self._optimizer).__name__
        for index in indices or range(len(groups)):
            if index >= len(groups):
                problem = f"the optimizer has no group {index}: its last is {len(groups) - 1}"
                raise RecipeError(problem, field="param_groups")
            if key not in groups[index]:
                raise RecipeError(f"the optimizer, {kind}, has no {key} to set")

    def set(self, key: str, value: float, indices: Sequence[int] | None) -> None:
        groups = self._groups
        for index in indices or range(len(groups)):
            self._written[key][index] = value
            _write(groups[index], key, value)

    def scale(self, key: str, factor: float) -> None:
        for index, group in enumerate(self._groups):
            self.set(key, float(group[key]) * factor, [index])

    def rate_moved(self) -> bool:
        """Whether something else has changed the first group's rate since the recipe set it."""
        written, present = self._written["lr"].get(0), self._groups[0].get("lr")
        return written is not None and isinstance(present, float) and present != written

    def rewrite(self) -> None:
        """Undo whatever else has set since the recipe did."""
        for index, group in enumerate(self._groups):
            for key, values in self._written.items():
                if index in values:
                    _write(group, key, values[index])

    def state_dict(self) -> dict[str, list[float | None]]:
        return {
            key: [values.get(index) for index in range(max(values, default=-1) + 1)]
            for key, values in self._written.items()
        }

    def load_state_dict(self, state: Mapping[str, Sequence[float | None]]) -> None:
        for key in _KEYS:
            self._written[key] = {i: v for i, v in enumerate(state[key]) if v is not None}
        self.rewrite()


def _write(group: dict[str, Any], key: str, value: float) -> None:
    present = group.get(key)
    if isinstance(present, Tensor):  # a compiled or captured step reads this very tensor
        present.fill_(value)
    else:
        group[key] = value
