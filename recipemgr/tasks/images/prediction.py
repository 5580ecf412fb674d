"""Classifying image files with a stored model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from recipemgr.errors import UserError, warn
from recipemgr.export.runtime import open_file
from recipemgr.storage.reading import read
from recipemgr.storage.saved import SavedModel
from recipemgr.tasks.images.classification import ImageClassification
from recipemgr.tasks.images.loading import open_classifier
from recipemgr.tasks.images.metadata import describe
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
    path: StrPath, images: StrPath | Iterable[StrPath], top: int = 1, arch_key: str | None = None
) -> list[Prediction]:
    """Classify image files, with the preprocessing and the class names that a model's file holds.

    Args:
        path: An ONNX file of ``recipemgr export`` or ``compress``, which runs in the engine if
            that is installed. Or a checkpoint, a run's folder or a compact file.
        images: An image file, or several.
        top: How many classes to give for each.
        arch_key: The architecture, for a file that does not name it, or your ``module:factory``.

    Returns:
        A prediction for each image.

    Raises:
        UserError: A file cannot be read, or an ONNX file does not say how to prepare images.

    Example:
        >>> predict("model.onnx", "rex.jpg")[0].classes  # doctest: +SKIP
        ['dog']
    """
    if top < 1:
        raise UserError(f"must be at least 1, not {top}", setting="top")
    given = [images] if isinstance(images, (str, os.PathLike)) else images
    files, saved = [os.fspath(image) for image in given], read(path)
    model = (_from_onnx if saved.kind == "onnx" else _from_weights)(saved, arch_key)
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


def _from_weights(saved: SavedModel, arch_key: str | None) -> ImageClassification:
    found = open_classifier(saved, arch_key)
    if saved.preprocessing is None:
        warn(f"{saved.path} holds no preprocessing, so the usual one of {found.arch_key} is used")
    return ImageClassification(_AsSession(found.model), describe(found, None, None), saved.path)


def _from_onnx(saved: SavedModel, arch_key: str | None) -> ImageClassification:
    if arch_key is not None:
        raise UserError(f"{saved.path} holds its whole model: leave out `arch_key` and `model`")
    return ImageClassification(open_file(saved.path), saved.saved, saved.path)
