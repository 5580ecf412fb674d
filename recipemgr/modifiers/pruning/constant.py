"""Keeping the zeros that a model already has, as sparse transfer learning does."""

from __future__ import annotations

from typing import Any

from recipemgr.errors import RecipeError, raise_together
from recipemgr.model.names import ALL_PRUNABLE
from recipemgr.model.ranks import local
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Modifier, register
from recipemgr.modifiers.fields import Number, Params
from recipemgr.modifiers.forecast import Effect
from recipemgr.modifiers.pruning.masking import MaskHolder
from recipemgr.pruning.masks import keep_all
from recipemgr.utils.clock import UNSET


@register
class ConstantPruningModifier(Modifier):
    """Keeps the weights that are zero at `start_epoch` at zero, until `end_epoch`.

    Use it to fine-tune a sparse model on new data without losing its sparsity.

    Raises:
        RecipeError: If a field is missing or unknown.

    Example:
        >>> modifier = ConstantPruningModifier(params="__ALL_PRUNABLE__")
    """

    kinds = ("pruning",)

    params: Params
    """Names, `re:PATTERN`, `__ALL__` or `__ALL_PRUNABLE__`. `[]` is every prunable weight."""
    update_frequency: Number = UNSET
    """Accepted, with no effect."""

    def attach(self, context: Context) -> Action[Any]:
        params = context.targets.select(self.params or [ALL_PRUNABLE])
        # A layer that holds integers has packed or shifted them, so its 0 is no zero weight.
        raise_together(
            RecipeError(f"cannot prune {name}: its type is {weight.dtype}", field="params")
            for name, weight in context.targets.prunable.items()
            if name in params and not weight.is_floating_point()
        )
        return _KeepZeros(self, context, params)


class _KeepZeros(MaskHolder[ConstantPruningModifier]):
    def next_update(self) -> int | None:
        return self.at([self.window.start, self.window.end])

    def update(self, epoch: float) -> None:
        if self.window.is_over(self.context.clock.epoch):
            self.release()
        else:
            self.one_shot()

    def effect(self) -> Effect:
        return Effect(list(self.params), keeps_zeros=True, masks_until=self.window.end)

    def one_shot(self) -> None:
        for name, param in self.params.items():
            keep = keep_all(param)
            local(keep).copy_(local(param) != 0)
            self.enforce(name, keep)
