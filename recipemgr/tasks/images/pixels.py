"""From an image to a model's input, with Pillow and numpy. It serves ``compress`` and ``load``."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from recipemgr.errors import UserError
from recipemgr.tasks.images.data.decoding import read_image

# Which side gets the size before the crop: the short one, both, or the long one. As in timm.
CropMode = Literal["center", "squash", "border"]

FILTERS = {
    "nearest-exact": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}
_MOST_PIXELS = 2**27  # after resizing, which a very thin image would exceed


def resized_shape(shape: Sequence[int], size: int, mode: CropMode) -> list[int]:
    """Work out the height and width that an image has before its crop."""
    if mode == "border":
        return [max(1, round(side * size / max(shape))) for side in shape]
    return [size if mode == "squash" else int(size * side / min(shape)) for side in shape]


@dataclass(frozen=True)
class ImagePreprocessor:
    """The part of a stored ``preprocessing`` that applies after training.

    Attributes:
        crop_rounds_down: Whether an odd margin has its larger part below and on the right, as in
            Transformers. torchvision rounds to even.
        channels_reversed: Whether the model takes blue first. The means are then in that order.
    """

    val_resize_size: int
    val_crop_size: int
    interpolation: str
    rgb_mean: Sequence[float]
    rgb_std: Sequence[float]
    white_level: int | None = None
    crop_mode: CropMode = "center"
    crop_rounds_down: bool = False
    channels_reversed: bool = False

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> ImagePreprocessor:
        """Take what applies from all the fields of a preprocessing."""
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in fields.items() if name in names})

    @classmethod
    def stored(cls, fields: Mapping[str, Any] | None, file: Path) -> ImagePreprocessor:
        """Read a file's preprocessing. A guess will do only if the model was calibrated on it."""
        assumed = (fields or {}).get("assumed")
        if assumed and not assumed["calibrated"]:
            raise UserError(
                f"{file} does not say how its images are normalized: give `rgb_mean` and `rgb_std` "
                "to `recipemgr export`, or with the weights to `recipemgr predict`"
            )
        try:
            return cls.of({**(fields or {}), **(assumed or {})})
        except TypeError as error:
            raise UserError(
                f"{file} does not say how to prepare images: write it with `recipemgr export` "
                "or `recipemgr compress`"
            ) from error

    def __call__(self, images: Sequence[Any]) -> np.ndarray:
        """Make a batch from paths, the bytes of files, PIL images or arrays of uint8."""
        batch = np.array(
            [self._crop(self._opened(image)) for image in images], np.float32, order="C"
        )
        batch /= 255
        batch -= np.array(self.rgb_mean, np.float32)[:, None, None]
        batch /= np.array(self.rgb_std, np.float32)[:, None, None]
        return batch

    def at(self, side: int | None) -> ImagePreprocessor:
        """Return the same view of an image at another resolution."""
        if side is None:
            return self
        resize = round(side * self.val_resize_size / self.val_crop_size)
        return dataclasses.replace(self, val_crop_size=side, val_resize_size=resize)

    def _opened(self, image: Any) -> Image.Image:
        if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim in (2, 3):
            try:
                image = Image.fromarray(image)
            except TypeError as error:
                raise UserError(f"cannot read the image: {error}") from error
        if not isinstance(image, (str, os.PathLike, bytes, Image.Image)):
            raise UserError(
                "an image must be a path, the bytes of a file, a PIL image or an array of uint8 "
                f"with its channels last, not this {type(image).__name__}"
            )
        return read_image(image, self.white_level)

    def _crop(self, image: Image.Image) -> np.ndarray:
        """Resize an image and cut out its centre, as channels x height x width."""
        size, shape = self.val_crop_size, (image.height, image.width)
        if not all(shape):
            raise UserError(f"an image of {image.width} x {image.height} has no pixels")
        height, width = resized_shape(shape, self.val_resize_size, self.crop_mode)
        if height * width > _MOST_PIXELS:
            raise UserError(f"an image of {image.width} x {image.height} is too thin to resize")
        pixels = self._resized(
            image.convert("L") if len(self.rgb_mean) == 1 else image, height, width
        )
        if min(height, width) < size:
            pixels = self._with_border(pixels)
        margins = [(side - size) / 2 for side in pixels.shape[:2]]
        top, left = (int(each) if self.crop_rounds_down else round(each) for each in margins)
        channels = pixels[top : top + size, left : left + size].transpose(2, 0, 1)
        return channels[::-1] if self.channels_reversed else channels

    def _resized(self, image: Image.Image, height: int, width: int) -> np.ndarray:
        if self.interpolation != "nearest":
            resized = image.resize((width, height), FILTERS[self.interpolation])
            return np.asarray(resized).reshape(height, width, -1)
        rows = np.arange(height) * image.height // height  # torch rounds down, unlike Pillow
        columns = np.arange(width) * image.width // width
        return np.asarray(image)[np.ix_(rows, columns)].reshape(height, width, -1)

    def _with_border(self, pixels: np.ndarray) -> np.ndarray:
        """Put the image in the middle of a square of the mean colour."""
        height, width, channels = pixels.shape
        shape = (max(height, self.val_crop_size), max(width, self.val_crop_size), channels)
        padded = np.full(shape, np.round(255 * np.array(self.rgb_mean)), np.uint8)
        top, left = (shape[0] - height) // 2, (shape[1] - width) // 2
        padded[top : top + height, left : left + width] = pixels
        return padded
