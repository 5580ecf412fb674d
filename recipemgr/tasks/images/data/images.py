"""Labelled images, in memory or elsewhere, and their split into training and validation."""

from __future__ import annotations

import dataclasses
import hashlib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from recipemgr.errors import UserError


class Labelled(Protocol):
    """Any torch dataset of (image, label), where an image is a tensor or a PIL image."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> tuple[Any, Any]: ...


@dataclass(frozen=True, eq=False)
class Images:
    """Images of one size, as one CPU tensor of N x C x H x W, which loads a batch at a time.

    Args:
        pixels: uint8 pixels are preprocessed. Floats are taken to be normalized already.
        labels: The class of each image, counted from 0.

    Raises:
        UserError: The pixels do not have 1 or 3 channels, or there is not one label an image.

    Example:
        >>> len(Images(torch.zeros(6, 3, 8, 8, dtype=torch.uint8), torch.arange(6) % 2))
        6
    """

    pixels: Tensor
    labels: Tensor

    def __post_init__(self) -> None:
        if self.pixels.dim() != 4 or self.pixels.shape[1] not in (1, 3):
            shape = tuple(self.pixels.shape)
            raise UserError(f"pixels must be N x C x H x W, with 1 or 3 channels, not {shape}")
        if self.labels.shape != self.pixels.shape[:1]:
            raise UserError(f"{len(self)} images need as many labels, not {len(self.labels)}")

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        return self.pixels[index], self.labels[index]

    def subset(self, indices: Tensor) -> Self:
        """Some of the images.

        Args:
            indices: Which ones.

        Returns:
            Those images and their labels, in that order.
        """
        return type(self)(*self[indices])

    def digests(self) -> Tensor:
        """Compute a number for each image, which its copies share.

        :meta private:
        """
        rows = self.pixels.flatten(1).contiguous().view(torch.uint8).numpy(force=True)
        return torch.tensor([digest(row.tobytes()) for row in rows])


@dataclass(frozen=True)
class Splits:
    """A dataset of your own, for ``train(dataset=...)``.

    Args:
        train: ``Images``, or any torch dataset of (image, label).
        val: The validation images, likewise.
        class_names: Labels count from 0, in this order.
        mean: The mean of each channel, for pixels from 0 to 1. By default ImageNet's.
        std: The standard deviation, likewise.
        val_is_test: Whether ``val`` is a test set, by which no checkpoint may be chosen.

    Raises:
        UserError: A split is empty, or has a label without a class name.

    Example:
        >>> images = Images(torch.zeros(6, 3, 8, 8, dtype=torch.uint8), torch.arange(6) % 2)
        >>> Splits(images, images, ["cat", "dog"]).class_names
        ['cat', 'dog']
    """

    train: Labelled
    val: Labelled
    class_names: Sequence[str]
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    val_is_test: bool = False

    def __post_init__(self) -> None:
        for name, part in (("training", self.train), ("validation", self.val)):
            if len(part) == 0:
                hint = ": holding some out takes two different ones of a class" * (part is self.val)
                raise UserError(f"there are no {name} images{hint}")
            labels = _known_labels(part)
            if labels is not None and not 0 <= labels.min() <= labels.max() < len(self.class_names):
                raise UserError(
                    f"the {name} labels run from {labels.min()} to {labels.max()}, "
                    f"but {len(self.class_names)} classes allow 0 to {len(self.class_names) - 1}"
                )

    def holding_out(self, fraction: float, seed: int, by_contents: bool = True) -> Splits:
        """These training images, with ``fraction`` of each class set apart for validation.

        :meta private:
        """
        train, val = hold_out(self.train, fraction, seed, by_contents=by_contents)
        return dataclasses.replace(self, train=train, val=val, val_is_test=False)


def digest(contents: bytes) -> int:
    """Hash ``contents`` to a number that fits a tensor."""
    return int.from_bytes(hashlib.sha256(contents).digest()[:7])


def fingerprint(class_names: Sequence[str], *parts: Labelled) -> str:
    """Recognizes a dataset wherever it has moved: by classes, labels and file names."""
    hashed = hashlib.sha256(ascii(list(class_names)).encode())
    for part in parts:
        labels = _known_labels(part)
        hashed.update(b"%d" % len(part) if labels is None else labels.numpy().tobytes())
        for path in getattr(part, "paths", ()):
            hashed.update(ascii(unicodedata.normalize("NFC", PurePath(path).name)).encode())
    return hashed.hexdigest()[:16]


def _known_labels(images: Labelled) -> Tensor | None:
    """The labels, if they can be had without loading any image."""
    labels = getattr(images, "labels", None)
    return labels.long() if isinstance(labels, Tensor) else None


def hold_out(
    images: Any, fraction: float, seed: int, used: Tensor | None = None, by_contents: bool = True
) -> tuple[Labelled, Labelled]:
    """Split each class at random. A class of two images or more has some in both parts.

    Images that are marked as ``used`` for training are not held out, unless all of them are.
    Copies count as one image, and those of an image that is held out are in neither part.
    """
    labels = _known_labels(images)
    if labels is None:
        labels = torch.zeros(len(images))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    originals = torch.arange(len(labels))  # for each image, the first that has its contents
    if by_contents and hasattr(images, "digests"):
        _, firsts, groups = np.unique(images.digests(), return_index=True, return_inverse=True)
        originals = torch.from_numpy(firsts[groups])
    order = order[originals[order] == order]
    held = torch.zeros(len(labels), dtype=torch.bool)
    for label in labels.unique():
        members = order[labels[order] == label]
        count = min(max(1, round(fraction * len(members))), len(members) - 1)
        if used is not None and not used.all():
            members = members[~used[members]]
        held[members[:count]] = True
    train, val = (~held[originals]).nonzero().flatten(), held.nonzero().flatten()
    if hasattr(images, "subset"):
        return images.subset(train), images.subset(val)
    return Subset(images, train.tolist()), Subset(images, val.tolist())
