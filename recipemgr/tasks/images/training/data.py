"""The batches of one run, as one rank sees them."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from recipemgr.tasks.images.data.batches import (
    BatchBuilder,
    BatchSpec,
    Loader,
    in_batches,
    sample_batches,
    shuffled,
)
from recipemgr.tasks.images.data.images import Labelled, Splits
from recipemgr.tasks.images.flags import Flags
from recipemgr.tasks.images.launch import Ranks
from recipemgr.tasks.images.preprocessing import Preprocessing
from recipemgr.utils.machine import usable_cores

_MOST_WORKERS = 8


class TrainingData:
    def __init__(
        self, data: Splits, preprocessing: Preprocessing, flags: Flags, ranks: Ranks
    ) -> None:
        self.preprocessing, self.flags, self.ranks = preprocessing, flags, ranks
        self.class_names, self.size = [str(name) for name in data.class_names], len(data.train)
        self._plain = BatchBuilder(data.train, preprocessing)
        self._train = BatchBuilder(data.train, preprocessing, True, len(self.class_names))
        self._train.prepare(flags.cache_dataset)
        self.val = validation_loader(data.val, preprocessing, flags, ranks)
        self.steps_per_epoch = math.ceil(len(self._specs(0)) / flags.gradient_accum_steps)

    def train(self, epoch: int, first_step: int) -> Loader:
        specs = self._specs(epoch)[first_step * self.flags.gradient_accum_steps :]
        return _make_loader(self._train, specs, self.flags, self.ranks)

    def sample(self, seed: int, batch_size: int, batches: int | None) -> Loader:
        """Training images without augmentation, in the order that ``seed`` gives."""
        return sample_batches(self._plain, self.ranks.device, seed, batch_size, batches)

    @property
    def example(self) -> Tensor:
        return next(iter(self.sample(0, batch_size=1, batches=1)))[0]

    def _specs(self, epoch: int) -> list[BatchSpec]:
        """In the order of ``DistributedSampler(seed=seed)`` at ``epoch``, padded as it pads."""
        flags, rank, ranks = self.flags, self.ranks.rank, self.ranks.count
        count = self.size
        order = shuffled(count, flags.seed + epoch)
        if flags.ra_sampler:
            order = order.repeat_interleave(flags.ra_reps)[:count]
        share = order[torch.arange(rank, math.ceil(count / ranks) * ranks, ranks) % count]
        batches = [batch for batch, _ in in_batches(share, flags.batch_size)]
        if len(batches) > 1 and len(batches[-1]) == 1 < flags.batch_size:
            batches[-2:] = [np.concatenate(batches[-2:])]  # batch norm cannot train on one image
        seeds = (hash((flags.seed, epoch, rank, place)) % 2**32 for place in range(len(batches)))
        return list(zip(batches, seeds, strict=True))


def validation_loader(
    images: Labelled, preprocessing: Preprocessing, flags: Flags, ranks: Ranks
) -> Loader:
    """The ranks share out the batches, with no padding, so each image counts once."""
    builder = BatchBuilder(images, preprocessing).prepare(flags.cache_dataset)
    specs = in_batches(torch.arange(len(images)), flags.batch_size)
    return _make_loader(builder, specs[ranks.rank :: ranks.count], flags, ranks)


def _make_loader(
    builder: BatchBuilder, specs: list[BatchSpec], flags: Flags, ranks: Ranks
) -> Loader:
    workers = flags.workers
    if workers is None:  # slicing a tensor is quicker than fetching the slice from a worker
        workers = 0 if builder.is_vectorized else min(_MOST_WORKERS, _spare_cores(ranks.device))
    return Loader(builder, specs, ranks.device, min(workers, len(specs)))


def _spare_cores(device: torch.device) -> int:
    """On a CPU, a worker that takes a core from one of torch's threads stalls all the others."""
    cores = usable_cores()
    return max(cores - torch.get_num_threads(), cores // 4) if device.type == "cpu" else cores - 1
