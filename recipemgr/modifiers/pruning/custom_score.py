"""A pruner made from a user's own score function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from pydantic import create_model
from torch import Tensor

from recipemgr.errors import UserError
from recipemgr.model.dtypes import accumulation_dtype
from recipemgr.model.ranks import average_
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import register
from recipemgr.modifiers.fields import Count
from recipemgr.modifiers.pruning.gradual import GradualPruner, GradualPruningModifier
from recipemgr.modifiers.pruning.sampling import Gradients, Sampler, own_randomness
from recipemgr.pruning.scores import Scores

_INPUTS = ("weight", "gradient", "name")


def register_score(score: Callable[..., Tensor]) -> type[GradualPruningModifier]:
    """Decorator: the function's name becomes the tag of a gradual pruner, which is returned.

    The function gives each weight a score, and the lowest are pruned. It takes any of
    ``weight``, ``name`` and ``gradient``: the mean of ``num_grads`` from the ``grad_sampler``.
    """
    if not inspect.isfunction(score) or not score.__name__.isidentifier():
        raise TypeError("register_score decorates a function, whose name becomes the tag")
    taken = inspect.signature(score).parameters
    for name, argument in taken.items():
        if name not in _INPUTS and argument.default is argument.empty:
            raise TypeError(f"{score.__name__} may take {', '.join(_INPUTS)}, but not {name}")
    modifier = create_model(
        score.__name__,
        __base__=_WithGradient if "gradient" in taken else _Scored,
        __module__=score.__module__,
        __doc__=score.__doc__ or "Gradual pruning by a score function.",
    )
    modifier.score = staticmethod(score)
    return register(modifier)


class _Scored(GradualPruningModifier):
    score: ClassVar[Any]

    global_sparsity: bool = False

    def attach(self, context: Context) -> Action[Any]:
        return _ScorePruner(self, context)


class _WithGradient(_Scored):
    num_grads: Count = 1
    grad_sampler_kwargs: dict[str, Any] | None = None


class _ScorePruner(GradualPruner[_Scored]):
    def __init__(self, spec: _Scored, context: Context) -> None:
        super().__init__(spec, context)
        self.taken = inspect.signature(spec.score).parameters
        self.sample: Callable[[], Gradients] = dict
        if isinstance(spec, _WithGradient):
            sampler = Sampler(spec.tag, context, self.params, spec.grad_sampler_kwargs)
            count = spec.num_grads
            self.sample = lambda: {n: g.div_(count) for n, g in sampler.total(count).items()}

    def prune(self, sparsities: Mapping[str, float]) -> None:
        gradients, masks = self.sample(), self.present_masks(copy=True)
        with own_randomness(self._first.device, self.context.clock.step):
            self.rank(masks, sparsities, lambda name: self._scores(name, gradients.get(name)))
        for name, keep in masks.items():
            self.enforce(name, keep)

    def _scores(self, name: str, gradient: Tensor | None) -> Scores:
        param = self.params[name]
        inputs = {"weight": param.detach().clone(), "gradient": gradient, "name": name}
        scores = self.spec.score(**{k: value for k, value in inputs.items() if k in self.taken})
        if not isinstance(scores, Tensor) or scores.shape != param.shape:
            got = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            wanted = f"a tensor of shape {list(param.shape)} for {name}"
            raise UserError(f"{self.spec.tag} must return {wanted}, not {got}")
        scores = scores.detach().to(param.device, accumulation_dtype(scores.dtype), copy=True)
        average_([scores])  # it may rest on what only this rank has seen
        return Scores(name, scores)
