"""Expressing the image processor of a Transformers model as our own, which needs only Pillow."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from recipemgr.errors import UserError
from recipemgr.tasks.hub import ModelFiles
from recipemgr.tasks.images.pixels import FILTERS, ImagePreprocessor
from recipemgr.tasks.pretrained import load_part

_TOLERANCE = 1.0  # in grey levels, on average: the resizing of two libraries rounds unlike


def preprocessor_of(files: ModelFiles, flags: Mapping[str, Any]) -> ImagePreprocessor:
    """Find the settings that give the processor's own pixels.

    Each family of models reads the same keys in its own way, so the settings are found by trying.
    """
    processor = load_part(files, "AutoImageProcessor")

    def theirs(image: Image.Image) -> np.ndarray:
        return np.asarray(processor(images=image, return_tensors="pt")["pixel_values"][0])

    black, white = (theirs(Image.new("RGB", (64, 64), (grey,) * 3)) for grey in (0, 255))
    std = 1 / (white - black).mean((-2, -1), np.float64)
    mean = -black.mean((-2, -1), np.float64) * std
    random = np.random.default_rng(0)
    # Between them, the widths leave margins that are odd in each way that rounding can tell apart.
    probes = [Image.fromarray(random.integers(0, 256, (48, w, 3), np.uint8)) for w in range(61, 69)]
    wanted = [theirs(probe) for probe in probes]

    def error(ours: ImagePreprocessor, count: int = len(probes)) -> float:
        gaps = np.abs(ours(probes[:count]) - np.array(wanted[:count]))
        return float((255 * std[:, None, None] * gaps).mean())

    if black.ndim == 3 and {each.shape for each in wanted} == {(3, *[black.shape[1]] * 2)}:
        side, numbers = black.shape[1], [each.round(6).tolist() for each in (mean, std)]
        usual = ImagePreprocessor(side, side, "bilinear", *numbers)
        likely = [each for each in _candidates(processor, usual) if error(each, 1) < _TOLERANCE]
        if likely and error(best := min(likely, key=error)) < _TOLERANCE:
            return _overridden(best, flags)
    raise UserError(
        f"{files.name} prepares images in a way that recipemgr does not have: call "
        "recipemgr.compress in Python, with batches from its own processor"
    )


def _candidates(processor: Any, usual: ImagePreprocessor) -> Iterator[ImagePreprocessor]:
    side, size = usual.val_crop_size, processor.to_dict().get("size") or {}
    stated = size.get("shortest_edge") or size.get("height") or side
    margins = (1, getattr(processor, "crop_pct", None) or 1, 224 / 256)
    sizes = {int(stated / margin) for margin in margins} | {side}
    crops = [("center", True), ("center", False), ("squash", True), ("squash", False)]
    for resize, interpolation, (mode, rounds_down), is_reversed in itertools.product(
        sorted(each for each in sizes if each >= side), FILTERS, crops, (False, True)
    ):
        yield dataclasses.replace(
            usual,
            val_resize_size=resize,
            interpolation=interpolation,
            crop_mode=mode,  # type: ignore[arg-type]
            crop_rounds_down=rounds_down,
            channels_reversed=is_reversed,
        )


def _overridden(own: ImagePreprocessor, flags: Mapping[str, Any]) -> ImagePreprocessor:
    given = {name: value for name, value in flags.items() if value is not None}
    found = dataclasses.replace(own.at(given.get("val_crop_size")), **given)
    if found.val_resize_size < found.val_crop_size:
        problem = f"{found.val_resize_size} is less than the crop size, {found.val_crop_size}"
        raise UserError(problem, setting="val_resize_size")
    return found
