"""From an image to a model's input, with Pillow and numpy. It serves ``compress`` and ``load``."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from recipemgr.errors import UserError

_FILTERS = {
    "nearest-exact": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
}


@dataclass(frozen=True)
class ImagePreprocessor:
    """The part of a stored ``preprocessing`` that applies after training."""

    val_resize_size: int
    val_crop_size: int
    interpolation: str
    rgb_mean: Sequence[float]
    rgb_std: Sequence[float]
    white_level: int | None = None

    @classmethod
    def stored(cls, fields: Mapping[str, Any] | None, file: Path) -> ImagePreprocessor:
        names = {field.name for field in dataclasses.fields(cls)}
        try:
            return cls(**{name: value for name, value in (fields or {}).items() if name in names})
        except TypeError as error:
            raise UserError(
                f"{file} does not say how to prepare images: write it with `recipemgr export` "
                "or `recipemgr compress`"
            ) from error

    def crop(self, image: Image.Image) -> np.ndarray:
        """Resize an image and cut out its centre, as channels x height x width in uint8."""
        image = image.convert("L" if len(self.rgb_mean) == 1 else "RGB")
        short = min(image.size)
        width, height = (int(self.val_resize_size * side / short) for side in image.size)
        pixels, size = self._resized(image, width, height), self.val_crop_size
        top, left = (round((side - size) / 2) for side in (height, width))
        return np.atleast_3d(pixels[top : top + size, left : left + size]).transpose(2, 0, 1)

    def normalize(self, crops: Sequence[np.ndarray]) -> np.ndarray:
        """Make a batch of floats from what ``crop`` gives."""
        batch = np.array(crops, np.float32, order="C")
        batch /= 255
        batch -= np.array(self.rgb_mean, np.float32)[:, None, None]
        batch /= np.array(self.rgb_std, np.float32)[:, None, None]
        return batch

    def _resized(self, image: Image.Image, width: int, height: int) -> np.ndarray:
        if self.interpolation == "nearest":  # torch rounds down, where Pillow takes the nearest
            rows = np.arange(height) * image.height // height
            return np.asarray(image)[np.ix_(rows, np.arange(width) * image.width // width)]
        return np.asarray(image.resize((width, height), _FILTERS[self.interpolation]))
