"""Classifying image files with a stored model."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from recipemgr.errors import MissingExtraError, UserError, warn
from recipemgr.export.runtime import Session
from recipemgr.storage.reading import read
from recipemgr.storage.saved import SavedModel
from recipemgr.tasks.images import models
from recipemgr.tasks.images.classifier import rebuild_classifier
from recipemgr.tasks.images.data.decoding import read_image
from recipemgr.tasks.images.preprocessing import Preprocessing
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
    files = [images] if isinstance(images, (str, os.PathLike)) else images
    saved = read(path)
    model, preprocessing = (_from_onnx if saved.kind == "onnx" else _from_weights)(saved, arch_key)
    predictions = []
    for file in (os.fspath(image) for image in files):
        pixels = preprocessing.with_channels(pil_to_tensor(read_image(file)))
        with torch.no_grad():
            (logits,) = model(preprocessing.normalize(preprocessing.fit(pixels)[None]))
        best = logits.softmax(0).topk(min(top, len(logits)))
        if best.values.isnan().any():
            raise UserError(f"{saved.path} gives scores that are not finite for {file}")
        names = saved.class_names or range(len(logits))
        classes = [str(names[index]) for index in best.indices.tolist()]
        predictions.append(Prediction(file, classes, best.values.tolist()))
    return predictions


_Loaded = tuple[Callable[[Tensor], Any], Preprocessing]


def _from_weights(saved: SavedModel, arch_key: str | None) -> _Loaded:
    found = rebuild_classifier(saved, arch_key)
    models.check_input(found.model, found.example_input, found.arch_key)
    if saved.preprocessing is None:
        warn(f"{saved.path} holds no preprocessing, so the usual one of {found.arch_key} is used")
    return found.model, found.preprocessing


def _from_onnx(saved: SavedModel, arch_key: str | None) -> _Loaded:
    if arch_key is not None:
        raise UserError(f"{saved.path} holds its whole model: leave out `arch_key` and `model`")
    if saved.preprocessing is None:
        raise UserError(
            f"{saved.path} does not say how to prepare images: write it with `recipemgr export` "
            "or `recipemgr compress`"
        )
    preprocessing = Preprocessing.stored(saved.preprocessing, saved.path)
    try:
        from recipemgr.engine import Engine
    except MissingExtraError:
        return Session(saved.path), preprocessing
    return Engine(saved.path), preprocessing
