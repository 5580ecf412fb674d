"""Decodes each image once before a run, so that a bad file stops it now and not hours in."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

from recipemgr.errors import UserError
from recipemgr.tasks.images.data.decoding import FULL_RANGE, Depth, check_image
from recipemgr.tasks.images.launch import Ranks
from recipemgr.utils.text import abridged

_WHITE_LEVELS = (2**8 - 1, 2**12 - 1, FULL_RANGE)
_FILES_A_TASK = 64


def survey_images(paths: Sequence[str], ranks: Ranks) -> int | None:
    """Name every image that cannot be decoded, and return the white level that they share.

    That is None, for the full range of each file, unless most have integers over 8 bits. The ranks
    share the work, so all must call.
    """
    own = paths[ranks.rank :: ranks.count]
    tasks = (own[first : first + _FILES_A_TASK] for first in range(0, len(own), _FILES_A_TASK))
    with ThreadPoolExecutor() as threads:
        found = list(threads.map(_check_all, tasks))
    found = list(chain.from_iterable(ranks.gather(found)))
    if faults := [fault for some, _ in found for fault in some]:
        raise UserError(abridged(faults, 20, "\n"))
    depths = {path: depth for _, some in found for path, depth in some.items()}
    if 2 * len(depths) <= len(paths):
        return None
    brightest = max(depth.brightest for depth in depths.values())
    level = next((level for level in _WHITE_LEVELS if brightest <= level), brightest)
    if level != FULL_RANGE and (colour := [p for p, depth in depths.items() if not depth.is_grey]):
        raise UserError(
            f"white is {level:,} in these images, but colour of 16 bits is read up to "
            f"{FULL_RANGE:,}: scale them to that, or save them in 8 bits: {abridged(colour)}"
        )
    return level


def _check_all(paths: Sequence[str]) -> tuple[list[str], dict[str, Depth]]:
    """Return the faults, and the depth of each image that has one."""
    faults, depths = [], {}
    for path in paths:
        try:
            if depth := check_image(path):
                depths[path] = depth
        except UserError as error:
            faults.append(str(error))
    return faults, depths
