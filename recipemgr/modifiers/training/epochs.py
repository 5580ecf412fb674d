"""The length of a run, and which parameters it trains."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from recipemgr.model.thawing import GradientAverager
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Modifier, register
from recipemgr.modifiers.fields import Epoch, Params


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
        trained = self.params if context.optimizer is not None else ()
        self._averager = GradientAverager(trained, context.model)

    def next_update(self) -> int | None:
        return self.at([self.window.start, self.window.end])

    def update(self, epoch: float) -> None:
        if self.window.is_over(epoch):
            self._restore()
        elif self.earlier is None:
            self.earlier = self._flags()
            self._set([self.spec.trainable] * len(self.params))

    def _restore(self) -> None:
        if self.earlier is not None:
            self._set(self.earlier)
            self.earlier = None

    def withdraw(self) -> None:
        self._restore()
        self._averager.stop()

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
        self._averager.watch_unfrozen()
