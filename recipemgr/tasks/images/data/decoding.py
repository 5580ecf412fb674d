"""An image file as a viewer shows it."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from recipemgr.errors import UserError
from recipemgr.tasks.images.launch import Ranks
from recipemgr.utils.text import abridged

# Cameras and scanners keep 8 or 12 bits in a file of 16, and do not say so.
_WHITES = (2**8 - 1, 2**12 - 1, 2**16 - 1)
_NEARLY_BLACK = 16  # of 255
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")  # Pillow's raw modes, which end in a byte order


def read_image(path: str) -> Image.Image:
    """The image upright, in 8-bit RGB, and white where it is transparent."""
    return _decode(path)[0]


def _decode(path: str, thumbnail: bool = False) -> tuple[Image.Image, str | None]:
    """The image and, if it has more than 8 bits, which of its values became black to white."""
    try:
        with Image.open(path) as opened:
            if thumbnail:
                opened.draft("RGB", (1, 1))
            is_deep_colour = any(_DEEP_COLOUR.search(str(tile.args)) for tile in opened.tile)
            image = ImageOps.exif_transpose(opened)
        scale = None
        if image.mode.startswith(("I", "F")):  # convert() would clip these
            image, scale = _in_8_bits(np.asarray(image))
        elif is_deep_colour:
            pixels = np.asarray(image, np.uint16) * 256 + _low_bytes(path)
            has_alpha = image.mode == "RGBA"
            image, scale = _in_8_bits(pixels[..., :3])
            if has_alpha:
                image.putalpha(_in_8_bits(pixels[..., 3])[0])
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB"), scale
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        unknown = "not an image, or of a kind that Pillow does not read, such as colour in floats"
        reason = unknown if isinstance(error, UnidentifiedImageError) else error
        raise UserError(f"cannot read the image {path}: {reason}") from error


def _low_bytes(path: str) -> np.ndarray:
    """Of 16-bit colour Pillow keeps the high bytes, or the low ones if told the other order."""

    def swapped(args: Any) -> Any:
        mode = args if isinstance(args, str) else args[0]
        is_big = mode[-1] == "B" or (mode[-1] == "N" and sys.byteorder == "big")
        mode = mode[:-1] + ("L" if is_big else "B")
        return mode if isinstance(args, str) else (mode, *args[1:])

    with Image.open(path) as opened:
        opened.tile = [tile._replace(args=swapped(tile.args)) for tile in opened.tile]
        return np.asarray(ImageOps.exif_transpose(opened))


def _in_8_bits(pixels: np.ndarray) -> tuple[Image.Image, str | None]:
    """White is the first usual level that the pixels fit under, or else their own maximum."""
    values = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
    low, high = min(values.min(), 0), values.max()
    white = next((level for level in _WHITES if high <= level), None)
    scale: str | None
    if low == high:
        values, scale = values - low, None
    elif low == 0 and _NEARLY_BLACK / 255 <= high <= 1:
        values, scale = (values * 255).round(), "0 to 1"
    elif low == 0 and white and high >= _NEARLY_BLACK:
        values, scale = values * 256 / (white + 1), f"0 to {white:,}"
    else:
        values, scale = ((values - low) * 255 / (high - low)).round(), "its own range"
    return Image.fromarray(values.astype(np.uint8)), scale


def check_readable(paths: Sequence[str], ranks: Ranks) -> None:
    """Name every image that cannot be decoded. The ranks share the work, so all must call."""
    own = paths[ranks.rank :: ranks.count]
    with ThreadPoolExecutor() as threads:
        found = list(threads.map(_try_all, (own[i : i + 64] for i in range(0, len(own), 64))))
    found = list(chain.from_iterable(ranks.gather(found)))
    if faults := [fault for some, _ in found for fault in some]:
        raise UserError(abridged(faults, 20, "\n"))
    scales = {scale: path for _, some in found for scale, path in some.items()}
    if len(scales) > 1:
        how = "; ".join(f"{path} by {scale}" for scale, path in scales.items())
        ranks.warn(
            f"images of more than 8 bits do not say which value is white, and are read: {how}. "
            "If their brightness matters, save them all in 8 bits"
        )


def _try_all(paths: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The faults, and one image for each scale that was met."""
    faults, scales = [], {}
    for path in paths:
        try:
            if scale := _decode(path, thumbnail=True)[1]:  # a JPEG decodes quickly when small
                scales[scale] = path
        except UserError as error:
            faults.append(str(error))
    return faults, scales
