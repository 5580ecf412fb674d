"""Top-KAST: a sparse forward pass, while a larger set of weights is still trained."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor

from recipemgr.errors import RecipeError
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import register
from recipemgr.modifiers.fields import Fraction, NonNegative
from recipemgr.modifiers.pruning.masking import MaskHolder
from recipemgr.modifiers.pruning.pruner import Pruner, PruningModifier
from recipemgr.pruning.gradients import step_is_taken
from recipemgr.pruning.masks import zero_pruned


@register
class TopKASTPruningModifier(PruningModifier):
    """The forward pass uses the largest weights, while a larger set of weights is trained.

    Top-KAST: Jayakumar et al., arXiv:2106.03517.

    Raises:
        RecipeError: If a field is missing, unknown or out of range.

    Example:
        >>> modifier = TopKASTPruningModifier(
        ...     params=[], start_epoch=0, end_epoch=10, update_frequency=1,
        ...     forward_sparsity=0.9, backward_sparsity=0.5,
        ... )
    """

    works_sharded: ClassVar[bool] = False

    forward_sparsity: Fraction
    """The fraction of weights that are zero in the forward pass. Below 1."""
    backward_sparsity: Fraction
    """The fraction of weights that get no gradient. At most `forward_sparsity`."""
    global_sparsity: bool = True
    """Whether all tensors are ranked together, or each alone."""
    active_weight_decay: NonNegative = 0.0001
    """The weight decay of the weights that get a gradient."""

    @model_validator(mode="after")
    def _trains_what_it_uses(self) -> Self:
        if self.backward_sparsity > self.forward_sparsity:
            problem = f"must not be above forward_sparsity, {self.forward_sparsity:g}"
            raise RecipeError(problem, field="backward_sparsity")
        if self.forward_sparsity == 1:
            raise RecipeError("must be below 1", field="forward_sparsity")
        return self

    def sparsity_at(self, epoch: float) -> float:
        return self.forward_sparsity

    def attach(self, context: Context) -> Action[Any]:
        return _TopKAST(self, context)


class _TopKAST(Pruner[TopKASTPruningModifier]):
    """Holds a forward and a backward mask. Weights are dense only in the optimizer's call."""

    def __init__(self, spec: TopKASTPruningModifier, context: Context) -> None:
        super().__init__(spec, context)
        if isinstance(context.optimizer, torch.optim.LBFGS):
            raise RecipeError(f"{spec.tag} cannot hide weights from the evaluations of LBFGS")
        self.backward = MaskHolder(spec, context, self.params)
        self.dense: dict[str, Tensor] = {}  # empty outside the window
        self.lifted: dict[str, Tensor] = {}  # the forward masks, while they are not held

    @property
    def masks_gradients(self) -> bool:
        return not self.dense

    def prune(self, sparsities: Mapping[str, float]) -> None:
        self.after_step()  # in case the optimizer's last call raised
        self.backward.release()
        for name in self.dense:
            self._reveal(name)
            for other in self.context.masks.of(name):
                if other is not self.mask(name):
                    zero_pruned(self.params[name], other)
        self.dense = {}
        if self.context.optimizer is None or self.window.is_over(self.context.clock.epoch):
            super().prune(sparsities)
            return
        forwards = self.present_masks()
        self.rank(forwards, sparsities, self.scorer.magnitudes)
        # Starting from the forward masks, so that a tie never leaves a visible weight out.
        backwards = {name: keep.clone() for name, keep in forwards.items()}
        untrained = self.distribution.sparsities(self.spec.backward_sparsity)
        self.rank(backwards, untrained, self.scorer.magnitudes)
        self.dense = {name: param.detach().clone() for name, param in self.params.items()}
        for name in self.params:
            self.backward.enforce(name, backwards[name])
            self.enforce(name, forwards[name])

    def _reveal(self, name: str, decay: float | Tensor = 0.0) -> None:
        """Restore the weights outside the forward mask, which decay faster than the others."""
        param, forward = self.params[name].detach(), self.mask(name)
        assert forward is not None
        unseen = self.dense[name].to(param) * (1 - decay / (1 - self.spec.forward_sparsity))
        torch.where(forward.view(torch.bool), param.mul_(1 - decay), unseen, out=param)

    def before_optimizer(self) -> None:
        self.after_step()
        for name in self.dense:
            param, forward = self.params[name], self.mask(name)
            assert forward is not None
            decay = self.spec.active_weight_decay * self.context.groups[0]["lr"]
            trains = param.requires_grad and step_is_taken(self.context.optimizer, param.device)
            self._reveal(name, decay * trains)
            self.lifted[name] = forward
        if self.lifted:
            self.release()

    def after_step(self) -> None:
        while self.lifted:
            name, forward = self.lifted.popitem()
            param, backward = self.params[name].detach(), self.backward.mask(name)
            assert backward is not None
            dense = self.dense[name] = self.dense[name].to(param)
            torch.where(backward.view(torch.bool), param, dense, out=dense)
            self.enforce(name, forward)

    def complete(self) -> None:
        self.after_step()
        super().complete()

    def state_dict(self) -> dict[str, Any]:
        dense = {
            name: self.dense[name].clone() if self.dense else torch.zeros_like(param)
            for name, param in self.params.items()
        }
        return {**super().state_dict(), "backward": self.backward.state_dict(), "dense": dense}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        held = self.params if state["backward"]["held"] else {}
        self.dense = {n: torch.empty_like(p).copy_(state["dense"][n]) for n, p in held.items()}
        self.lifted = {}
        self.backward.load_state_dict(state["backward"])
        super().load_state_dict(state)
