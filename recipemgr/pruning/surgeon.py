"""The Optimal Brain Surgeon: what removing weights costs, and how the rest make up for it.

With H the inverse Fisher matrix, a unit Q has the shift s = (H_QQ)^-1 w_Q. Removing it costs
w_Q . s / 2, once the weights have moved by -H[:, Q] s.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from recipemgr.model.devices import float64_device, moved_to
from recipemgr.pruning.fisher import FisherBlocks, InverseFisher

# Bytes for each weight: the vectors that last through an update, and those of one solve.
_HELD, _SCRATCH = 24, 160


@dataclass(frozen=True)
class Approximation:
    """How the Fisher matrix is approximated, and how many weights are pruned as one unit."""

    block: int | None  # None is one block
    damp: float
    across_tensors: bool = False  # one matrix for the unpruned weights of all tensors
    unit: int = 1  # a unit is this many consecutive inputs

    def layout(self, size: int, samples: int) -> FisherBlocks:
        return FisherBlocks(size, max(1, min(self.block or size, size)), samples)

    def groups(self, names: Iterable[str]) -> list[list[str]]:
        """The tensors that share a matrix."""
        return [list(names)] if self.across_tensors else [[name] for name in names]

    def peak_bytes(self, sizes: Mapping[str, int], samples: int) -> int:
        """What an update of dense tensors needs."""
        layouts = [self.layout(sum(sizes[n] for n in g), samples) for g in self.groups(sizes)]
        held = sum(layout.held_bytes + _HELD * layout.size for layout in layouts)
        return held + max(layout.scratch_bytes + _SCRATCH * layout.size for layout in layouts)


class Surgeon:
    """One update of the tensors that share a matrix: ``add`` samples, ``scores``, ``correct``.

    A weight that is zero counts as pruned: it takes no part, and no correction revives it.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], approximation: Approximation, samples: int
    ) -> None:
        self._weights, self._approximation = weights, approximation
        self._device = float64_device(next(iter(weights.values())).device)
        self._alive = self._end_to_end(weights) != 0
        self._places = self._alive.nonzero().flatten() if approximation.across_tensors else None
        size = len(self._alive if self._places is None else self._places)
        self._fisher = InverseFisher(
            approximation.layout(size, samples), approximation.damp, self._device
        )

    def add(self, gradients: Mapping[str, Tensor]) -> None:
        self._fisher.add(self._gathered(gradients))

    def scores(self) -> dict[str, Tensor]:
        """For each weight, the cost of removing its unit."""
        weights = self._gathered(self._weights).double()
        if self._approximation.unit == 1:
            self._shifts = weights / self._fisher.diagonals([0])[0]
            return self._scattered(weights * self._shifts / 2)
        (tensor,) = self._weights.values()
        costs, self._shifts = _unit_costs(
            self._fisher, weights, tensor.shape, self._approximation.unit
        )
        return self._scattered(costs)

    def correct(self, masks: Mapping[str, Tensor]) -> None:
        """Add the corrections of all the units that ``masks`` prune."""
        shifts = self._shifts.masked_fill(self._gathered(masks) != 0, 0)
        for name, change in self._scattered(self._fisher.times(shifts)).items():
            weight = self._weights[name]
            weight.copy_(torch.where(weight == 0, 0, weight - change))

    def _end_to_end(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([tensors[name].reshape(-1).to(self._device) for name in self._weights])

    def _gathered(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The vector that the matrix acts on."""
        flat = self._end_to_end(tensors)
        return flat.mul_(self._alive) if self._places is None else flat[self._places]

    def _scattered(self, vector: Tensor) -> dict[str, Tensor]:
        if self._places is not None:
            vector = vector.new_zeros(len(self._alive)).index_copy_(0, self._places, vector)
        parts = vector.split([weight.numel() for weight in self._weights.values()])
        return {
            name: moved_to(part.view(weight.shape), weight.device)
            for (name, weight), part in zip(self._weights.items(), parts, strict=True)
        }


def _unit_costs(
    fisher: InverseFisher, weights: Tensor, shape: Sequence[int], unit: int
) -> tuple[Tensor, Tensor]:
    """The costs and shifts of units of ``unit`` inputs, for each of the flat ``weights``."""
    outputs, inputs, kernel = shape[0], shape[1], math.prod(shape[2:])

    def in_units(vector: Tensor) -> Tensor:
        rows = pad(vector.view(outputs, inputs, kernel).mT, (0, -inputs % unit))
        return rows.reshape(-1, unit)

    def flat(units: Tensor) -> Tensor:
        return units.reshape(outputs, kernel, -1)[..., :inputs].mT.flatten()

    # Neighbouring inputs lie a kernel apart, so all of H_QQ is on a few diagonals of H.
    bands = [in_units(band) for band in fisher.diagonals([k * kernel for k in range(unit)])]
    real = in_units(torch.ones_like(weights, dtype=torch.bool))  # a row's last unit may be short
    corner = weights.new_empty(len(real), unit, unit)
    for a, b in itertools.combinations_with_replacement(range(unit), 2):
        entries = torch.where(real[:, b], bands[b - a][:, a], float(a == b))
        corner[:, a, b] = corner[:, b, a] = entries
    units = in_units(weights)
    shifts = torch.linalg.solve(corner, units.unsqueeze(-1)).squeeze(-1)
    costs = (units * shifts).sum(1, keepdim=True) / 2
    return flat(costs.expand(-1, unit)), flat(shifts)
