"""RigL: a sparse network that trades its smallest weights for those with large gradients."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import register
from recipemgr.modifiers.fields import Count, Fraction
from recipemgr.modifiers.pruning.pruner import Pruner, PruningModifier
from recipemgr.modifiers.pruning.sampling import Sampler
from recipemgr.pruning.distributions import Strategy, densities
from recipemgr.pruning.masks import FIRST_MOMENTS, zero_moments, zero_pruned
from recipemgr.pruning.scores import Scores

_MOMENTS = (
    *FIRST_MOMENTS,
    *("grad_avg", "exp_avg_sq", "max_exp_avg_sq", "square_avg", "exp_inf"),
)


@register
class RigLPruningModifier(PruningModifier):
    """Holds `final_sparsity` throughout, dropping by magnitude and regrowing by gradient.

    Evci et al., arXiv:1911.11134. It needs a `grad_sampler`.
    """

    final_sparsity: Fraction
    num_grads: Count = 1
    momentum_buffer_reset: bool = True
    mask_type: Literal["unstructured"] = "unstructured"
    sparsity_strategy: Strategy = "erdos_renyi_kernel"
    init_update_fraction: Fraction = 0.3
    grad_sampler_kwargs: dict[str, Any] | None = {}  # noqa: RUF012
    global_sparsity: bool = True

    @property
    def ranks_globally(self) -> bool:
        return False

    def sparsity_at(self, epoch: float) -> float:
        return self.final_sparsity

    def attach(self, context: Context) -> Action[Any]:
        return _Rewire(self, context)


class _Rewire(Pruner[RigLPruningModifier]):
    def __init__(self, spec: RigLPruningModifier, context: Context) -> None:
        super().__init__(spec, context)
        settings = spec.grad_sampler_kwargs
        self.sampler = Sampler(spec.tag, context, self.params, settings, spread=True)
        shapes = {name: param.shape for name, param in self.params.items()}
        self.densities = densities(shapes, 1 - spec.final_sparsity, spec.sparsity_strategy)

    def sparsities(self, epoch: float) -> dict[str, float]:
        return {name: 1 - density for name, density in self.densities.items()}

    def units_to_prune(self, names: Sequence[str], sparsities: Mapping[str, float]) -> int:
        size = self.params[names[0]].numel()
        return size - round(round((1 - sparsities[names[0]]) * size, 6))

    def prune(self, sparsities: Mapping[str, float]) -> None:
        progress = self.window.progress(self.context.clock.epoch)
        traded = self.spec.init_update_fraction * (1 + math.cos(math.pi * progress)) / 2
        if not traded or self.context.purpose == "one_shot":
            super().prune(sparsities)
            return
        gradients = self.sampler.total(self.spec.num_grads)
        masks = self.present_masks()
        dropped = {name: 1 - (1 - traded) * (1 - s) for name, s in sparsities.items()}
        self.rank(masks, dropped, self.magnitudes)
        for name, survivors in masks.items():
            zero_pruned(self.params[name], survivors)  # so that what regrows starts at 0
            self.reset_moments(self.params[name], survivors)
        self.rank(masks, sparsities, lambda name: self._promise(name, gradients[name], masks[name]))
        for name, keep in masks.items():
            self.enforce(name, keep)

    def _promise(self, name: str, gradient: Tensor, survivors: Tensor) -> Scores:
        """Survivors first, then by gradient, and last what another mask would not let grow."""
        scores = gradient.abs_().masked_fill_(survivors != 0, torch.finfo(gradient.dtype).max)
        for other in self.context.masks.of(name):
            if other is not survivors:
                scores.masked_fill_(other == 0, -1)
        return Scores(name, scores)

    def reset_moments(self, param: nn.Parameter, keep: Tensor) -> None:
        if self.spec.momentum_buffer_reset:
            zero_moments(self.context.optimizer, param, keep, _MOMENTS)
