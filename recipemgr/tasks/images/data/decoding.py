"""Reads an image as a viewer shows it. This needs no torch.

A file of 16 bits does not say which value is white, and scanners often fill only 12 of them. So
all such images of a dataset share one *white level*, which the model's preprocessing records.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from recipemgr.errors import UserError
from recipemgr.utils.files import StrPath

Source = StrPath | bytes | Image.Image  # bytes are those of a file

FULL_RANGE = 2**16 - 1
_DRAFT_SIDE = 256  # a large JPEG decodes quickly at about this size
_THUMBNAIL_SIZE = (8, 8)
_OVERSHOOT = 0.05  # resampling leaves floats a little outside 0 to 1
_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0  # a TIFF tag, and one of its values


class Findings(NamedTuple):
    """What decoding an image tells about it.

    Attributes:
        pixels: Its size and values, which a copy with other metadata or another format shares.
        thumbnail: A few RGB pixels, which a resized or recompressed copy nearly shares.
        brightest: Its greatest value, if it holds integers over 8 bits.
    """

    pixels: bytes
    thumbnail: bytes
    brightest: int | None
    is_grey: bool


def read_image(
    source: Source, white_level: int | None = None, least_side: int | None = None
) -> Image.Image:
    """Return the image upright, in 8-bit RGB, and white where it is transparent.

    ``white_level`` is white in a grey image of 16 or 32 bits. By default that is 65,535. With
    ``least_side``, a large JPEG may come up to 8 times smaller, which is much quicker.
    """
    with _opened(source) as image:
        if least_side:
            image.draft("RGB", (least_side, least_side))
        return _in_8_bits(image, white_level)


def check_image(path: StrPath) -> Findings:
    """Decode a file, or raise if that cannot be done."""
    with _opened(path) as image:
        is_deep_colour, is_grey = _is_deep_colour(image), image.mode.startswith("I")
        image.draft("RGB", (_DRAFT_SIDE, _DRAFT_SIDE))
        values = _deep_values(image) if is_grey else np.asarray(_in_8_bits(image, None))
        brightest = int(values.max()) if is_grey else None
        if is_deep_colour:  # Pillow gives only the upper 8 bits
            brightest = 256 * int(np.asarray(image)[..., :3].max())
    shown = values * (255 / max(values.max(), 1)) if is_grey else values
    small = Image.fromarray(shown.astype(np.uint8)).resize(_THUMBNAIL_SIZE, reducing_gap=8)
    pixels = ascii(values.shape).encode() + values.tobytes()
    return Findings(pixels, small.convert("RGB").tobytes(), brightest, is_grey)


@contextmanager
def _opened(source: Source) -> Iterator[Image.Image]:
    try:
        with ExitStack() as stack:
            if isinstance(source, Image.Image):
                yield source
            elif isinstance(source, bytes):
                yield stack.enter_context(Image.open(io.BytesIO(source)))
            else:  # given a path, Pillow would scramble a grey TIFF that lies on its side
                file = stack.enter_context(Path(source).open("rb"))
                yield stack.enter_context(Image.open(file))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        unknown = "not an image, or of a kind that Pillow does not read, such as colour in floats"
        reason = unknown if isinstance(error, UnidentifiedImageError) else error
        name = f"that starts with {source[:12]!r}" if isinstance(source, bytes) else source
        raise UserError(f"cannot read the image {name}: {reason}") from error


def _in_8_bits(stored: Image.Image, white_level: int | None) -> Image.Image:
    is_inverted = getattr(stored, "tag_v2", {}).get(_PHOTOMETRIC) == _WHITE_IS_ZERO
    is_deep_colour = _is_deep_colour(stored)
    image = ImageOps.exif_transpose(stored)
    clear = image.info.get("transparency")
    if image.mode.startswith(("I", "F")):  # convert() would clip these, and never inverts them
        values = _deep_values(image)
        white = 1 if image.mode == "F" else white_level or FULL_RANGE
        if white_level is None and values.max() > FULL_RANGE:
            raise ValueError(f"its values reach {values.max():,}: give `white_level`")
        grey = (values * (255 / white)).round().clip(0, 255).astype(np.uint8)
        grey = 255 - grey if is_inverted else grey
        image = Image.fromarray(grey if clear is None else np.where(values == clear, 255, grey))
    elif is_deep_colour and clear is not None:
        image.info["transparency"] = tuple(value // 256 for value in clear)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _is_deep_colour(image: Image.Image) -> bool:
    """Tell from a file that is not loaded yet whether it has several channels of 16 bits."""
    modes = (str(tile.args) for tile in getattr(image, "tile", ()))
    return image.mode.startswith("RGB") and any(re.search(";16[BLN]", mode) for mode in modes)


def _deep_values(image: Image.Image) -> np.ndarray:
    """Return the pixels, unless they have a range in which black and white are unknown."""
    values: np.ndarray = np.nan_to_num(np.asarray(image))
    low, high = values.min(), values.max()
    if low < -_OVERSHOOT or (image.mode == "F" and high > 1 + _OVERSHOOT):
        raise ValueError(
            f"its values run from {low:g} to {high:g}, which does not say what is black and white. "
            "Save it in 8 or 16 bits without negative values, or as floats from 0 to 1"
        )
    return values
