"""Folders of images, one for each class, as training and validation data."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self, cast

import torch
from PIL import Image
from torch import Tensor

from recipemgr.errors import UserError
from recipemgr.tasks.images.data.decoding import read_image
from recipemgr.tasks.images.data.images import Labelled, Splits, digest, fingerprint, hold_out
from recipemgr.tasks.images.data.layout import classes_in, is_test_set, quote_names, split_roots

VAL_FRACTION = 0.2


@dataclass(frozen=True, eq=False)
class Files:
    paths: Sequence[str]
    labels: Tensor
    root: Path  # of the class folders
    is_part: bool = False  # whether some of the images there are left out
    class_names: Sequence[str] = ()
    white_level: int | None = None
    least_side: int | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        image = read_image(self.paths[index], self.white_level, self.least_side)
        return image, int(self.labels[index])

    def __str__(self) -> str:
        return f"{'' if self.is_part else 'all '}{len(self):,} of the images in {self.root}"

    def subset(self, indices: Tensor) -> Self:
        paths = [self.paths[i] for i in indices.tolist()]
        return dataclasses.replace(self, paths=paths, labels=self.labels[indices], is_part=True)

    def digests(self) -> Tensor:
        """A number for each file's contents, which tells it under any name."""
        return torch.tensor([file_digest(path) for path in self.paths])


def file_digest(path: str) -> int:
    try:
        return digest(Path(path).read_bytes())
    except OSError as error:
        raise UserError(f"cannot read the image {path}: {error.strerror}") from error


def all_seen(images: Labelled, seen: Tensor | None) -> bool:
    """False if files have traded names, or been edited, since ``seen`` took their digests."""
    if seen is None or not isinstance(images, Files) or not images.is_part:
        return True
    return bool(torch.isin(images.digests(), seen).all())


class Trained(NamedTuple):
    """Where a model's training data was, and how it was split."""

    root: str | None
    seed: int
    val_fraction: float | None
    fingerprint: str | None
    seen: Tensor | None  # the digests of its training images, and of their copies


def read_folders(
    root: Path,
    seed: int,
    val_fraction: float | None,
    seen: Tensor | None = None,
    output: Path | None = None,
    by_contents: bool = True,
) -> Splits:
    """The splits under ``root``, or its classes split by ``seed``.

    ``seen`` has the digests of images that a model has trained on, which are not held out.
    """
    train_root, val_root = split_roots(root)
    classes = classes_in(train_root, output)
    names = list(classes)
    if len(names) < 2:
        found = f"{quote_names(names)}. If they are inside it, give that" if names else "none"
        raise UserError(
            f"{train_root} needs a folder of images for each class, and at least two; "
            f"it has {found}"
        )
    if empty := [name for name, paths in classes.items() if not paths]:
        raise UserError(f"{train_root} has no images of the class {quote_names(empty)}")
    train = _files(classes, names, train_root, str(train_root))
    if val_root is None or val_fraction:
        used = None if seen is None else torch.isin(train.digests(), seen)
        return Splits(
            *hold_out(train, val_fraction or VAL_FRACTION, seed, used, by_contents), names
        )
    val = _files(classes_in(val_root, output), names, val_root, str(train_root))
    return Splits(train, val, names, val_is_test=is_test_set(val_root))


def unseen(images: Files, seen: Tensor | None) -> Files:
    """Leave out of validation the images that a model has ``seen`` in training."""
    if seen is None or not (is_seen := torch.isin(images.digests(), seen)).any():
        return images
    if is_seen.all():
        raise UserError(
            f"every validation image in {images.root} is a copy of a training image, so no score "
            "would be true: give other images, or train with `val_fraction`"
        )
    return images.subset((~is_seen).nonzero().flatten())


def read_for_model(
    root: Path, split: str, known: Sequence[str] | int, trained: Trained
) -> Labelled:
    """One split, labelled by the classes ``known`` to a model: their names, or just their count.

    A single folder of classes is taken whole, unless the model was trained on part of it.
    """
    train_root, val_root = split_roots(root)
    classes = classes_in(train_root)
    if isinstance(known, int) and known != len(classes):
        raise UserError(f"the model has {known} classes, and {train_root} has {len(classes)}")
    names = list(classes) if isinstance(known, int) else known
    if val_root is not None and split == "val" and not trained.val_fraction:
        return unseen(_files(classes_in(val_root), names, val_root), trained.seen)
    whole = _files(classes, names, train_root)
    if val_root is not None and not trained.val_fraction:
        return whole
    train, val = hold_out(whole, trained.val_fraction or VAL_FRACTION, trained.seed)
    if fingerprint(names, train, val) == trained.fingerprint and all_seen(train, trained.seen):
        return train if split == "train" else unseen(cast(Files, val), trained.seen)
    is_same_place = trained.root is not None and Path(trained.root).resolve() == root.resolve()
    if trained.seen is not None:
        used = torch.isin(whole.digests(), trained.seen)
        count = int(used.sum())
        # Its own data, here or moved, in which files have been renamed, added or removed.
        if count > (0 if is_same_place else len(trained.seen) / 2):
            if split == "val" and count == len(whole):
                raise UserError(f"the model was trained on every image in {train_root}")
            return whole.subset((used if split == "train" else ~used).nonzero().flatten())
    if split == "train":
        return whole
    if val_root is not None:
        whole = _files(classes_in(val_root), names, val_root)
    elif is_same_place and trained.seen is None:  # an older checkpoint does not know its images
        raise UserError(f"{root} has changed since training, so no image there is known to be new")
    return unseen(whole, trained.seen)


def _files(
    classes: dict[str, list[str]],
    class_names: Sequence[str],
    root: Path,
    known_to: str = "the model",
) -> Files:
    label_of = {name: label for label, name in enumerate(class_names)}
    if unknown := [name for name, paths in classes.items() if paths and name not in label_of]:
        raise UserError(f"{root} has a class that {known_to} lacks: {quote_names(unknown)}")
    paths = [path for members in classes.values() for path in members]
    if not paths:
        raise UserError(f"{root} has no class folder with images")
    labels = [label_of[name] for name, members in classes.items() for _ in members]
    return Files(paths, torch.tensor(labels), root, class_names=class_names)
