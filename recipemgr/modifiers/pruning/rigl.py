"""RigL: a sparse network that trades its smallest weights for those with large gradients."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import register
from recipemgr.modifiers.fields import Count, Fraction
from recipemgr.modifiers.pruning.pruner import Pruner, PruningModifier
from recipemgr.modifiers.pruning.sampling import Sampler
from recipemgr.pruning.distributions import Strategy
from recipemgr.pruning.masks import FIRST_MOMENTS, zero_moments, zero_pruned
from recipemgr.pruning.scores import Saliency

_MOMENTS = (*FIRST_MOMENTS, "grad_avg", "exp_avg_sq", "max_exp_avg_sq", "square_avg", "exp_inf")


@register
class RigLPruningModifier(PruningModifier):
    """Holds `final_sparsity` throughout, dropping by magnitude and regrowing by gradient.

    At progress t from 0 to 1, a tensor swaps `init_update_fraction` * (1 + cos(pi t)) / 2 of
    its weights. RigL: Evci et al., arXiv:1911.11134. It needs a `grad_sampler`.

    Raises:
        RecipeError: If a field is missing, unknown or out of range.

    Example:
        >>> modifier = RigLPruningModifier(
        ...     params=[], start_epoch=0, end_epoch=10, update_frequency=1,
        ...     final_sparsity=0.9,
        ... )
    """

    final_sparsity: Fraction
    """The fraction pruned, from the start on."""
    num_grads: Count = 1
    """The number of sampled gradients whose sum picks the weights to regrow."""
    momentum_buffer_reset: bool = True
    """Whether the optimizer's moments are zeroed where weights are dropped."""
    mask_type: Literal["unstructured"] = "unstructured"
    """Must be `unstructured`."""
    sparsity_strategy: Strategy = "erdos_renyi_kernel"
    """How sparsity is distributed over tensors. Erdős-Rényi keeps small ones denser."""
    init_update_fraction: Fraction = 0.3
    """The fraction of its weights that a tensor swaps at the first update."""
    grad_sampler_kwargs: dict[str, Any] | None = {}  # noqa: RUF012
    """The keywords that the sampler's `data_loader_builder` receives."""
    global_sparsity: bool = True
    """Accepted, with no effect."""

    works_sharded: ClassVar[bool] = False
    ranks_globally: ClassVar[bool] = False

    def sparsity_at(self, epoch: float) -> float:
        return self.final_sparsity

    def attach(self, context: Context) -> Action[Any]:
        return _Rewire(self, context)


class _Rewire(Pruner[RigLPruningModifier]):
    """Each update drops the smallest weights, and regrows as many by their gradients."""

    def __init__(self, spec: RigLPruningModifier, context: Context) -> None:
        super().__init__(spec, context)
        settings = spec.grad_sampler_kwargs
        self.sampler = Sampler(spec.tag, context, self.params, settings, spread=True)

    def units_to_prune(self, names: Sequence[str], sparsities: Mapping[str, float]) -> int:
        size = self.params[names[0]].numel()
        return size - round(round((1 - sparsities[names[0]]) * size, 6))

    def prune(self, sparsities: Mapping[str, float]) -> None:
        progress = self.window.progress(self.context.clock.epoch)
        swapped = self.spec.init_update_fraction * (1 + math.cos(math.pi * progress)) / 2
        if not swapped or self.context.purpose == "one_shot":
            super().prune(sparsities)
            return
        gradients = self.sampler.total(self.spec.num_grads)
        masks = self.present_masks()
        dropped = {name: 1 - (1 - swapped) * (1 - s) for name, s in sparsities.items()}
        self.rank(masks, dropped, self.scorer.magnitudes)
        for name, survivors in masks.items():
            zero_pruned(self.params[name], survivors)  # so that what regrows starts at 0
            self.reset_moments(self.params[name], survivors)
        self.rank(masks, sparsities, lambda n: self._growth_scores(n, gradients[n], masks[n]))
        for name, keep in masks.items():
            self.enforce(name, keep)

    def _growth_scores(self, name: str, gradient: Tensor, survivors: Tensor) -> Saliency:
        """Gradient magnitudes. Kept weights rank highest, and those that others mask lowest."""
        scores = gradient.abs_().masked_fill_(survivors != 0, torch.finfo(gradient.dtype).max)
        for other in self.context.masks.of(name):
            if other is not survivors:
                scores.masked_fill_(other == 0, -1)
        return Saliency(name, scores)

    def reset_moments(self, param: nn.Parameter, keep: Tensor) -> None:
        if self.spec.momentum_buffer_reset:
            zero_moments(self.context.optimizer, param, keep, _MOMENTS)
