"""The classifier and the images that a search works on, as the commands name them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recipemgr.errors import UserError, warn
from recipemgr.model.factories import is_factory
from recipemgr.quantization import is_quantized, remove_quantizers
from recipemgr.tasks.images import models
from recipemgr.tasks.images.classifier import (
    Classifier,
    named_classifier,
    read_model,
    rebuild_classifier,
)
from recipemgr.tasks.images.data import layout
from recipemgr.tasks.images.data.batches import BatchBuilder, Loader, in_batches, shuffled
from recipemgr.tasks.images.data.datasets import load_dataset
from recipemgr.tasks.images.data.folders import Files
from recipemgr.tasks.images.data.images import Labelled, Splits

_BATCH_SIZE, _LEAST_BATCHES = 32, 4
_MOST_SCORED = 2000  # validation images, as every candidate is scored on them
_NOISE_IMAGES = 32


@dataclass(frozen=True)
class Source:
    """The flags that name a model and its data."""

    arch_key: str | None
    pretrained: bool
    checkpoint_path: Path | None
    dataset: str | None
    dataset_path: Path | None
    num_samples: int
    preprocessing: Mapping[str, Any] = field(default_factory=dict)

    @property
    def has_data(self) -> bool:
        return self.dataset is not None or self.dataset_path is not None

    @property
    def is_trained(self) -> bool:
        return self.pretrained or self.checkpoint_path is not None

    @property
    def may_be_trained(self) -> bool:
        """A factory may load weights of its own."""
        return self.is_trained or is_factory(self.arch_key)


class Subject(NamedTuple):
    """``validation`` is None where the images have no labels that the model knows."""

    classifier: Classifier
    calibration: list[tuple[Tensor, Any]]
    validation: Loader | None = None


def for_training(source: Source, num_classes: int | None) -> Subject:
    """The model as ``train`` would start with it. Without data, the images are noise."""
    data = load_dataset(source.dataset, source.dataset_path) if source.has_data else None
    found = _classifier(source, data)
    classes = len(data.class_names) if data else num_classes or models.class_count(found.model)
    if classes != models.class_count(found.model) or not source.may_be_trained:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            models.replace_head(found.model, classes)  # an untrained one may be all zeros
        found.model.eval()
    if data is not None:
        return Subject(found, _calibration(found, data.train, source.num_samples))
    random = torch.Generator().manual_seed(0)
    noise = torch.randn(_NOISE_IMAGES, *found.preprocessing.shape, generator=random)
    return Subject(found, [(images, None) for images in noise.chunk(_LEAST_BATCHES)])


def as_it_is(source: Source) -> Subject:
    """The model with the classes that it has. The data is by default what it was trained on."""
    folder = source.dataset_path and source.dataset_path.expanduser()
    named = load_dataset(source.dataset, folder) if source.dataset else None
    found = _classifier(source, named)
    if folder and not named and (paths := layout.loose_images(folder)):
        return _unlabelled(found, Files(paths, torch.zeros(len(paths)), folder), source)
    try:
        train, val = (found.images(named or folder, split) for split in ("train", "val"))
    except UserError as error:
        if not source.has_data:
            raise
        images = (named or load_dataset(None, folder)).train
        warn(
            f"{error}. So the labels are not used, and the model keeps its own classes: for those "
            "of the data, train it first with `recipemgr train`"
        )
        return _unlabelled(found, images, source)

    if found.class_names is None:
        names = named.class_names if named else layout.classes_in(_root_of(train))
        found = dataclasses.replace(found, class_names=[str(name) for name in names])
    if isinstance(train, Files) and isinstance(val, Files) and train.paths == val.paths:
        order, count = shuffled(len(train), 0), min(source.num_samples, math.ceil(len(train) / 2))
        train, val = train.subset(order[:count]), val.subset(order[count:])
    validation = _loader(found, val, _MOST_SCORED, _BATCH_SIZE)
    return Subject(found, _calibration(found, train, source.num_samples), validation)


def _root_of(images: Labelled) -> Path:
    assert isinstance(images, Files)  # a dataset that has no name is a folder
    return images.root


def _unlabelled(found: Classifier, images: Labelled, source: Source) -> Subject:
    if source.pretrained:
        names = models.pretrained_class_names(found.arch_key)
        found = dataclasses.replace(found, class_names=names)
    return Subject(found, _calibration(found, images, source.num_samples))


def _classifier(source: Source, data: Splits | None) -> Classifier:
    if source.checkpoint_path is not None:
        if source.pretrained:
            raise UserError("give either `pretrained` or `checkpoint_path`, not both")
        found = rebuild_classifier(read_model(source.checkpoint_path), source.arch_key, data)
    elif source.arch_key is not None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            found = named_classifier(source.arch_key, source.pretrained, data)
    else:
        raise UserError("name the model: give `arch_key`, `model` or `checkpoint_path`")
    if not is_quantized(found.model):  # a recipe may have installed some that never came on
        remove_quantizers(found.model)
    preprocessing = found.preprocessing.overridden(source.preprocessing)
    found = dataclasses.replace(found, preprocessing=preprocessing)
    models.check_input(found.model, found.example_input, found.arch_key)
    return found


def _calibration(found: Classifier, images: Labelled, most: int) -> list[tuple[Tensor, Any]]:
    """In several batches, so that some can be held out."""
    size = min(_BATCH_SIZE, math.ceil(min(most, len(images)) / _LEAST_BATCHES))
    return list(_loader(found, images, most, size))


def _loader(found: Classifier, images: Labelled, most: int, batch_size: int) -> Loader:
    specs = in_batches(shuffled(len(images), 0)[:most], batch_size)
    return Loader(BatchBuilder(images, found.preprocessing), specs, torch.device("cpu"))
