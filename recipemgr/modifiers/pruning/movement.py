"""Movement pruning: keeping the weights that training moves away from zero."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import warn
from recipemgr.model.dtypes import accumulation_dtype
from recipemgr.modifiers.action import Context
from recipemgr.modifiers.base import register
from recipemgr.modifiers.pruning.gradual import GradualPruningModifier
from recipemgr.modifiers.pruning.scorer import Scorer
from recipemgr.pruning.gradients import step_gradient, step_is_taken

_RATE = 0.01


class Movement(Scorer):
    """The score of a weight is the sum of -0.01 * gradient * weight over the steps so far."""

    def __init__(self, spec: Any, context: Context, params: Mapping[str, nn.Parameter]) -> None:
        super().__init__(spec, context, params)
        self.totals = {
            n: torch.zeros_like(p, dtype=accumulation_dtype(p.dtype)) for n, p in params.items()
        }

    def see_gradients(self) -> None:
        optimizer = self.context.optimizer
        for name, param in self.params.items():
            moves = step_gradient(param, optimizer).mul_(param.detach())
            counts = moves.sum().isfinite() & step_is_taken(optimizer, param.device)
            total = self.totals[name] = self.totals[name].to(param.device)
            total.sub_(moves.nan_to_num_().mul_(counts), alpha=_RATE)

    def prepare(self) -> None:
        if self.context.purpose == "one_shot":
            warn(
                f"{self.spec.tag} has no movement to rank without training, "
                "so it prunes by magnitude"
            )

    def scores(self, name: str) -> Tensor:
        weights = self.params[name].detach()
        total = self.totals[name].to(weights.device)
        if not total.any():  # frozen, or no step has been taken
            return weights.abs()
        if self.spec.pattern.scored_by_norm:
            return total
        # The zeros that a model came with would otherwise outrank every shrinking weight.
        inherited = (total == 0) & (weights == 0)
        return torch.where(inherited, -2 * total.abs().max(), total)

    def state_dict(self) -> dict[str, Any]:
        return {"movement": {name: total.clone() for name, total in self.totals.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, total in self.totals.items():
            total.copy_(state["movement"][name])


@register
class MovementPruningModifier(GradualPruningModifier):
    """Gradual pruning that keeps the weights which training moves away from zero.

    The score is the sum of -gradient * weight over all steps. Sanh et al., arXiv:2005.07683.

    Raises:
        RecipeError: If a field is missing, unknown or out of range.

    Example:
        >>> modifier = MovementPruningModifier(
        ...     params=[], start_epoch=0, end_epoch=10, update_frequency=1,
        ...     init_sparsity=0.05, final_sparsity=0.9,
        ... )
    """

    scorer = Movement
