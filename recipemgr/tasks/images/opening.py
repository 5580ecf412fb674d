"""A model and a user's images, made ready for ``compress``."""

from __future__ import annotations

import dataclasses
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.tasks.base import About, Job, Source
from recipemgr.tasks.images.listing import Listed, list_images
from recipemgr.tasks.images.pixels import ImagePreprocessor

if TYPE_CHECKING:
    from recipemgr.compression.result import Compressed

_BATCH_SIZE, _LEAST_BATCHES = 8, 4  # small batches, as each trial runs the first several times
MOST_SCORED = 2000
_SCALES, _LEAST_SIDE = (7 / 8, 3 / 4, 5 / 8), 64  # of the lower resolutions that are tried


@dataclass(frozen=True)
class ImageBatches(Sequence[tuple[Tensor, Tensor | None]]):
    """Batches of (images, labels). Each is decoded only when it is drawn."""

    listed: Listed
    preprocessor: ImagePreprocessor

    @property
    def _size(self) -> int:
        return min(_BATCH_SIZE, math.ceil(len(self.listed.images) / _LEAST_BATCHES))

    def __len__(self) -> int:
        return math.ceil(len(self.listed.images) / self._size)

    def __getitem__(self, index: Any) -> Any:
        start = range(len(self))[index] * self._size
        (images, labels), part = self.listed, slice(start, start + self._size)
        pixels = torch.from_numpy(self.preprocessor(images[part]))
        return pixels, None if labels is None else torch.tensor(labels[part])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))


def sampled(listed: Listed, most: int) -> Listed:
    """Pick at most so many images, in a random but fixed order."""
    order = random.Random(0).sample(range(len(listed.images)), min(most, len(listed.images)))
    labels = None if listed.labels is None else [listed.labels[place] for place in order]
    return Listed([listed.images[place] for place in order], labels)


def images_of(source: Source) -> tuple[Listed, Listed | None]:
    """List the images of a model that has no data of its own."""
    if source.dataset_path is None or source.dataset is not None:
        raise UserError(
            "give a folder of images like those the model will get", setting="dataset_path"
        )
    return list_images(source.dataset_path, source.columns, source.label_column)


def image_job(
    source: Source,
    model: nn.Module,
    preprocessor: ImagePreprocessor,
    images: tuple[Listed, Listed | None],
    output_kind: str,
    save: Callable[[Path, Compressed], About],
) -> Job:
    """Put the parts together. Labels are class numbers by now."""
    train, val = (
        sampled(images[0], source.num_samples),
        images[1] and sampled(images[1], MOST_SCORED),
    )
    batches = ImageBatches(train, preprocessor)
    first = batches.listed.images[0]

    def example(side: int | None, count: int) -> Tensor:
        return torch.from_numpy(preprocessor.at(side)([first] * count))

    options: dict[str, Any] = {
        "example_input": example(None, source.batch_size),
        "output_kind": output_kind,
    }
    if val is not None:
        options["validation_dataloader"] = ImageBatches(val, preprocessor)
    if source.preprocessing.get("val_crop_size") is None:
        sides = _lower_sides(model, preprocessor.val_crop_size)
        options["resolutions"] = [side for side in sides if _takes(model, example(side, 1))]

    def export_options(result: Compressed) -> Mapping[str, Any]:
        return {"example_input": example(result.resolution, 1), "input_names": ["input"]}

    def save_all(folder: Path, result: Compressed) -> About:
        return {**save(folder, result), "batch_size": source.batch_size}

    return Job(model, batches, options, export_options, save_all)


def saving(about: About, preprocessor: ImagePreprocessor) -> Callable[[Path, Compressed], About]:
    """Make the ``save`` of a model that needs nothing beside its ONNX file."""

    def save(folder: Path, result: Compressed) -> About:
        return {**about, "preprocessing": dataclasses.asdict(preprocessor.at(result.resolution))}

    return save


def _lower_sides(model: nn.Module, side: int) -> list[int]:
    """Suggest resolutions that the model's patches, or else the usual strides, divide."""
    stem = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    step = stem.stride[0] if stem is not None and stem.stride[0] > 4 else 16
    sides = {step * round(scale * side / step) for scale in _SCALES}
    return sorted((each for each in sides if _LEAST_SIDE <= each < side), reverse=True)


@torch.no_grad()
def _takes(model: nn.Module, images: Tensor) -> bool:
    try:
        model(images)
    except (RuntimeError, AssertionError, ValueError):  # as a fixed table of positions makes it
        return False
    return True
