"""The length of a run, and which parameters it trains."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Modifier, register
from recipemgr.modifiers.fields import Epoch, Params


@register
class EpochRangeModifier(Modifier):
    """Says how long the run is, through `min_epochs` and `max_epochs`."""

    kinds = ("epoch",)

    start_epoch: Epoch
    end_epoch: Epoch


@register
class TrainableParamsModifier(Modifier):
    """Freezes or thaws parameters at the start, and restores their flags at the end."""

    params: Params
    trainable: bool
    params_strict: bool = True

    def attach(self, context: Context) -> Action[Any]:
        return _SetTrainable(self, context)


class _SetTrainable(Action[TrainableParamsModifier]):
    acts_at_attach = True

    def __init__(self, spec: TrainableParamsModifier, context: Context) -> None:
        super().__init__(spec, context)
        self.params = list(context.targets.select(spec.params, strict=spec.params_strict).values())
        self.earlier: list[bool] | None = None  # the flags to restore, while the window is open

    def next_update(self) -> int | None:
        return self.at([self.window.start, self.window.end])

    def update(self, epoch: float) -> None:
        if self.window.is_over(epoch):
            self.withdraw()
        else:
            self.earlier = self._flags()
            self._set([self.spec.trainable] * len(self.params))

    def withdraw(self) -> None:
        if self.earlier is not None:
            self._set(self.earlier)
            self.earlier = None

    def finalize(self) -> None:
        self.withdraw()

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
