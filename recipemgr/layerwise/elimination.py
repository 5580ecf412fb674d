"""Choosing the input channels that layers can best do without, and refitting the layers.

This is the optimal brain surgeon for groups of inputs, as in ZipLM (arXiv:2302.04089). A channel
costs little if the others can stand in for it, so the costs are renewed as channels go.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from recipemgr.layerwise.statistics import Problem, Statistics

_ROUNDS = 12
_OF_DRIFT = 0.7  # the share that is made up for. All of it would fit the samples too closely


class Elimination:
    """A layer's least-squares problem, from which input channels are taken out in turn.

    Channels are given as ``positions`` [channel, k] on the layer's input axis.
    """

    def __init__(self, weight: Tensor, statistics: Statistics) -> None:
        problem = Problem.of(weight, statistics, dampening=0.01)
        self._shape, self._scales = weight.shape, problem.scales
        self._inverse = torch.cholesky_inverse(torch.linalg.cholesky(problem.gram)).mT
        self._weight = problem.weight.baddbmm(problem.drift, self._inverse, alpha=_OF_DRIFT)
        importance = statistics.importance
        if importance is None:  # the error then counts relative to the size of the outputs
            gains = weight.new_ones(len(weight)) if statistics.gains is None else statistics.gains
            power = (problem.weight.square().sum(2).flatten() * gains.square()).sum()
            importance = gains.square() / power.clamp_min(torch.finfo(power.dtype).tiny)
        # The weight again, in a basis in which the outputs' squared errors simply add up.
        self._weighed = self._weight * importance.sqrt().view(len(self._weight), -1, 1)
        if statistics.correlation is not None:
            self._weighed = torch.linalg.cholesky(statistics.correlation).mT @ self._weighed

    def costs(self, positions: Tensor) -> Tensor:
        """Compute what losing each channel alone would add to the error."""
        costs = torch.zeros(len(positions))
        for group, chosen, columns in self._by_group(positions):
            blocks = self._inverse[group][columns[:, :, None], columns[:, None]]
            weights = self._weighed[group].mT[columns]
            added = torch.linalg.solve(blocks, weights @ weights.mT).diagonal(dim1=1, dim2=2)
            costs[chosen] = added.sum(1).float().cpu()
        return costs

    def remove(self, positions: Tensor) -> None:
        """Zero the weights of these channels, and let the others make up for them."""
        for group, _, columns in self._by_group(positions):
            inverse, gone = self._inverse[group], columns.flatten()
            rows = inverse[gone]
            shares = torch.linalg.solve(rows[:, gone], rows)
            for weight in (self._weight[group], self._weighed[group]):
                weight.addmm_(weight[:, gone], shares, alpha=-1).index_fill_(1, gone, 0)
            inverse.addmm_(rows.mT, shares, alpha=-1).index_fill_(0, gone, 0).index_fill_(
                1, gone, 0
            )

    def weight(self) -> Tensor:
        """Return the refitted weight, as [outputs, inputs, kernel...]."""
        return (self._weight / self._scales).reshape(self._shape)

    def _by_group(self, positions: Tensor) -> list[tuple[int, Tensor, Tensor]]:
        """List each group of a convolution with the channels in it, and with their columns."""
        inputs, taps = self._shape[1], self._shape[2:].numel()
        groups = positions[:, 0] // inputs
        columns = ((positions % inputs)[..., None] * taps + torch.arange(taps)).flatten(1)
        return [
            (group, groups == group, columns[groups == group].to(self._weight.device))
            for group in groups.unique().tolist()
        ]


def choose_channels(
    readers: Sequence[tuple[Elimination, Tensor]], count: int, sections: int = 1
) -> Tensor:
    """Remove ``count`` channels of each section from all ``readers``, and mark those that stay.

    Each reader comes with the positions at which it reads the channels.
    """
    keep = torch.ones(len(readers[0][1]), dtype=torch.bool)
    for rounds_left in range(_ROUNDS, 0, -1):
        if not (share := math.ceil(count / rounds_left)):
            break
        costs = torch.full(keep.shape, torch.inf)
        found = torch.stack([reader.costs(positions[keep]) for reader, positions in readers])
        costs[keep] = found.sum(0).nan_to_num()
        lowest = costs.view(sections, -1).argsort(dim=1, stable=True)[:, :share]
        gone = torch.zeros_like(keep).view(sections, -1).scatter_(1, lowest, True).flatten()
        for reader, positions in readers:
            reader.remove(positions[gone])
        keep, count = keep & ~gone, count - share
    return keep
