"""Finding a dataset by its name or its folder."""

from __future__ import annotations

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torchvision import datasets

from recipemgr.errors import UserError, nearest, require
from recipemgr.tasks.images.data.folders import read_folders
from recipemgr.tasks.images.data.images import Images, Splits, hold_out
from recipemgr.utils.files import StrPath

NAMES = ("digits", "fashion-mnist", "mnist", "cifar10")

_DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")

# torchvision's class, and the mean and deviation of the training pixels.
_DOWNLOADED = {
    "fashion-mnist": (datasets.FashionMNIST, (0.2860,), (0.3530,)),
    "mnist": (datasets.MNIST, (0.1307,), (0.3081,)),
    "cifar10": (datasets.CIFAR10, (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
}


def load_dataset(
    name: str | None = None,
    path: StrPath | None = None,
    *,
    val_fraction: float | None = None,
    seed: int = 0,
) -> Splits:
    """Load a dataset by its name, or from folders of images.

    Args:
        name: ``digits``, ``fashion-mnist``, ``mnist`` or ``cifar10``. All but the first may
            have to be downloaded.
        path: With ``name``, where its files are kept. Otherwise a folder with one folder for
            each class, or with ``train/`` and ``val/`` that hold those.
        val_fraction: Validate on this part of the training images, in place of the test set.
        seed: Picks the images that are held out.

    Returns:
        The training and validation images, and the class names.

    Raises:
        UserError: The name is unknown, the download fails, or the folders hold no usable classes.

    Example:
        >>> digits = load_dataset("digits")
        >>> len(digits.train) + len(digits.val), len(digits.class_names)
        (1797, 10)
    """
    if name is None:
        if path is None:
            raise UserError(f"give `dataset` ({', '.join(NAMES)}) or `dataset_path`")
        return read_folders(Path(path).expanduser(), seed, val_fraction)
    name = name.lower().replace("_", "-")
    if name not in NAMES:
        problem = f"no dataset is called {name!r}; give {', '.join(NAMES)}, or `dataset_path`"
        raise UserError(problem, suggestion=nearest(name, NAMES), setting="dataset")
    if name == "digits" and path is not None:
        raise UserError("the digits come with scikit-learn, not a folder", setting="dataset_path")
    splits = _load_digits() if name == "digits" else _download(name, path)
    return splits.holding_out(val_fraction, seed) if val_fraction else splits


def _load_digits() -> Splits:
    """scikit-learn's 1,797 digits. The held-out fifth is the same in every run."""
    digits = require("sklearn.datasets", "vision").load_digits()
    pixels = torch.from_numpy(digits.images * 255 / 16).round().to(torch.uint8).unsqueeze(1)
    train, val = hold_out(Images(pixels, torch.from_numpy(digits.target)), 0.2, seed=0)
    return Splits(train, val, [str(digit) for digit in range(10)], (0.3053,), (0.3760,))


def _download(name: str, path: StrPath | None) -> Splits:
    source, mean, std = _DOWNLOADED[name]
    if name == "fashion-mnist" and _has_archives(folder := Path(path or _DEBIAN_FASHION)):
        archives = _read_archives(folder, "train"), _read_archives(folder, "t10k")
        return Splits(*archives, source.classes, mean, std, val_is_test=True)
    root = Path(path or Path(torch.hub.get_dir()).parent / "datasets").expanduser()
    try:
        train, val = (source(root, train=flag, download=True) for flag in (True, False))
    except (OSError, RuntimeError) as error:
        raise UserError(f"cannot get {name} into {root}: {error}", setting="dataset") from error
    class_names = [text.partition(" - ")[0] for text in train.classes]  # MNIST has "0 - zero"
    return Splits(_in_memory(train), _in_memory(val), class_names, mean, std, val_is_test=True)


def _in_memory(dataset: datasets.VisionDataset) -> Images:
    pixels = torch.as_tensor(dataset.data)
    pixels = pixels.unsqueeze(1) if pixels.dim() == 3 else pixels.permute(0, 3, 1, 2).contiguous()
    return Images(pixels, torch.as_tensor(dataset.targets))


def _has_archives(folder: Path) -> bool:
    return (folder / "train-images-idx3-ubyte.gz").is_file()


def _read_archives(folder: Path, part: str) -> Images:
    """torchvision reads these files only after unpacking them, in a folder of its own."""
    pixels = _unpack(folder / f"{part}-images-idx3-ubyte.gz", header=16)
    labels = _unpack(folder / f"{part}-labels-idx1-ubyte.gz", header=8)
    return Images(pixels.view(-1, 1, 28, 28), labels.long())


def _unpack(path: Path, header: int) -> Tensor:
    return torch.from_numpy(
        np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8)[header:].copy()
    )
