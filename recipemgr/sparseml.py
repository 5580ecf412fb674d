"""SparseML's older way to wrap an optimizer."""

from __future__ import annotations

import abc
import functools
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from recipemgr.manager import ScheduledModifierManager


class ScheduledOptimizer(abc.ABC):  # noqa: B024
    """``manager.modify`` at epoch 0: calling this returns ``optimizer`` itself, hooked.

    It also gains ``learning_rate``, ``manager``, ``manager_state_dict`` and
    ``load_manager_state_dict``.
    """

    def __new__(
        cls,
        optimizer: Optimizer,
        module: nn.Module,
        manager: ScheduledModifierManager,
        steps_per_epoch: float,
        loggers: Any = None,
        initialize_kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        options = {"epoch": 0.0, **(initialize_kwargs or {})}
        manager.modify(module, optimizer, steps_per_epoch, **options)
        if not isinstance(optimizer, _Additions):
            # Only a class can hold a property, and learning_rate has to be a live one.
            optimizer.__class__ = _with_additions(type(optimizer))  # type: ignore[arg-type]
        return optimizer


@ScheduledOptimizer.register
class _Additions:
    param_groups: list[dict[str, Any]]
    wrapped_manager: ScheduledModifierManager

    @property
    def learning_rate(self) -> float:
        """The rate of the first group. Setting it sets that of every group."""
        return float(self.param_groups[0]["lr"])

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        for group in self.param_groups:
            group["lr"] = value

    @property
    def manager(self) -> ScheduledModifierManager:
        return self.wrapped_manager

    def manager_state_dict(self) -> dict[str, Any]:
        return self.manager.state_dict()

    def load_manager_state_dict(self, state: Mapping[str, Any]) -> None:
        self.manager.load_state_dict(state)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A copy or a pickle is the plain optimizer."""
        return object.__new__, (type(self).__bases__[0],), self.__getstate__()


@functools.cache
def _with_additions(plain: type) -> type:
    return type(plain.__name__, (plain, _Additions), {})
