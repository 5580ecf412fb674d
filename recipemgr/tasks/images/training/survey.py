"""Decodes each image once before a run, so that a bad file stops it now and not hours in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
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


class Surveyed(NamedTuple):
    """What is kept of one decoded image."""

    file_digest: int
    pixel_digest: int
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
    """Return the digests of the training files, and of all other files with the same pixels."""
    trained = {images[path].pixel_digest for path in train}
    seen = {image.file_digest for image in images.values() if image.pixel_digest in trained}
    return torch.tensor(sorted(seen), dtype=torch.int64)


def _check_all(paths: Sequence[str]) -> tuple[list[str], dict[str, Surveyed]]:
    faults, images = [], {}
    for path in paths:
        try:
            pixels, brightest, is_grey = check_image(path)
            images[path] = Surveyed(file_digest(path), digest(pixels), brightest, is_grey)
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
