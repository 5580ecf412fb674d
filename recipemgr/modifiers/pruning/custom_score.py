"""A pruner made from a user's own score."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from pydantic import create_model
from torch import Tensor, nn

from recipemgr.model.dtypes import accumulation_dtype
from recipemgr.model.ranks import average_
from recipemgr.modifiers.action import Context
from recipemgr.modifiers.base import register
from recipemgr.modifiers.fields import Count
from recipemgr.modifiers.pruning.gradual import GradualPruningModifier
from recipemgr.modifiers.pruning.sampling import Gradients, Sampler, own_randomness
from recipemgr.modifiers.pruning.scorer import Rank, Scorer
from recipemgr.pruning.scores import Saliency

_INPUTS = ("weight", "gradient", "name")


def register_score(score: Callable[..., Tensor] | type[Scorer]) -> type[GradualPruningModifier]:
    """Decorator: make a score the tag of a gradual pruner, under the score's own name.

    The tag has the fields of a gradual pruner, so the score works with any ``mask_type``,
    ``sparsity_strategy`` and ramp, and with ``global_sparsity``.

    Args:
        score: A function that returns a score for each weight, of which the lowest are pruned.
            It takes any of ``weight`` (a copy), ``name`` and ``gradient`` (the mean of
            ``num_grads`` samples from the ``grad_sampler``). A score that keeps state or corrects
            weights is a subclass of ``Scorer`` instead, as the built-in ones are.

    Returns:
        The tag's modifier class.

    Raises:
        TypeError: If ``score`` is neither, or the function requires another argument.
        ValueError: If another module has registered the name.

    Example:
        >>> @register_score
        ... def TaylorPruningModifier(weight, gradient):
        ...     return (weight * gradient).abs()
    """
    base: type[_Scored] = _Scored
    if inspect.isclass(score) and issubclass(score, Scorer):
        scorer = score
    elif inspect.isfunction(score) and score.__name__.isidentifier():
        taken = inspect.signature(score).parameters
        for name, argument in taken.items():
            if name not in _INPUTS and argument.default is argument.empty:
                raise TypeError(f"{score.__name__} may take {', '.join(_INPUTS)}, but not {name}")
        scorer = type(score.__name__, (_FunctionScorer,), {"function": staticmethod(score)})
        base = _WithGradient if "gradient" in taken else _Scored
    else:
        raise TypeError("register_score takes a function or a Scorer, whose name becomes the tag")
    doc = score.__doc__ or "Gradual pruning by a registered score."
    modifier = create_model(score.__name__, __base__=base, __module__=score.__module__, __doc__=doc)
    modifier.scorer = scorer
    return register(modifier)


class _Scored(GradualPruningModifier):
    global_sparsity: bool = False
    """Whether all tensors are ranked together, or each alone."""


class _WithGradient(_Scored):
    num_grads: Count = 1
    """The number of sampled gradients whose mean the score gets."""
    grad_sampler_kwargs: dict[str, Any] | None = None
    """The argument that the sampler's `data_loader_builder` receives."""


class _FunctionScorer(Scorer):
    function: ClassVar[Any]

    def __init__(self, spec: Any, context: Context, params: Mapping[str, nn.Parameter]) -> None:
        super().__init__(spec, context, params)
        self.taken = inspect.signature(self.function).parameters
        self.gradients: Gradients = {}
        if "gradient" in self.taken:
            self.sampler = Sampler(spec.tag, context, params, spec.grad_sampler_kwargs)

    def prepare(self) -> None:
        if "gradient" in self.taken:
            count = self.spec.num_grads
            self.gradients = {n: g.div_(count) for n, g in self.sampler.total(count).items()}

    def choose(self, rank: Rank) -> dict[str, Tensor]:
        with own_randomness(self.context):
            return super().choose(rank)

    def scores(self, name: str) -> Any:
        weight, gradient = self.params[name].detach().clone(), self.gradients.pop(name, None)
        inputs = {"weight": weight, "gradient": gradient, "name": name}
        return self.function(**{key: value for key, value in inputs.items() if key in self.taken})

    def saliency(self, name: str) -> Saliency:
        scores = super().saliency(name).values
        scores = scores.to(accumulation_dtype(scores.dtype), copy=True)
        average_([scores])  # the function may use data that only this rank has seen
        return Saliency(name, scores)
