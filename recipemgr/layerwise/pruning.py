"""Pruning one layer from the statistics of its inputs.

Weights and masks are [outputs, inputs, kernel...]. A mask is true where a weight is kept.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from recipemgr.layerwise.statistics import Problem, Statistics, rough_dtype
from recipemgr.model.ranks import Shards
from recipemgr.pruning.patterns import Pattern
from recipemgr.pruning.scores import Saliency

# ADMM's settings, chosen by the error that they left in layers of a ResNet and of a Llama.
_PENALTY, _RELAXATION, _FAVOUR = 0.45, 1.7, 3.0
_ITERATIONS, _REFITS = 16, 5
_JOINTLY = 4  # times as many steps of a refit, if all outputs are one problem


def choose_mask(
    scores: Tensor, pattern: Pattern, sparsity: float, allowed: Tensor | None = None
) -> Tensor:
    """Prune the lowest of scores that are not negative, starting with those not ``allowed``."""
    keep = torch.ones_like(scores, dtype=torch.uint8)
    if allowed is not None:
        scores = scores.where(allowed, -1.0)
    number = pattern.units_to_prune([(scores.shape, sparsity)])
    pattern.prune([(Saliency("a layer", scores), keep)], number, Shards(scores))
    return keep.bool() if allowed is None else keep.bool() & allowed


def wanda(
    weight: Tensor,
    statistics: Statistics,
    pattern: Pattern,
    sparsity: float,
    allowed: Tensor | None = None,
) -> Tensor:
    """Choose a mask by magnitude times the norm of the input (Sun et al., arXiv:2306.11695)."""
    scores = statistics.grouped(weight).square() * statistics.squares[:, None]
    return choose_mask(scores.view(weight.shape), pattern, sparsity, allowed)


class Reconstruction:
    """Prunes a layer, and fits the weights that remain so that its outputs change least.

    This is SparseGPT's problem (Frantar and Alistarh, arXiv:2301.00774). It is solved by ADMM
    (Boža, arXiv:2401.02938), which chooses the mask anew as the weights adapt, and comes nearer
    to the optimum than the paper's single sweep. All calls of ``prune`` share one matrix inverse.

    Outputs with more importance keep more weights. If that was not measured, it follows from the
    gains of a batch norm after the layer.
    """

    def __init__(self, weight: Tensor, statistics: Statistics, dampening: float = 0.01) -> None:
        self._shape = weight.shape
        problem = Problem.of(weight, statistics, dampening)
        penalized = problem.gram.clone()
        penalized.diagonal(dim1=1, dim2=2).add_(_PENALTY)
        # It is symmetric, and the transposed view is the one that lies in rows.
        self._inverse = torch.cholesky_inverse(torch.linalg.cholesky(penalized)).mT
        # What removing a weight costs, over its square, if the others make up for it.
        self._costs = 1 / self._inverse.diagonal(dim1=1, dim2=2)[:, None]
        importance = statistics.importance
        if importance is None and statistics.gains is not None:
            importance = statistics.gains.square()
        if importance is not None:
            relative = importance / importance.mean().clamp_min(torch.finfo(importance.dtype).tiny)
            self._costs = self._costs * relative.view(len(penalized), -1, 1)
        self._inverse = self._inverse.to(rough_dtype(self._inverse))
        self._problem = replace(problem, gram=problem.gram.to(self._inverse.dtype))

    def prune(
        self,
        pattern: Pattern,
        sparsity: float,
        allowed: Tensor | None = None,
        iterations: int = _ITERATIONS,
    ) -> tuple[Tensor, Tensor]:
        """Return the new weight and its mask. Weights that are not ``allowed`` are pruned too."""
        problem = self._problem
        sparse = problem.weight
        dual, kept = torch.zeros_like(sparse), torch.zeros_like(sparse)
        for iteration in range(1, iterations + 1):
            pull = problem.drift.add(sparse - dual - problem.weight, alpha=_PENALTY)
            free = problem.weight + pull.to(self._inverse.dtype) @ self._inverse
            merged = sparse.lerp(free, _RELAXATION).add_(dual)
            # Kept weights are favoured more and more, or the mask would never settle.
            favour = kept.mul_(_FAVOUR * (iteration / iterations) ** 2).add_(1)
            scores = favour.mul_(self._costs).mul_(merged.square()).view(self._shape)
            keep = choose_mask(scores, pattern, sparsity, allowed)
            kept = keep.view(merged.shape).to(merged.dtype)
            sparse = merged * kept
            dual = merged.sub_(sparse)
        fitted = refit(problem, sparse, kept, min(_REFITS, iterations // 3)) / problem.scales
        return fitted.view(self._shape).where(keep, 0.0), keep

    def added_error(self, new: Tensor, importance: Tensor) -> float:
        """Compute how much more weighted squared error ``new`` has than the old weight."""
        problem = self._problem
        change = new.reshape(problem.weight.shape) * problem.scales - problem.weight
        errors = problem.times_metric(change) * (problem.times_gram(change) - 2 * problem.drift)
        factors = importance if problem.metric is None else importance.mean()
        return float((errors.sum(2).flatten() * factors).sum())


def refit(problem: Problem, start: Tensor, kept: Tensor, iterations: int) -> Tensor:
    """Fit the weights where ``kept`` is 1 by conjugate gradients.

    Each output is fitted by itself, unless the problem has a metric. They then make up for each
    other's errors, as far as the rest of the model reads them together.
    """
    tiny, metric = torch.finfo(start.dtype).tiny, problem.metric
    axes, sizes = ((-1,), 1.0) if metric is None else ((-2, -1), metric.diagonal()[:, None])
    weight, residual = start.clone(), problem.residual(start).mul_(kept)
    direction, size = torch.zeros_like(start), start.new_ones(())
    for _ in range(iterations * (1 if metric is None else _JOINTLY)):
        scaled = residual / sizes
        previous, size = size, (residual * scaled).sum(axes, keepdim=True)
        direction = scaled.addcmul_(direction, size / previous.clamp_min(tiny))
        response = problem.times_metric(problem.times_gram(direction)).mul_(kept)
        step = size / (direction * response).sum(axes, keepdim=True).clamp_min(tiny)
        weight.addcmul_(direction, step)
        residual.addcmul_(response, step, value=-1)
    return weight
