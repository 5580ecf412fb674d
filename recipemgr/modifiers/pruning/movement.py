"""Movement pruning: keeping the weights that training moves away from zero."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from recipemgr.errors import warn
from recipemgr.model.dtypes import accumulation_dtype
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import register
from recipemgr.modifiers.pruning.gradual import GradualPruner, GradualPruningModifier
from recipemgr.pruning.gradients import is_taken, step_gradient
from recipemgr.pruning.patterns import Channels
from recipemgr.pruning.scores import Scores

_RATE = 0.01


@register
class MovementPruningModifier(GradualPruningModifier):
    """Gradual pruning by the sum of -gradient * weight over all steps.

    Sanh et al., arXiv:2005.07683.
    """

    def attach(self, context: Context) -> Action[Any]:
        return _Movement(self, context)


class _Movement(GradualPruner[MovementPruningModifier]):
    def __init__(self, spec: MovementPruningModifier, context: Context) -> None:
        super().__init__(spec, context)
        self.totals = {
            n: torch.zeros_like(p, dtype=accumulation_dtype(p.dtype))
            for n, p in self.params.items()
        }

    def see_gradients(self) -> None:
        if self.has_ended:
            return
        optimizer = self.context.optimizer
        for name, param in self.params.items():
            moves = step_gradient(param, optimizer).mul_(param.detach())
            counts = moves.sum().isfinite() & is_taken(optimizer, param.device)
            total = self.totals[name] = self.totals[name].to(param.device)
            total.sub_(moves.nan_to_num_().mul_(counts), alpha=_RATE)

    def scores(self, name: str) -> Scores:
        weights = self.params[name].detach()
        total = self.totals[name].to(weights.device)
        if not total.any():  # frozen, or no step has been taken
            return self.magnitudes(name)
        if isinstance(self.pattern, Channels):
            return Scores(name, total)
        # The zeros that a model came with would otherwise outrank every shrinking weight.
        inherited = (total == 0) & (weights == 0)
        return Scores(name, torch.where(inherited, -2 * total.abs().max(), total))

    def one_shot(self) -> None:
        warn(f"{self.spec.tag} has no movement to rank without training, so it prunes by magnitude")
        super().one_shot()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "movement": {n: t.clone() for n, t in self.totals.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        for name, total in self.totals.items():
            total.copy_(state["movement"][name])
