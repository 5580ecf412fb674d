"""The hyperparameters of an optimizer's groups that a recipe sets: learning rate, weight decay."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from recipemgr.errors import RecipeError

KEYS = ("lr", "weight_decay")


class Settings:
    """Writes hyperparameters and remembers them, for a resumed optimizer and for new groups.

    A group that is added later takes the values of the first index that no modifier names.
    If every group is named, that index is one past the last group.
    """

    def __init__(self, optimizer: Optimizer | None) -> None:
        self._optimizer = optimizer
        self.followers: list[Optimizer] = []  # of other parts of the model; their groups come last
        self._written: dict[str, dict[int, float]] = {key: {} for key in KEYS}
        self._named: dict[str, set[int]] = {key: set() for key in KEYS}
        self._covered = 0  # the number of groups that have their values

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The optimizer's groups. Never keep them: loading its state replaces them."""
        own = [] if self._optimizer is None else self._optimizer.param_groups
        others = [group for follower in self.followers for group in follower.param_groups]
        return own + others if others else own

    def claim(self, key: str, indices: Sequence[int] | None) -> None:
        """Announce that a modifier will set ``key``, and refuse groups that cannot take it."""
        if self._optimizer is None:
            return
        self._named[key].update(indices or ())
        groups, kind = self.groups, type(self._optimizer).__name__
        for index in indices or range(len(groups)):
            if index >= len(groups):
                problem = f"the optimizer has no group {index}: its last is {len(groups) - 1}"
                raise RecipeError(problem, field="param_groups")
            if key not in groups[index]:
                raise RecipeError(f"the optimizer, {kind}, has no {key} to set")

    def set(self, key: str, value: float, indices: Sequence[int] | None) -> None:
        """Set ``key`` in the groups at ``indices``, or in all, including those added later."""
        groups, written = self.groups, self._written[key]
        if not indices:
            written[self._first_unnamed(key)] = value
        for index in indices or range(len(groups)):
            written[index] = value
            present = groups[index].get(key)
            if isinstance(present, Tensor):  # a compiled or captured step reads this very tensor
                present.fill_(value)
            else:
                groups[index][key] = value

    def scale(self, key: str, factor: float) -> None:
        """Multiply the present value of ``key`` in every group."""
        for index, group in enumerate(self.groups):
            self.set(key, float(group[key]) * factor, [index])
        if len(self.groups) in self._written[key]:
            self._written[key][len(self.groups)] *= factor

    def _first_unnamed(self, key: str) -> int:
        return next(itertools.filterfalse(self._named[key].__contains__, itertools.count()))

    def cover_new_groups(self) -> None:
        """Give the groups that were added since the last call the recipe's values."""
        for index in range(self._covered, len(self.groups)):
            for key, written in self._written.items():
                value = written.get(index, written.get(self._first_unnamed(key)))
                if value is not None:
                    self.set(key, value, [index])
            self._covered = index + 1

    def rewrite(self) -> None:
        """Set the recipe's values again, over whatever a scheduler has set since."""
        self._covered = 0
        self.cover_new_groups()

    def rate_moved(self) -> bool:
        """Whether other code has changed the first group's learning rate since it was set."""
        written, present = self._written["lr"].get(0), self.groups[0].get("lr")
        return written is not None and isinstance(present, float) and present != written

    def state_dict(self) -> dict[str, list[float | None]]:
        return {
            key: [values.get(index) for index in range(max(values, default=-1) + 1)]
            for key, values in self._written.items()
        }

    def load_state_dict(self, state: Mapping[str, Sequence[float | None]]) -> None:
        for key in KEYS:
            self._written[key] = {i: v for i, v in enumerate(state[key]) if v is not None}
        self.rewrite()
