"""The shapes in which weights are pruned.

A pattern gets each weight as [outputs, inputs, kernel...], however its layer stores it. Blocks and
groups lie in the plane of the first two axes, separately at each kernel position.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from recipemgr.model.ranks import Shards
from recipemgr.pruning.scores import Saliency, array
from recipemgr.pruning.select import prune_jointly, prune_lowest, refuse_nan

Shape = Sequence[int]
# Scores beside the mask to rewrite, for each tensor that is ranked with the others.
Ranked = Sequence[tuple[Saliency, Tensor]]

NAMES = ("unstructured", "block4", "block", "filter", "channel", "tensorrt")
_NO_INPUT_AXIS = "it has no input axis"


class Pattern:
    """The unit in which weights are pruned. Unless a subclass says otherwise, it is one weight."""

    has_axes = True  # it tells a layer's inputs from its outputs
    scored_by_norm = False  # a unit's score ignores the signs of its weights' scores
    ranks_globally = True  # the units of different tensors can compete

    @property
    def within_rows(self) -> bool:
        """Whether each unit lies in one row, so that a tensor sharded by rows can be pruned."""
        return True

    @property
    def fixed_sparsity(self) -> float | None:
        """The only sparsity above 0 that it can give, or None if it can give any."""
        return None

    def gives(self, sparsity: float) -> bool:
        fixed = self.fixed_sparsity
        return fixed is None or not sparsity or abs(sparsity - fixed) <= 0.01 + 1e-9

    def misfit(self, shape: Shape) -> str | None:
        """Why a tensor of this shape cannot take the pattern, or None if it can."""
        return _NO_INPUT_AXIS if self.has_axes and len(shape) < 2 else None

    def units(self, shape: Shape) -> int:
        return math.prod(shape)

    def units_to_prune(self, targets: Sequence[tuple[Shape, float]]) -> int:
        """Count the units that go, given the shape and sparsity of each tensor in one ranking.

        Below a sparsity of 1, each matrix keeps a unit, as nothing would pass through an empty one.
        """
        units: Counter[float] = Counter()  # by sparsity, so that each is multiplied only once
        for shape, sparsity in targets:
            units[sparsity] += self.units(shape)
        spared = sum(len(shape) > 1 and s < 1 and self.units(shape) > 0 for shape, s in targets)
        return min(round(sum(s * size for s, size in units.items())), units.total() - spared)

    def prune(self, ranked: Ranked, number: int, shards: Shards) -> None:
        """Rewrite the masks so that ``number`` units are pruned."""
        prune_jointly(ranked, number, shards)


@dataclass(frozen=True)
class Unstructured(Pattern):
    """Each weight is a unit."""

    has_axes = False


@dataclass(frozen=True)
class PerRow(Pattern):
    """Single weights, ranked within each output's row, as Wanda does (arXiv:2306.11695).

    A unit is one weight of every row, so all rows end with the same sparsity.
    """

    ranks_globally = False

    def units(self, shape: Shape) -> int:
        return math.prod(shape[1:])

    def prune(self, ranked: Ranked, number: int, shards: Shards) -> None:
        _refuse_nan_scores(ranked, shards)
        for scores, keep in ranked:
            rows = keep.new_ones(keep.flatten(1).shape)
            lowest = scores.whole().flatten(1).argsort(dim=1, stable=True)[:, :number]
            keep.copy_(rows.scatter_(1, lowest, 0).view(keep.shape))


@dataclass(frozen=True)
class Tiles(Pattern):
    """Tiles of ``rows`` outputs by ``columns`` inputs, scored by their mean. -1 is a whole axis."""

    rows: int
    columns: int
    ragged: bool = False  # whether a row may end in a shorter tile

    @property
    def within_rows(self) -> bool:
        return self.rows == 1

    def misfit(self, shape: Shape) -> str | None:
        if len(shape) < 2:
            return _NO_INPUT_AXIS
        rows, columns = self._size(shape)
        if shape[0] % rows:
            return f"{rows} does not divide its {shape[0]} outputs"
        if shape[1] % columns and not self.ragged:
            return f"{columns} does not divide its {shape[1]} inputs"
        return None

    def units(self, shape: Shape) -> int:
        rows, columns = self._size(shape)
        return shape[0] // rows * math.ceil(shape[1] / columns) * math.prod(shape[2:])

    def prune(self, ranked: Ranked, number: int, shards: Shards) -> None:
        tiles = [(Saliency(s.name, self._means(s.whole())), self._any(keep)) for s, keep in ranked]
        prune_jointly(tiles, number, shards)
        for (_, keep), (_, kept) in zip(ranked, tiles, strict=True):
            for lane in self._lanes(keep):
                array(lane)[...] = array(kept)[:, :, : lane.shape[2]]

    def _size(self, shape: Shape) -> tuple[int, int]:
        return (
            shape[0] if self.rows == -1 else self.rows,
            shape[1] if self.columns == -1 else self.columns,
        )

    def _lanes(self, tensor: Tensor) -> list[Tensor]:
        """Views [tile row, row in the tile, tile column, kernel...], one per column of a tile."""
        rows, columns = self._size(tensor.shape)
        banded = tensor.unflatten(0, (len(tensor) // rows, rows))
        return [banded[:, :, column::columns] for column in range(min(columns, tensor.shape[1]))]

    def _sums(self, tensor: Tensor) -> Tensor:
        first, *others = self._lanes(tensor)
        sums = first.clone(memory_format=torch.contiguous_format)
        for lane in others:
            array(sums)[:, :, : lane.shape[2]] += array(lane)
        return sums if sums.shape[1] == 1 else sums.sum(1, keepdim=True)

    def _means(self, scores: Tensor) -> Tensor:
        rows, columns = self._size(scores.shape)
        sums, whole = self._sums(scores), scores.shape[1] // columns
        sums[:, :, :whole] /= rows * columns
        sums[:, :, whole:] /= rows * (scores.shape[1] % columns)
        return sums

    def _any(self, keep: Tensor) -> Tensor:
        return self._sums(keep.view(torch.bool)).bool().view(torch.uint8)


@dataclass(frozen=True)
class WholeChannels(Pattern):
    """Whole output channels (axis 0) or input channels (axis 1), scored by their L2 norm."""

    axis: Literal[0, 1]
    within_rows = False
    scored_by_norm = True
    ranks_globally = False

    def units(self, shape: Shape) -> int:
        return shape[self.axis]

    def units_to_prune(self, targets: Sequence[tuple[Shape, float]]) -> int:
        """Count them in the narrowest tensor, at the lowest sparsity. Below 1, a channel stays."""
        sparsity = min(s for _, s in targets)
        width = min(self.units(shape) for shape, _ in targets)
        return min(round(sparsity * width), width - (0 < sparsity < 1))

    def norms(self, scores: Saliency) -> Tensor:
        rows = scores.whole().movedim(self.axis, 0).unsqueeze(-1).flatten(1)
        norms: Tensor = rows.norm(dim=1)
        return norms

    def prune(self, ranked: Ranked, number: int, shards: Shards) -> None:
        """The tensors all lose the same ``number`` channels, ranked by their summed norms.

        In a tensor k times as wide as the narrowest, k consecutive channels form one unit.
        """
        width = min(keep.shape[self.axis] for _, keep in ranked)
        device = ranked[0][1].device  # a model may span several
        norms = [self.norms(scores).view(width, -1).mean(1).to(device) for scores, _ in ranked]
        refuse_nan([s.name for (s, _), n in zip(ranked, norms, strict=True) if n.isnan().any()])
        runs = [keep.movedim(self.axis, 0).unflatten(0, (width, -1)) for _, keep in ranked]
        kept = torch.stack([run.flatten(1).amax(1).to(device) for run in runs]).amax(0)
        total = Saliency(ranked[0][0].name, torch.stack(norms).sum(0))
        prune_lowest([(total, kept)], number if width > 1 else 0, shards)
        for run in runs:
            run.copy_(kept.view(width, *[1] * (run.dim() - 1)))


@dataclass(frozen=True)
class NOutOfM(Pattern):
    """Of each ``m`` consecutive inputs, the ``n`` with the highest scores are kept."""

    n: int
    m: int

    def misfit(self, shape: Shape) -> str | None:
        if len(shape) < 2:
            return _NO_INPUT_AXIS
        return f"{self.m} does not divide its {shape[1]} inputs" if shape[1] % self.m else None

    @property
    def fixed_sparsity(self) -> float:
        return 1 - self.n / self.m

    def prune(self, ranked: Ranked, number: int, shards: Shards) -> None:
        """Any ``number`` but 0 applies the pattern."""
        _refuse_nan_scores(ranked, shards)
        for scores, keep in ranked:
            if number:
                self._keep_best(scores.whole(), keep)
            else:
                keep.fill_(1)

    def _keep_best(self, scores: Tensor, keep: Tensor) -> None:
        lanes = [array(scores[:, i :: self.m].contiguous()) for i in range(self.m)]
        kept = [array(keep[:, i :: self.m].contiguous()) for i in range(self.m)]
        small = torch.uint8 if self.m < 256 else torch.int32
        beaten = array(keep.new_zeros(self.m, *kept[0].shape, dtype=small))
        for i, j in itertools.combinations(range(self.m), 2):
            i_loses = (lanes[i] < lanes[j]) | ((lanes[i] == lanes[j]) & (kept[i] <= kept[j]))
            beaten[i] += i_loses
            beaten[j] += ~i_loses
        for i in range(self.m):
            array(keep)[:, i :: self.m] = beaten[i] < self.n


def swap_axes(weight: Tensor, groups: int) -> Tensor:
    """[inputs, outputs / groups, ...] as [outputs, inputs / groups, ...], and the reverse.

    With one group the result is a view.
    """
    swapped: Tensor = weight.unflatten(0, (groups, -1)).transpose(1, 2)
    return swapped.flatten(0, 1)


def _refuse_nan_scores(ranked: Ranked, shards: Shards) -> None:
    invalid = [s.name for s, keep in ranked if keep.numel() and s.values.max().isnan()]
    refuse_nan([name for names in shards.gather(invalid) for name in names])


def parse(mask_type: str | Sequence[int]) -> Pattern | None:
    """The pattern that a recipe's ``mask_type`` names, if it names one."""
    if not isinstance(mask_type, str):
        mask_type = "x".join(map(str, mask_type))
    size = r"\s*(-1|[1-9]\d{0,8})\s*"
    if tile := re.fullmatch(f"{size}x{size}", mask_type):
        return Tiles(int(tile[1]), int(tile[2]))
    if group := re.fullmatch(r"([1-9]\d{0,2}):([1-9]\d{0,2})", mask_type):
        return NOutOfM(int(group[1]), int(group[2])) if int(group[1]) <= int(group[2]) else None
    block4 = Tiles(1, 4, ragged=True)
    patterns: list[Pattern] = [Unstructured(), block4, block4]
    patterns += [WholeChannels(0), WholeChannels(1), NOutOfM(2, 4)]
    return dict(zip(NAMES, patterns, strict=True)).get(mask_type)
