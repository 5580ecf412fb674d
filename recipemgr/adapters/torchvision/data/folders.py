"""Folders of images, one for each class, as people keep them."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from recipemgr.adapters.torchvision.data.images import Labelled, Splits, fingerprint, hold_out
from recipemgr.adapters.torchvision.training.launch import Ranks
from recipemgr.errors import UserError, warn
from recipemgr.utils.text import abridged

_JPEG = (".jfif", ".jpeg", ".jpg")
_SUFFIXES = (*_JPEG, ".avif", ".bmp", ".gif", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_SYSTEM_FILES = frozenset({"__macosx", "__pycache__", "@eadir", "desktop.ini", "thumbs.db"})
_VAL_NAMES = ("val", "valid", "validation", "test")
_VAL_FRACTION = 0.2


@dataclass(frozen=True, eq=False)
class Files:
    paths: Sequence[str]
    labels: Tensor

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return read_image(self.paths[index]), int(self.labels[index])

    def subset(self, indices: Tensor) -> Self:
        return type(self)([self.paths[i] for i in indices.tolist()], self.labels[indices])


class Trained(NamedTuple):
    """How a model's training data was split."""

    seed: int
    val_fraction: float | None
    fingerprint: str | None


def read_image(path: str, thumbnail: bool = False) -> Image.Image:
    """The image as a viewer shows it: upright, 8-bit RGB, and white where it is transparent."""
    try:
        with Image.open(path) as opened:
            if thumbnail:
                opened.draft("RGB", (1, 1))
            image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        reason = "not an image" if isinstance(error, UnidentifiedImageError) else error
        raise UserError(f"cannot read the image {path}: {reason}") from error


def read_folders(root: Path, seed: int, val_fraction: float | None) -> Splits:
    """``train/`` and ``val/`` under ``root``, or its classes split by ``seed``."""
    train_root, val_root = _split_roots(root)
    classes = _classes(train_root)
    names = list(classes)
    if len(names) < 2:
        raise UserError(
            f"{train_root} needs a folder of images for each class, and at least two; "
            f"it has {quote_names(names) or 'none'}"
        )
    if empty := [name for name, paths in classes.items() if not paths]:
        raise UserError(f"{train_root} has no images of the class {quote_names(empty)}")
    train = _files(classes, names, train_root, str(train_root))
    if val_root is None or val_fraction:
        return Splits(*hold_out(train, val_fraction or _VAL_FRACTION, seed), names)
    return Splits(train, _files(_classes(val_root), names, val_root, str(train_root)), names)


def read_for_model(
    root: Path, split: str, known: Sequence[str] | int, trained: Trained
) -> Labelled:
    """One split, labelled by the classes ``known`` to a model: their names, or just their count.

    A single folder of classes is taken whole, unless the model was trained on part of it.
    """
    train_root, val_root = _split_roots(root)
    classes = _classes(train_root)
    if isinstance(known, int) and known != len(classes):
        raise UserError(f"the model has {known} classes, and {train_root} has {len(classes)}")
    names = list(classes) if isinstance(known, int) else known
    if val_root is not None and split == "val" and not trained.val_fraction:
        return _files(_classes(val_root), names, val_root)
    whole = _files(classes, names, train_root)
    train, val = hold_out(whole, trained.val_fraction or _VAL_FRACTION, trained.seed)
    if fingerprint(names, train, val) == trained.fingerprint:
        return train if split == "train" else val
    if val_root is None or split == "train":
        return whole
    return _files(_classes(val_root), names, val_root)


def _split_roots(root: Path) -> tuple[Path, Path | None]:
    if not root.is_dir():
        raise UserError(f"{root} is not a folder", setting="dataset_path")
    folders = {entry.name.lower(): Path(entry) for entry in _visible(root) if entry.is_dir()}
    val = next((folders[name] for name in _VAL_NAMES if name in folders), None)
    train = folders.get("train")
    # Beside "bus" and "car", a folder called "train" holds images and is a class.
    if train is None or (val is None and any(map(_is_image, _visible(train)))):
        return root, None
    return train, val


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    """The entries that are neither hidden nor system files, in one order on any file system."""
    with os.scandir(folder) as entries:
        shown = [
            e for e in entries if not e.name.startswith(".") and e.name.lower() not in _SYSTEM_FILES
        ]
    return sorted(shown, key=lambda entry: _normalize(entry.name))


def _normalize(name: str) -> str:
    """macOS writes an accent as a character of its own, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def _is_image(entry: os.DirEntry[str]) -> bool:
    return not entry.is_dir() and Path(entry.name).suffix.lower() in _SUFFIXES


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[os.DirEntry[str]]:
    real = folder.resolve()
    if real not in above:  # a link may lead back up
        for entry in _visible(folder):
            yield from _walk(Path(entry), above | {real}) if entry.is_dir() else [entry]


def _classes(root: Path) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {}
    left_out: list[str] = []
    for entry in _visible(root):
        if entry.is_dir():
            paths = classes.setdefault(_normalize(entry.name), [])
            for file in _walk(Path(entry)):
                (paths if _is_image(file) else left_out).append(file.path)
        elif _is_image(entry):
            left_out.append(entry.path)
    if left_out and classes:
        warn(f"left out, as not an image in a class: {quote_names(left_out)}")
    return classes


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
    return Files(paths, torch.tensor(labels))


def check_readable(parts: Sequence[Labelled], ranks: Ranks) -> None:
    """Name every image that cannot be decoded. The ranks share the work, so all must call."""
    paths = [path for part in parts if isinstance(part, Files) for path in part.paths]
    own = paths[ranks.rank :: ranks.count]
    with ThreadPoolExecutor() as threads:
        found = threads.map(_faults, (own[i : i + 64] for i in range(0, len(own), 64)))
        faults = list(chain.from_iterable(ranks.gather(list(chain.from_iterable(found)))))
    if faults:
        raise UserError(abridged(faults, 20, "\n"))


def _faults(paths: list[str]) -> list[str]:
    faults = []
    for path in paths:
        try:
            read_image(path, thumbnail=True)  # a JPEG decodes quickly when small
        except UserError as error:
            faults.append(str(error))
    return faults


def quote_names(names: Sequence[str]) -> str:
    return abridged([f"'{name}'" for name in names], 5)
