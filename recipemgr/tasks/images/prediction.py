"""Classifying image files with a stored model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from recipemgr.errors import UserError
from recipemgr.tasks.base import check_count
from recipemgr.tasks.images.classification import ImageClassification
from recipemgr.tasks.images.loading import open_classifier
from recipemgr.tasks.images.metadata import describe
from recipemgr.tasks.images.normalization import is_guessed, marked_as_guess
from recipemgr.tasks.predicting import open_for_predict
from recipemgr.utils.files import StrPath


@dataclass(frozen=True)
class Prediction:
    """What ``predict`` makes of one image.

    Attributes:
        image: The image's file.
        classes: The likeliest classes, best first: their names, or else their numbers as text.
        probabilities: One for each of them.

    Example:
        >>> Prediction("rex.jpg", ["dog", "cat"], [0.9, 0.1]).classes[0]
        'dog'
    """

    image: str
    classes: Sequence[str]
    probabilities: Sequence[float]


def predict(
    path: StrPath,
    images: StrPath | Iterable[StrPath],
    top: int = 1,
    arch_key: str | None = None,
    *,
    rgb_mean: Sequence[float] | None = None,
    rgb_std: Sequence[float] | None = None,
) -> list[Prediction]:
    """Classify image files, with the preprocessing and the class names that a model's file holds.

    Args:
        path: An ONNX file of ``recipemgr export`` or ``compress``, which runs in the engine if
            that is installed. Or a checkpoint, a run's folder or a compact file.
        images: An image file, or several.
        top: How many classes to give for each.
        arch_key: The architecture, for a file that does not name it, or your ``module:factory``.
        rgb_mean: What is subtracted from pixels of 0 to 1, for weights that do not say so.
        rgb_std: What they are then divided by.

    Returns:
        A prediction for each image.

    Raises:
        UserError: A file cannot be read, or does not say how to prepare images.

    Example:
        >>> predict("model.onnx", "rex.jpg")[0].classes  # doctest: +SKIP
        ['dog']
    """
    check_count(top, "top")
    given = [images] if isinstance(images, (str, os.PathLike)) else images
    files, file = [os.fspath(image) for image in given], Path(path).expanduser()
    model = open_for_predict(file, arch_key, {"rgb_mean": rgb_mean, "rgb_std": rgb_std})
    if not isinstance(model, ImageClassification):
        raise UserError(f"{path} is no image classifier: open it with recipemgr.load")
    return [
        Prediction(file, [each["label"] for each in best], [each["score"] for each in best])
        for file, best in zip(files, model(files, top), strict=True)
    ]


@dataclass(frozen=True)
class _AsSession:
    """Runs a torch model as a task runs an ONNX file."""

    model: nn.Module

    @torch.no_grad()
    def run(self, names: None, feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return [self.model(*map(torch.from_numpy, feed.values())).numpy()]


def in_torch(path: Path, arch_key: str | None, flags: Mapping[str, Any]) -> ImageClassification:
    """Open a checkpoint or a compact file to predict with."""
    found = open_classifier(path, arch_key, preprocessing=flags)
    about, saved = describe(found, None, None), found.checkpoint
    if is_guessed(found, False, flags):
        about["preprocessing"] = saved.preprocessing or marked_as_guess(found.preprocessing, False)
    return ImageClassification(_AsSession(found.model), about, saved.path)
