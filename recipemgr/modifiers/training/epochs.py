"""The length of a run, and which parameters it trains."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from recipemgr.errors import warn
from recipemgr.model.ranks import is_same_everywhere, world_size
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Modifier, register
from recipemgr.modifiers.fields import Epoch, Params
from recipemgr.utils.clock import reached


@register
class EpochRangeModifier(Modifier):
    """Says how long the run is, through the manager's `min_epochs` and `max_epochs`.

    Raises:
        RecipeError: If a field is missing, unknown or out of range.

    Example:
        >>> modifier = EpochRangeModifier(start_epoch=0, end_epoch=30)
    """

    kinds = ("epoch",)

    start_epoch: Epoch
    """The epoch at which the run starts."""
    end_epoch: Epoch
    """The epoch at which the run ends. -1 leaves that to the other modifiers."""


@register
class TrainableParamsModifier(Modifier):
    """Freezes or unfreezes parameters at the start, and restores `requires_grad` at the end.

    Raises:
        RecipeError: If a field is missing, unknown or out of range.

    Example:
        >>> modifier = TrainableParamsModifier(
        ...     params=["re:backbone.*"], trainable=False, end_epoch=2
        ... )
    """

    freezes_parameters = True

    params: Params
    """Parameter names, `re:PATTERN`, `__ALL__` or `__ALL_PRUNABLE__`."""
    trainable: bool
    """False freezes the parameters, and true unfreezes them."""
    params_strict: bool = True
    """Whether an entry of `params` that matches nothing is an error."""

    def attach(self, context: Context) -> Action[Any]:
        return _SetTrainable(self, context)


class _SetTrainable(Action[TrainableParamsModifier]):
    acts_at_attach = True

    def __init__(self, spec: TrainableParamsModifier, context: Context) -> None:
        super().__init__(spec, context)
        chosen = context.targets.select(spec.params, strict=spec.params_strict, adapters=True)
        self.params = list(chosen.values())
        self.earlier: list[bool] | None = None  # the flags to restore, while the window is open
        self._first_step = context.clock.step

    def next_update(self) -> int | None:
        return self.at([self.window.start, self.window.end, self._check_epoch])

    @property
    def _check_epoch(self) -> float:
        """When to compare the unfrozen parameters across ranks: once they have been trained."""
        if world_size() == 1 or self.context.optimizer is None:
            return math.inf
        thaw = self.window.start if self.spec.trainable else self.window.end
        return thaw + self.context.clock.epoch_of(3)

    def update(self, epoch: float) -> None:
        if self.window.is_over(epoch):
            self.withdraw()
        elif self.earlier is None:
            self.earlier = self._flags()
            self._set([self.spec.trainable] * len(self.params))
        trained = self.context.clock.step > self._first_step
        if trained and reached(epoch, self._check_epoch) and not is_same_everywhere(self.params):
            warn(
                f"the parameters that {self.spec.tag} has unfrozen differ between the ranks. DDP "
                "never averages parameters that were frozen when it wrapped the model: wrap it "
                "while they are trainable, with find_unused_parameters=True, and then call modify"
            )

    def withdraw(self) -> None:
        if self.earlier is not None:
            self._set(self.earlier)
            self.earlier = None

    finalize = withdraw

    def state_dict(self) -> dict[str, Any]:
        return {"earlier": self.earlier and list(self.earlier), "present": self._flags()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.earlier = state["earlier"]
        self._set(state["present"])

    def _flags(self) -> list[bool]:
        return [param.requires_grad for param in self.params]

    def _set(self, flags: list[bool]) -> None:
        for param, trainable in zip(self.params, flags, strict=True):
            param.requires_grad_(trainable)
            if not trainable:
                param.grad = None
