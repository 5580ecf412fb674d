"""Rounding one layer's weights so that its outputs change least: GPTQ (arXiv:2210.17323)."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from recipemgr.layerwise.layers import Layer
from recipemgr.layerwise.pruning import refit
from recipemgr.layerwise.statistics import Problem, Statistics
from recipemgr.quantization.grid import Grid, pinned_grid
from recipemgr.quantization.policy import Format

_BLOCK = 64  # columns whose errors are passed on to the others in one product
_REFITS = 4
_CLIPPINGS = (1.0, 0.93, 0.86, 0.79, 0.72, 0.65, 0.55)  # of the range that spans the weights


def gptq(
    layer: Layer,
    statistics: Statistics,
    dense: Tensor,
    weight: Tensor,
    form: Format,
    spanning_grid: Callable[[Tensor], Grid],
    dampening: float = 0.01,
) -> tuple[Tensor, Grid]:
    """Find a weight on a grid that has the zeros of ``weight`` and the outputs of ``dense``.

    The columns with the largest inputs are rounded first, while most others are free to make up
    for them. Weights are [outputs, inputs, kernel...], but the grid, and what ``spanning_grid``
    takes to give one, are laid out as the layer stores its weight.
    """
    problem = Problem.of(dense, statistics, dampening)
    order = problem.scales.square().sum((0, 1)).argsort(stable=True)
    factor = torch.linalg.cholesky(problem.gram[:, order][:, :, order])
    kept = statistics.grouped(weight != 0)
    if kept.all():
        shift = torch.cholesky_solve(problem.drift[..., order].mT, factor).mT
        best = problem.weight.index_add(2, order, shift)
    else:
        start = statistics.grouped(weight) * problem.scales
        best = refit(problem, start, kept.to(start.dtype), _REFITS)

    # A column's error costs only as much as the columns after it cannot make up for.
    pivots = factor.diagonal(dim1=1, dim2=2)[:, None]
    costs = (pivots[..., order.argsort()] * problem.scales).square().expand_as(best)
    stored, costs = (
        layer.oriented(t.reshape(weight.shape)) for t in (best / problem.scales, costs)
    )
    grid = spanning_grid(stored)
    grid = clipped(
        pinned_grid(grid.scale, grid.zero, form, 1 - grid.group_axis), stored, costs, form
    )

    spread = grid.spread(stored)
    scale, zero = (statistics.grouped(layer.oriented(p.expand_as(stored))) for p in spread[:2])
    bounds = ((end - zero) * kept for end in (grid.least, grid.most))
    columns = (t.mT[:, order] for t in (best, scale * problem.scales, *bounds))
    steps = _sweep(factor.div_(pivots.clone()), *columns)[:, order.argsort()].mT
    return (steps * scale).reshape(weight.shape).add_(0.0), grid  # adding 0 turns -0 into 0


def _sweep(feedback: Tensor, best: Tensor, scale: Tensor, least: Tensor, most: Tensor) -> Tensor:
    """Round from the last column to the first. All but ``feedback`` are [group, column, output].

    With the Gram matrix as L D L', where L is ``feedback``, an error e costs the sum of the
    D (e L)^2. Term k depends only on the columns from k on, so column k is chosen to make it
    least. That is GPTQ's update with no matrix inverse (Chee et al., arXiv:2307.13304).
    """
    steps, errors = torch.zeros_like(best), torch.zeros_like(best)
    for end in range(best.shape[1], 0, -_BLOCK):
        block = slice(max(end - _BLOCK, 0), end)
        wanted = best[:, block].baddbmm(feedback[:, end:, block].mT, errors[:, end:])
        within, so_far = feedback[:, block, block].mT.contiguous(), errors[:, block]
        parts = (t[:, block].split(1, 1) for t in (best, scale, least, most, steps, errors))
        columns = zip(wanted.split(1, 1), within.split(1, 1), *parts, strict=True)
        for target, shares, exact, size, low, high, step, error in reversed(list(columns)):
            torch.clamp(target.baddbmm(shares, so_far).div_(size).round_(), low, high, out=step)
            torch.addcmul(exact, step, size, value=-1, out=error)
    return steps


def clipped(grid: Grid, weight: Tensor, costs: Tensor, form: Format) -> Grid:
    """Shrink each scale of the grid as far as that lowers the squared errors times ``costs``."""
    if form.bits == 8:
        return grid
    spread = grid.spread(weight)
    exact, costs = weight / spread.scale, costs * spread.scale.square()
    least, most = grid.least - spread.zero, grid.most - spread.zero
    losses = []
    for share in _CLIPPINGS:
        steps = (exact / share).round_().clamp_(least, most)
        errors = exact.sub(steps, alpha=share).square_().mul_(costs)
        losses.append(_sum_by_scale(errors, grid) if form.per_channel else errors.sum())
    shares = grid.scale.new_tensor(_CLIPPINGS)[torch.stack(losses).argmin(0)]
    return grid._replace(scale=grid.scale * shares)


def _sum_by_scale(errors: Tensor, grid: Grid) -> Tensor:
    if grid.group_size is not None:
        groups = errors.split(grid.group_size, grid.group_axis)
        errors = torch.stack([group.sum(grid.group_axis) for group in groups], grid.group_axis)
    return errors.sum_to_size(grid.scale.shape)
