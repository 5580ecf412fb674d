"""The one loader of the commands: from their flags to a classifier and its images."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recipemgr.compression.result import Compressed
from recipemgr.errors import UserError, warn
from recipemgr.model.factories import is_factory
from recipemgr.quantization import is_quantized, remove_quantizers
from recipemgr.recipe.manager import ScheduledModifierManager
from recipemgr.storage import torch_file
from recipemgr.storage.checkpoint import contents
from recipemgr.storage.saved import SavedModel
from recipemgr.tasks.base import About, Job, Source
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
from recipemgr.tasks.images.evaluation import evaluate
from recipemgr.tasks.images.metadata import describe
from recipemgr.tasks.images.run_files import LATEST
from recipemgr.utils.files import StrPath

_BATCH_SIZE, _LEAST_BATCHES = 32, 4
_MOST_SCORED = 2000  # validation images, as every candidate is scored on them
_NOISE_IMAGES = 32
_OF_TRAINING = ("args", "data_fingerprint", "seen_images")  # they keep validation honest later


class Subject(NamedTuple):
    """``validation`` is None where the images have no labels that the model knows."""

    classifier: Classifier
    calibration: list[tuple[Tensor, Any]]
    validation: Loader | None = None


def open_classifier(
    checkpoint: StrPath | SavedModel | None,
    arch_key: str | None,
    pretrained: bool = False,
    data: Splits | None = None,
    preprocessing: Mapping[str, Any] | None = None,
) -> Classifier:
    """Rebuild the classifier of a file, or build it by name, and check that it takes its images.

    ``data`` helps to choose a preprocessing where there is none, and ``preprocessing`` holds the
    flags that override it.
    """
    if checkpoint is not None:
        if pretrained:
            raise UserError("give either `pretrained` or `checkpoint_path`, not both")
        saved = checkpoint if isinstance(checkpoint, SavedModel) else read_model(checkpoint)
        found = rebuild_classifier(saved, arch_key, data)
    elif arch_key is not None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            found = named_classifier(arch_key, pretrained, data)
    else:
        raise UserError("name the model: give `arch_key`, `model` or `checkpoint_path`")
    own = found.preprocessing.overridden(preprocessing or {})
    found = dataclasses.replace(found, preprocessing=own)
    models.check_input(found.model, found.example_input, found.arch_key)
    return found


def may_be_trained(checkpoint: object, arch_key: str | None, pretrained: bool) -> bool:
    """Tell whether the flags name trained weights. A factory may load weights of its own."""
    return pretrained or checkpoint is not None or is_factory(arch_key)


def for_training(source: Source, num_classes: int | None) -> Subject:
    """Load the model as ``train`` would start with it. Without data, the images are noise."""
    data = load_dataset(source.dataset, source.dataset_path) if source.has_data else None
    found = _classifier(source, data)
    classes = len(data.class_names) if data else num_classes or models.class_count(found.model)
    is_trained = may_be_trained(source.checkpoint_path, source.arch_key, source.pretrained)
    if classes != models.class_count(found.model) or not is_trained:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            models.replace_head(found.model, classes)  # an untrained one may be all zeros
        found.model.eval()
    if data is not None:
        return Subject(found, _calibration(found, data.train, source.num_samples))
    random = torch.Generator().manual_seed(0)
    noise = torch.randn(_NOISE_IMAGES, *found.preprocessing.shape, generator=random)
    return Subject(found, [(images, None) for images in noise.chunk(_LEAST_BATCHES)])


def load_for_compression(source: Source) -> Job:
    """Load the model with the classes that it has. The data is by default its training data."""
    if source.arch_key and not may_be_trained(
        source.checkpoint_path, source.arch_key, source.pretrained
    ):
        raise UserError("compressing needs trained weights: give `pretrained` or `checkpoint_path`")
    found, calibration, images = _with_images(source)
    job = Job(found.model, calibration, found.example_input, functools.partial(_save, found))
    if images is None:
        return job
    return dataclasses.replace(
        job, evaluate=lambda model: evaluate(model, images).top1, score_name="top-1 (%)"
    )


def _save(found: Classifier, folder: Path, result: Compressed) -> About:
    about = describe(found, ScheduledModifierManager.from_yaml(result.recipe), None)
    extra = found.checkpoint.extra
    kept = {key: extra[key] for key in _OF_TRAINING if key in extra} | about | {"epoch": -1}
    torch_file.write(folder / LATEST, contents(result.model, None, None) | kept)
    return about


def _with_images(source: Source) -> Subject:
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
    found = open_classifier(
        source.checkpoint_path, source.arch_key, source.pretrained, data, source.preprocessing
    )
    if not is_quantized(found.model):  # a recipe may have installed some that never came on
        remove_quantizers(found.model)
    return found


def _calibration(found: Classifier, images: Labelled, most: int) -> list[tuple[Tensor, Any]]:
    """In several batches, so that some can be held out."""
    size = min(_BATCH_SIZE, math.ceil(min(most, len(images)) / _LEAST_BATCHES))
    return list(_loader(found, images, most, size))


def _loader(found: Classifier, images: Labelled, most: int, batch_size: int) -> Loader:
    specs = in_batches(shuffled(len(images), 0)[:most], batch_size)
    return Loader(BatchBuilder(images, found.preprocessing), specs, torch.device("cpu"))
