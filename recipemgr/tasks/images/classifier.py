"""A model with its class names and preprocessing, rebuilt from a file."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.factories import is_factory, refuse_stored_factory
from recipemgr.storage.reading import read
from recipemgr.storage.saved import SavedModel
from recipemgr.tasks.images import models
from recipemgr.tasks.images.data import datasets, folders, layout
from recipemgr.tasks.images.data.batches import BatchBuilder, Loader, in_batches, shuffled
from recipemgr.tasks.images.data.images import Labelled, Splits
from recipemgr.tasks.images.preprocessing import Preprocessing, default_preprocessing
from recipemgr.tasks.images.run_files import UNKNOWN_PATH, stored_args
from recipemgr.utils.files import StrPath


@dataclass(frozen=True)
class Classifier:
    """What ``load_classifier`` returns: a model, and how to prepare images for it.

    Attributes:
        model: The model, in eval mode.
        arch_key: The name of its architecture.
        class_names: In the order of its outputs. None for a plain state dict.
        preprocessing: The image sizes, normalization and augmentation that it was trained with.
        checkpoint: The contents of its file.

    Example:
        >>> classifier = load_classifier("run/checkpoint.pth")  # doctest: +SKIP
        >>> classifier.model(classifier.example_input).shape  # doctest: +SKIP
        torch.Size([1, 10])
    """

    model: nn.Module
    arch_key: str
    class_names: Sequence[str] | None
    preprocessing: Preprocessing
    checkpoint: SavedModel

    @property
    def example_input(self) -> Tensor:
        """A batch of one random image, always the same, for tracing and export."""
        generator = torch.Generator().manual_seed(0)
        return torch.randn(1, *self.preprocessing.shape, generator=generator)

    def loader(
        self,
        dataset: StrPath | Splits | None = None,
        split: Literal["val", "train"] = "val",
        batch_size: int = 64,
        limit: int | None = None,
    ) -> Loader:
        """Preprocessed batches of (images, labels) on the model's device, never augmented.

        Args:
            dataset: A dataset's name, a folder or ``Splits``. By default the one it was trained on.
            split: Which images. Training images come in a fixed shuffled order.
            batch_size: Images in a batch.
            limit: At most so many images, picked at random but the same each time.

        Returns:
            An iterable with a length, which can be read again and again.

        Raises:
            UserError: The dataset cannot be found, or has other classes than the model.
        """
        images = self.images(dataset, split)
        in_order = split == "val" and limit is None
        order = torch.arange(len(images)) if in_order else shuffled(len(images), 0)[:limit]
        device = next(self.model.parameters()).device
        return Loader(
            BatchBuilder(images, self.preprocessing), in_batches(order, batch_size), device
        )

    def images(self, dataset: StrPath | Splits | None, split: str = "val") -> Labelled:
        """The images of a split, with the labels that this model gives their classes.

        :meta private:
        """
        extra = self.checkpoint.extra
        args = stored_args(self.checkpoint) if "data_fingerprint" in extra else {}
        name, path = args.get("dataset"), args.get("dataset_path")
        seed, fraction = args.get("seed", 0), args.get("val_fraction")
        if isinstance(dataset, str) and (dataset in datasets.NAMES or not Path(dataset).is_dir()):
            name, path, fraction = dataset, path if dataset == name else None, None
        elif isinstance(dataset, (str, PathLike)):
            name, path = None, dataset
        if path == UNKNOWN_PATH and name is not None:
            path = None  # torchvision's own folder will do
        if isinstance(dataset, Splits):
            data = dataset
        elif path == UNKNOWN_PATH:
            problem = f"needed, as {self.checkpoint.path} does not say where its images are"
            raise UserError(problem, setting="dataset_path")
        elif name is None and path is not None:
            trained = folders.Trained(
                args.get("dataset_path"),
                seed,
                fraction,
                extra.get("data_fingerprint"),
                extra.get("seen_images"),
            )
            classes = self.class_names or models.class_count(self.model)
            return folders.read_for_model(Path(path).expanduser(), split, classes, trained)
        else:
            data = datasets.load_dataset(name, path, val_fraction=fraction, seed=seed)
        self.check_classes(data.class_names)
        return data.train if split == "train" else data.val

    def check_classes(self, names: Sequence[str]) -> None:
        """Raise a ``UserError`` unless these are the model's classes.

        :meta private:
        """
        count = models.class_count(self.model)
        if self.class_names is None and count != len(names):
            raise UserError(f"the model has {count} classes, and the data {len(names)}")
        if self.class_names is not None and list(self.class_names) != list(names):
            raise UserError(
                f"the model has the classes {layout.quote_names(self.class_names)}, "
                f"but the data has {layout.quote_names(names)}"
            )


def load_classifier(path: StrPath, arch_key: str | None = None) -> Classifier:
    """Rebuild the classifier in a file, with its pruning, quantization and shrunk layers.

    Args:
        path: A checkpoint, a run's folder, a compact file or a plain state dict.
        arch_key: The architecture, for a file that does not name it. For a model of your own it
            is always needed, as ``module:factory``.

    Returns:
        The model, in eval mode on the CPU, with its class names and preprocessing.

    Raises:
        UserError: The file cannot be read, or its architecture is unknown or not ``arch_key``.

    Example:
        >>> classifier = load_classifier("run/checkpoint.pth")  # doctest: +SKIP
        >>> evaluate(classifier.model, classifier.loader("digits")).top1  # doctest: +SKIP
    """
    return rebuild_classifier(read_model(path), arch_key)


def named_classifier(arch_key: str, pretrained: bool, data: Splits | None = None) -> Classifier:
    """A model as its name gives it, with no file and no class names."""
    arch_key = models.known(arch_key)
    preprocessing = default_preprocessing(arch_key, data, pretrained)
    shape = None if pretrained else preprocessing.shape
    model = models.build_model(arch_key, pretrained=pretrained, shape=shape).eval()
    return Classifier(model, arch_key, None, preprocessing, SavedModel(Path(), {}))


def read_model(path: StrPath) -> SavedModel:
    """A checkpoint, a compact file or a plain state dict."""
    if str(path).startswith("zoo:"):
        raise UserError(f"{path}: SparseZoo is gone; use a local file")
    return read(path, "checkpoint", "compact", "weights")


def rebuild_classifier(
    checkpoint: SavedModel, arch_key: str | None, data: Splits | None = None
) -> Classifier:
    """``data`` helps to choose the preprocessing for a file that has none."""
    arch_key = architecture_of(checkpoint, arch_key)
    if checkpoint.preprocessing is not None:
        preprocessing = Preprocessing.stored(checkpoint.preprocessing, checkpoint.path)
    else:
        stems = (t for key, t in checkpoint.state_dict.items() if key.endswith("conv1.weight"))
        stem = next(stems, None) if arch_key == "small_cnn" else None
        preprocessing = default_preprocessing(
            arch_key, data, channels=None if stem is None else stem.shape[1]
        )
    with torch.random.fork_rng(devices=[]):
        model = models.build_model(arch_key, shape=preprocessing.shape)
        state = models.without_extra_heads(checkpoint.weights_of(model))
        checkpoint = dataclasses.replace(checkpoint, state_dict=state)
        scores = state.get(f"{models.head(model)[0]}.weight")
        if scores is not None and len(scores) != models.class_count(model):
            models.replace_head(model, len(scores))
        checkpoint.restore(model)
    return Classifier(model.eval(), arch_key, checkpoint.class_names, preprocessing, checkpoint)


def architecture_of(checkpoint: SavedModel, given: str | None) -> str:
    stored = checkpoint.arch_key
    if given is not None and (is_factory(given) or is_factory(stored)):
        return models.known(given)  # code can move, so only the weights tell whether it fits
    refuse_stored_factory(stored, checkpoint.path)
    if given is None and stored is None:
        raise UserError(f"needed, as {checkpoint.path} names no architecture", setting="arch_key")
    if given is not None and stored is not None and models.known(given) != stored:
        raise UserError(f"{checkpoint.path} holds a {stored}, not a {given}")
    return models.known(stored or given or "")
