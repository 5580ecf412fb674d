"""Batches that depend only on the seed and their place in the run.

So a run repeats and resumes exactly, in mid-epoch too, with any number of workers.
"""

from __future__ import annotations

import math
import signal
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from recipemgr.errors import UserError
from recipemgr.model.torch_compat import shut_down_workers
from recipemgr.tasks.images.data.folders import Files
from recipemgr.tasks.images.data.images import Images, Labelled
from recipemgr.tasks.images.preprocessing import Preprocessing
from recipemgr.utils.machine import free_memory, usable_cores

Batch = tuple[Tensor, Tensor]
# The indices of the images of a batch, and the seed of their augmentation.
BatchSpec = tuple[NDArray[np.int64], int]

_PREPARED_BYTES = 2**27


class BatchBuilder:
    """Loads and preprocesses the batch that a ``BatchSpec`` describes."""

    def __init__(
        self,
        images: Labelled,
        preprocessing: Preprocessing,
        training: bool = False,
        classes: int = 0,
    ) -> None:
        if isinstance(images, Files):
            images = replace(images, white_level=preprocessing.white_level)
            if training and preprocessing.augment == "crop":  # enough for the smallest crop
                side = preprocessing.train_crop_size / math.sqrt(0.75 * preprocessing.crop_scale)
                images = replace(images, least_side=math.ceil(side))
        self.images = images
        self._preprocessing = preprocessing
        self._training = training
        self._mixer = preprocessing.mixer(classes) if training else None
        self._prepared: Tensor | None = None

    @property
    def is_vectorized(self) -> bool:
        return isinstance(self.images, Images) and not self._preprocessing.is_random(self._training)

    def prepare(self, cache: bool = False) -> BatchBuilder:
        """Resize images ahead of time if no epoch augments them. ``cache`` loads files first."""
        if cache and not isinstance(self.images, Images):
            self._cache()
        size = max(self._preprocessing.train_crop_size, self._preprocessing.val_crop_size)
        if self.is_vectorized:
            pixels = cast(Images, self.images).pixels
            fitted_bytes = (
                len(pixels) * self._preprocessing.shape[0] * size**2 * pixels.element_size()
            )
            if fitted_bytes <= _PREPARED_BYTES:
                self._prepared = self._fit(pixels).contiguous()
        return self

    def __getitem__(self, spec: BatchSpec) -> Batch | UserError:
        indices, seed = torch.from_numpy(spec[0]), spec[1]
        if self.is_vectorized and self._mixer is None:
            return self._slice(indices)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            try:
                batch = self._slice(indices) if self.is_vectorized else self._load_each(indices)
            except UserError as error:
                return error  # raised in a worker, it would arrive wrapped in a traceback
            return batch if self._mixer is None else self._mixer(*batch)

    def _slice(self, indices: Tensor) -> Batch:
        images = cast(Images, self.images)
        if self._prepared is None:
            fitted = self._fit(images.pixels[indices])
        else:
            fitted = self._prepared.index_select(0, indices)
        return self._preprocessing.normalize(fitted), images.labels.index_select(0, indices).long()

    def _fit(self, pixels: Tensor) -> Tensor:
        return self._preprocessing.fit(self._preprocessing.with_channels(pixels), self._training)

    def _load_each(self, indices: Tensor) -> Batch:
        preprocessing = self._preprocessing
        transform = preprocessing.augmenter() if self._training else preprocessing.fit
        samples = [self._sample(index, transform) for index in indices.tolist()]
        images = preprocessing.normalize(torch.stack([pixels for pixels, _ in samples]))
        if self._training and preprocessing.random_erase:
            erase = v2.RandomErasing(preprocessing.random_erase)
            images = torch.stack([erase(image) for image in images])
        return images, torch.tensor([label for _, label in samples])

    def _sample(self, index: int, transform: Callable[[Tensor], Tensor]) -> tuple[Tensor, int]:
        image, label = self.images[index]
        return transform(self._preprocessing.with_channels(_as_pixels(image))), int(label)

    def _cache(self) -> None:
        """Random crops need whole images. Otherwise they are kept at their final size."""
        whole = self._preprocessing.is_random(self._training)

        def load(index: int) -> tuple[Tensor, int]:
            return self._sample(
                index, lambda x: x if whole else self._preprocessing.fit(x, self._training)
            )

        count = len(self.images)
        sizes = [load(index)[0].nbytes for index in range(0, count, max(1, count // 20))]
        needed = count * sum(sizes) / len(sizes)
        if needed > (free := free_memory()) / 2:
            raise UserError(
                f"`cache_dataset` needs about {needed / 2**30:.1f} GiB, "
                f"over half of the {free / 2**30:.1f} GiB that are free"
            )
        with ThreadPoolExecutor(usable_cores()) as threads:
            self.images = samples = list(threads.map(load, range(count)))
        if not whole:
            pixels, labels = zip(*samples, strict=True)
            self.images = Images(torch.stack(pixels), torch.tensor(labels))
            self._preprocessing = replace(
                self._preprocessing, val_resize_size=self._preprocessing.val_crop_size
            )


def _as_pixels(image: Any) -> Tensor:
    if isinstance(image, Tensor):
        return image
    pixels: Tensor = v2.functional.pil_to_tensor(
        image if image.mode == "L" else image.convert("RGB")
    )
    return pixels


@dataclass(frozen=True)
class Loader:
    """Batches of (images, labels) on ``device``. It can be read again and again."""

    builder: BatchBuilder
    specs: Sequence[BatchSpec]
    device: torch.device
    workers: int = 0

    def __len__(self) -> int:
        return len(self.specs)

    def __iter__(self) -> Generator[Batch]:
        batches: Iterator[Batch | UserError] = map(self.builder.__getitem__, self.specs)
        if self.workers:
            batches = iter(
                DataLoader(
                    self.builder,  # type: ignore[arg-type]
                    batch_size=None,
                    sampler=self.specs,
                    num_workers=self.workers,
                    pin_memory=self.device.type == "cuda",
                    worker_init_fn=_ignore_stop_signals,
                    generator=torch.Generator(),  # or it would draw from the model's
                )
            )
        moves = self.device.type != "cpu"
        # CUDA keeps a batch until it is copied. MPS would read it after it has been freed.
        overlaps = self.device.type == "cuda"
        try:
            for batch in batches:
                if isinstance(batch, UserError):
                    raise batch
                images, labels = batch
                if moves:
                    images, labels = (part.to(self.device, non_blocking=overlaps) for part in batch)
                yield images, labels
        finally:
            if self.workers:  # nothing else would end them, as they ignore SIGTERM
                shut_down_workers(batches)


def _ignore_stop_signals(worker: int) -> None:
    """Ctrl-C and job schedulers signal every process, and the trainer must get to save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def shuffled(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def in_batches(indices: Tensor, size: int) -> list[BatchSpec]:
    order = indices.numpy()
    return [(order[first : first + size], 0) for first in range(0, len(order), size)]


def sample_batches(
    builder: BatchBuilder, device: torch.device, seed: int, batch_size: int, batches: int | None
) -> Loader:
    """So many batches of shuffled images, or all for None."""
    order = shuffled(len(builder.images), seed)[: batches and batches * batch_size]
    return Loader(builder, in_batches(order, batch_size), device)
