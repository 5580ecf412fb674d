"""The one loader of the commands: from their flags to a classifier and its images."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch

from recipemgr.compression.result import Compressed
from recipemgr.errors import UserError
from recipemgr.model.factories import is_factory
from recipemgr.quantization import is_quantized, remove_quantizers
from recipemgr.recipe.manager import ScheduledModifierManager
from recipemgr.storage import torch_file
from recipemgr.storage.checkpoint import contents
from recipemgr.storage.saved import SavedModel
from recipemgr.tasks.base import About, Job, Source
from recipemgr.tasks.classes import class_numbers, ignore_labels
from recipemgr.tasks.images import models
from recipemgr.tasks.images.classifier import (
    Classifier,
    named_classifier,
    read_model,
    rebuild_classifier,
)
from recipemgr.tasks.images.data import layout
from recipemgr.tasks.images.data.datasets import load_dataset
from recipemgr.tasks.images.data.folders import Files
from recipemgr.tasks.images.data.images import Labelled, Splits
from recipemgr.tasks.images.listing import Listed
from recipemgr.tasks.images.metadata import describe
from recipemgr.tasks.images.normalization import check_guess, is_guessed, marked_as_guess
from recipemgr.tasks.images.opening import MOST_SCORED, ImageBatches, image_job, images_of, sampled
from recipemgr.tasks.images.pixels import ImagePreprocessor
from recipemgr.tasks.images.run_files import LATEST, without_paths
from recipemgr.utils.files import StrPath

_NOISE_IMAGES, _NOISE_BATCHES = 32, 4
_OF_TRAINING = ("args", "data_fingerprint", "seen_images")  # they keep validation honest later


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


def for_training(source: Source, num_classes: int | None) -> tuple[Classifier, list[Any]]:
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
        images = _listed(data.train, source.num_samples)
        return found, list(ImageBatches(images, ImagePreprocessor.of(vars(found.preprocessing))))
    random = torch.Generator().manual_seed(0)
    noise = torch.randn(_NOISE_IMAGES, *found.preprocessing.shape, generator=random)
    return found, [(images, None) for images in noise.chunk(_NOISE_BATCHES)]


def trained_classifier(source: Source, data: Splits | None) -> Classifier:
    """Open the classifier that the flags name, unless its weights would be random."""
    weights = source.checkpoint_path
    if source.arch_key and not may_be_trained(weights, source.arch_key, source.pretrained):
        raise UserError("compressing needs trained weights: give `pretrained` or `checkpoint_path`")
    return _classifier(source, data)


def load_for_compression(source: Source) -> Job:
    """Load the model with the classes that it has. The data is by default its training data."""
    named = load_dataset(source.dataset, source.dataset_path) if source.dataset else None
    found = trained_classifier(source, named)
    guessed = is_guessed(found, source.pretrained, source.preprocessing)
    found, train, val = _with_images(found, source, named)
    preprocessor = ImagePreprocessor.of(vars(found.preprocessing))
    save = functools.partial(_save, found, guessed)
    job = image_job(source, found.model, preprocessor, (train, val), "logits", save)
    if guessed:
        check_guess(found, *job.batches[0])
    return job


def _save(found: Classifier, guessed: bool, folder: Path, result: Compressed) -> About:
    """Write the checkpoint from which ``train`` can go on."""
    preprocessing = found.preprocessing.overridden({"val_crop_size": result.resolution})
    found = dataclasses.replace(found, preprocessing=preprocessing)
    about = describe(found, ScheduledModifierManager.from_yaml(result.recipe), None)
    if guessed:
        about["preprocessing"] = marked_as_guess(preprocessing, calibrated=True)
    extra = found.checkpoint.extra
    kept = {key: extra[key] for key in _OF_TRAINING if key in extra}
    if "args" in kept:
        kept["args"] = without_paths(kept["args"])
    torch_file.write(
        folder / LATEST, contents(result.model, None, None) | kept | about | {"epoch": -1}
    )
    return about


def _with_images(
    found: Classifier, source: Source, named: Splits | None
) -> tuple[Classifier, Listed, Listed | None]:
    """Find the images to fit on and to validate on, and the names of the model's classes."""
    path, most = source.dataset_path, source.num_samples
    if named or path is None or (path.is_dir() and not layout.loose_images(path)):
        try:
            train, val = (found.images(named or path, split) for split in ("train", "val"))
        except UserError as error:
            if not source.has_data:
                raise
            advice = "for the data's classes, train the model first with `recipemgr train`"
            ignore_labels(f"{error}: {advice}", is_named=False)
            listed = Listed((_listed(named.train, most) if named else images_of(source)[0]).images)
        else:
            if found.class_names is None:
                names = named.class_names if named else layout.classes_in(cast(Files, train).root)
                found = dataclasses.replace(found, class_names=[str(name) for name in names])
            is_one = isinstance(train, Files) and train.paths == cast(Files, val).paths
            return found, _listed(train, most), None if is_one else _listed(val, MOST_SCORED)
    else:
        listed = images_of(source)[0]
    if source.pretrained:
        found = dataclasses.replace(
            found, class_names=models.pretrained_class_names(found.arch_key)
        )
    known = found.class_names or [str(index) for index in range(models.class_count(found.model))]
    labels = class_numbers(listed.labels, {"class_names": known}, source.label_column is not None)
    return found, Listed(listed.images, labels), None


def _listed(images: Labelled, most: int) -> Listed:
    if isinstance(images, Files):
        return sampled(Listed(images.paths, images.labels.tolist()), most)
    rows = [images[index] for index in sampled(Listed(range(len(images))), most).images]
    pixels = [image.permute(1, 2, 0).squeeze(2).numpy() for image, _ in rows]
    return Listed(pixels, [int(label) for _, label in rows])


def _classifier(source: Source, data: Splits | None) -> Classifier:
    found = open_classifier(
        source.checkpoint_path, source.arch_key, source.pretrained, data, source.preprocessing
    )
    if not is_quantized(found.model):  # a recipe may have installed some that never came on
        remove_quantizers(found.model)
    return found
