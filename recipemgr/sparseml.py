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
    """SparseML's older way to call ``manager.modify``, starting at epoch 0.

    Calling it returns ``optimizer`` itself, with all that ``modify`` adds. It also gains
    ``learning_rate``, ``manager``, ``manager_state_dict()`` and ``load_manager_state_dict(state)``.

    Args:
        optimizer: The optimizer whose steps will follow the recipe.
        module: The model.
        manager: The manager of the recipe.
        steps_per_epoch: The optimizer steps in an epoch.
        loggers: Accepted, with no effect.
        initialize_kwargs: Keywords for ``modify``, such as ``epoch`` or ``grad_sampler``.

    Raises:
        RecipeError: The recipe does not fit the model or the optimizer.
        UserError: An argument is invalid, or an input that a modifier needs is missing.

    Example:
        >>> import torch
        >>> model = torch.nn.Linear(8, 2)
        >>> recipe = "- !SetLearningRateModifier {learning_rate: 0.5}"
        >>> manager = ScheduledModifierManager.from_yaml(recipe)
        >>> optimizer = ScheduledOptimizer(torch.optim.SGD(model.parameters()), model, manager, 10)
        >>> optimizer.step()
        >>> optimizer.learning_rate
        0.5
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
        """The learning rate of the first group. Setting it sets that of every group."""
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
