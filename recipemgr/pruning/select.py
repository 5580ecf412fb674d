"""Pruning exactly the lowest scores, without a sort and with little scratch memory.

A sample brackets the threshold, one pass collects the few scores inside the bracket, and
another writes the masks. The sample decides only how long this takes, never the result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from recipemgr.errors import UserError
from recipemgr.model.devices import has_float64
from recipemgr.model.ranks import Shards
from recipemgr.pruning.scores import Array, Saliency, array, count, on_host

_LEAST_DENSITY = 1 / 20  # of the overall one
_TOO_FEW_TO_SAMPLE = 1 << 15
# Half the bracket, in standard deviations of the sample's quantile. The last cannot miss.
_MARGINS = (4.0, 16.0, math.inf)


def prune_jointly(ranked: Sequence[tuple[Saliency, Tensor]], number: int, shards: Shards) -> None:
    """Prune as ``prune_lowest`` does, but empty none of several tensors.

    Each keeps a twentieth of the density that they have together, and at least one unit. The
    others lose that much more, so the count stays exact.
    """
    prune_lowest(ranked, number, shards)
    if len(ranked) < 2:
        return
    sizes = np.sum(shards.gather([keep.numel() for _, keep in ranked]), axis=0)
    floors = np.ceil(sizes * (1 - number / max(sizes.sum(), 1)) * _LEAST_DENSITY).astype(int)
    free = list(range(len(ranked)))
    while True:
        counts = [count(array(keep.view(torch.bool))) for _, keep in ranked]
        kept = np.sum(shards.gather(counts), axis=0)
        if not (starved := [index for index in free if kept[index] < floors[index]]):
            return
        for index in starved:
            prune_lowest([ranked[index]], pruned := int(sizes[index] - floors[index]), shards)
            free.remove(index)
            number -= pruned
        prune_lowest([ranked[index] for index in free], number, shards)


def prune_lowest(ranked: Sequence[tuple[Saliency, Tensor]], number: int, shards: Shards) -> None:
    """Rewrite the masks so that exactly ``number`` units of them all are pruned.

    Among equal scores, those that their mask already prunes go first, then the earliest.
    """
    wide = any(scores.dtype == torch.float64 for scores, _ in ranked)
    wide = wide and all(has_float64(keep.device) for _, keep in ranked)
    pool = _Pool(ranked, shards, torch.float64 if wide else torch.float32)
    total = shards.total(sum(keep.numel() for _, keep in ranked))
    if not 0 < number < total:
        for _, keep in ranked:
            keep.fill_(number <= 0)
        return
    for margin in _MARGINS:
        low, high = _bracket(pool, number / total, total, margin)
        if low == high and _cut_through_ties(pool, low, number):
            return
        up_to_low, inside = _probe(pool, low, high)
        place = number - up_to_low
        threshold = (
            low if place <= 0 else high if place > len(inside) else _kth_smallest(inside, place)
        )
        if threshold < high and count(inside <= threshold) == place:  # no tie at the cut
            for scores, keep in pool.pieces():
                keep[...] = scores > threshold
            return
        if _cut_through_ties(pool, threshold, number):
            return


def refuse_nan(names: Sequence[str]) -> None:
    if names:
        raise UserError(f"cannot prune {names[0]}: it has NaN weights or scores")


@dataclass(frozen=True)
class _Pool:
    """This rank's part of everything that is ranked together."""

    ranked: Sequence[tuple[Saliency, Tensor]]
    shards: Shards
    dtype: torch.dtype

    def pieces(self) -> Iterator[tuple[Array, Array]]:
        for scores, keep in self.ranked:
            yield from scores.pieces(keep, self.dtype)

    def survey(self) -> Iterator[tuple[int, Array, Array]]:
        """Each piece with its tensor's index. Raises at the end if any score was NaN."""
        invalid = []
        for index, (source, mask) in enumerate(self.ranked):
            for scores, keep in source.pieces(mask, self.dtype):
                if math.isnan(scores.max()):
                    invalid.append(source.name)
                yield index, scores, keep
        refuse_nan([name for names in self.shards.gather(invalid) for name in names])

    def collect(self, parts: list[Array]) -> Array:
        """The ``parts`` of all ranks and devices, end to end. They are few, so on the host."""
        own = np.concatenate([np.empty(0, np.float32), *map(on_host, parts)])
        return np.concatenate(self.shards.gather(own))


def _kth_smallest(values: Array, k: int) -> float:
    """The ``k``-th smallest value, where the smallest is the first."""
    return float(np.partition(values, k - 1)[k - 1])


def _bracket(pool: _Pool, share: float, total: int, margin: float) -> tuple[float, float]:
    """Two scores that most likely have the threshold between them."""
    if total < _TOO_FEW_TO_SAMPLE or math.isinf(margin):
        return -math.inf, math.inf
    random = np.random.default_rng(0)  # our own, to leave the user's generators alone
    rate = total ** (-1 / 3)
    sample = pool.collect(
        [
            scores.at(random.integers(size, size=math.ceil(size * rate)), pool.dtype)
            for scores, keep in pool.ranked
            if (size := keep.numel())
        ]
    )
    reach = margin * math.sqrt(len(sample) * share * (1 - share)) + margin
    first, last = int(len(sample) * share - reach), int(len(sample) * share + reach)
    return (
        _kth_smallest(sample, first) if first >= 1 else -math.inf,
        _kth_smallest(sample, last) if last <= len(sample) else math.inf,
    )


def _probe(pool: _Pool, low: float, high: float) -> tuple[int, Array]:
    """How many scores are at most ``low``, and those strictly between it and ``high``."""
    up_to_low, inside = 0, []
    for _, scores, _ in pool.survey():
        above = scores > low
        up_to_low += math.prod(scores.shape) - count(above)
        above &= scores < high
        inside.append(scores[above])
    return pool.shards.total(up_to_low), pool.collect(inside)


def _cut_through_ties(pool: _Pool, threshold: float, number: int) -> bool:
    """Prune all below ``threshold`` and some at it, unless it proves to be the wrong one."""
    below = 0
    ties = np.zeros((2, len(pool.ranked)), np.int64)  # pruned so far or kept, by tensor
    for index, scores, keep in pool.survey():
        below += count(scores < threshold)
        tied = scores == threshold
        kept = count(tied & keep)
        ties[:, index] += (count(tied) - kept, kept)

    queue = np.stack(pool.shards.gather(ties), axis=-1)  # flattened, the order in which they go
    wanted = number - pool.shards.total(below)
    if not 0 <= wanted <= queue.sum():
        return False
    ahead = queue.cumsum().reshape(queue.shape) - queue
    quotas = (wanted - ahead)[..., pool.shards.rank]

    for index, (source, mask) in enumerate(pool.ranked):
        of_pruned, of_kept = map(int, quotas[:, index])
        for scores, keep in source.pieces(mask, pool.dtype):
            tied, stays = scores == threshold, scores > threshold
            of_pruned = _spare_after(of_pruned, tied & ~keep, stays)
            of_kept = _spare_after(of_kept, tied & keep, stays)
            keep[...] = stays
    return True


def _spare_after(quota: int, tied: Array, stays: Array) -> int:
    """Prune the first ``quota`` ties and mark the rest in ``stays``. Return the unused quota."""
    present = count(tied)
    if quota <= 0:
        stays |= tied
    elif quota < present:
        stays |= tied & (tied.reshape(-1).cumsum(0).reshape(tied.shape) > quota)
    return quota - present
