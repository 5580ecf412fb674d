"""Keeping the zeros that a model already has, as sparse transfer learning does."""

from __future__ import annotations

from typing import Any

from recipemgr.model.names import ALL_PRUNABLE
from recipemgr.model.ranks import local
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Modifier, register
from recipemgr.modifiers.fields import Number, Params
from recipemgr.modifiers.pruning.masking import MaskHolder
from recipemgr.pruning.masks import keep_all
from recipemgr.schedule.clock import UNSET


@register
class ConstantPruningModifier(Modifier):
    """Holds at zero the weights that are zero at the start, until the end."""

    kinds = ("pruning",)

    params: Params
    update_frequency: Number = UNSET

    def attach(self, context: Context) -> Action[Any]:
        return _KeepZeros(self, context)


class _KeepZeros(MaskHolder[ConstantPruningModifier]):
    def __init__(self, spec: ConstantPruningModifier, context: Context) -> None:
        super().__init__(spec, context)
        self.params = context.targets.select(spec.params or [ALL_PRUNABLE])

    def next_update(self) -> int | None:
        return self.at([self.window.start, self.window.end])

    def update(self, epoch: float) -> None:
        if self.window.is_over(self.context.clock.epoch):
            self.release()
        else:
            self.one_shot()

    def one_shot(self) -> None:
        for name, param in self.params.items():
            keep = keep_all(param)
            local(keep).copy_(local(param) != 0)
            self.enforce(name, keep)
