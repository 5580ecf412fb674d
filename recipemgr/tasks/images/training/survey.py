"""Decodes each image once before a run, so that a bad file stops it now and not hours in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, compress
from typing import NamedTuple

import torch
from torch import Tensor

from recipemgr.errors import UserError
from recipemgr.tasks.images.data.decoding import FULL_RANGE, check_image
from recipemgr.tasks.images.data.folders import file_digest
from recipemgr.tasks.images.data.images import digest
from recipemgr.tasks.images.launch import Ranks
from recipemgr.utils.machine import usable_cores
from recipemgr.utils.text import abridged

_WHITE_LEVELS = (2**8 - 1, 2**12 - 1, FULL_RANGE)
_FILES_A_TASK = 64
# A copy's thumbnail is this near to the original's, as a share of its own contrast, and as a share
# of its distance from the third nearest. The latter spares datasets whose images all look alike.
_COPY_OF_CONTRAST, _COPY_OF_THIRD = 0.15, 0.1
_DISTANCES_AT_ONCE = 1 << 26


class Surveyed(NamedTuple):
    """What is kept of one decoded image."""

    file_digest: int
    pixel_digest: int
    thumbnail: bytes
    brightest: int | None
    is_grey: bool


def survey_images(paths: Sequence[str], ranks: Ranks) -> dict[str, Surveyed]:
    """Name every image that cannot be decoded. The ranks share the work, so all must call."""
    own = paths[ranks.rank :: ranks.count]
    tasks = (own[first : first + _FILES_A_TASK] for first in range(0, len(own), _FILES_A_TASK))
    with ThreadPoolExecutor(usable_cores()) as threads:
        parts = list(threads.map(_check_all, tasks))
    parts = list(chain.from_iterable(ranks.gather(parts)))
    if faults := [fault for some, _ in parts for fault in some]:
        raise UserError(abridged(faults, 20, "\n"))
    return {path: image for _, some in parts for path, image in some.items()}


def seen_in_training(images: Mapping[str, Surveyed], train: Sequence[str]) -> Tensor:
    """Return the digests of the training files, and of all other files that are copies of them."""
    trained = {images[path].pixel_digest: images[path] for path in train}
    others = [image for image in images.values() if image.pixel_digest not in trained]
    copied = trained.keys() | {i.pixel_digest for i in _near_copies(others, [*trained.values()])}
    seen = {image.file_digest for image in images.values() if image.pixel_digest in copied}
    return torch.tensor(sorted(seen), dtype=torch.int64)


def _near_copies(images: Sequence[Surveyed], originals: Sequence[Surveyed]) -> Iterator[Surveyed]:
    """Yield the images that are one of the ``originals``, resized or saved again with loss."""
    if len(originals) < 3:
        return
    known, step = _thumbnails(originals), max(_DISTANCES_AT_ONCE // len(originals), 1)
    for first in range(0, len(images), step):
        own = _thumbnails(part := images[first : first + step])
        nearest, _, third = torch.cdist(own, known).topk(3, largest=False).values.unbind(1)
        colours = own.unflatten(1, (-1, 3))
        contrast = (colours - colours.mean(1, keepdim=True)).norm(dim=(1, 2))
        limit = torch.minimum(_COPY_OF_CONTRAST * contrast, _COPY_OF_THIRD * third)
        yield from compress(part, (nearest < limit).tolist())


def _thumbnails(images: Sequence[Surveyed]) -> Tensor:
    values = bytearray().join(image.thumbnail for image in images)
    return torch.frombuffer(values, dtype=torch.uint8).view(len(images), -1) - 128.0


def _check_all(paths: Sequence[str]) -> tuple[list[str], dict[str, Surveyed]]:
    faults, images = [], {}
    for path in paths:
        try:
            pixels, *others = check_image(path)
            images[path] = Surveyed._make([file_digest(path), digest(pixels), *others])
        except UserError as error:
            faults.append(str(error))
    return faults, images


def white_level(images: Mapping[str, Surveyed]) -> int | None:
    """Find the value of white. It is None, for each file's full range, unless most are deep."""
    deep = {path: image for path, image in images.items() if image.brightest is not None}
    if 2 * len(deep) <= len(images):
        return None
    brightest = max(image.brightest or 0 for image in deep.values())
    level = next((level for level in _WHITE_LEVELS if brightest <= level), brightest)
    if level != FULL_RANGE and (colour := [p for p, image in deep.items() if not image.is_grey]):
        raise UserError(
            f"white is {level:,} in these images, but colour of 16 bits is read up to "
            f"{FULL_RANGE:,}: scale them to that, or save them in 8 bits: {abridged(colour)}"
        )
    return level
