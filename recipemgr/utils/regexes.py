"""Matching a recipe's ``re:`` patterns as ``re.match`` does, within a time limit."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable

import regex

from recipemgr.errors import RecipeError

_MAX_LENGTH = 100_000  # characters, also once counted repeats such as {3} are written out
_TIMEOUT = 1.0  # seconds for one name; real patterns take microseconds
_TOO_SLOW = "takes too long to match; use fewer or simpler repeats"


@functools.lru_cache(maxsize=4096)
def matcher(pattern: str) -> Callable[[str], object]:
    """A test of whether a name begins with a match. A bad pattern raises ``ValueError``."""
    if len(pattern) > _MAX_LENGTH:
        raise ValueError(f"is too long: the limit is {_MAX_LENGTH:,} characters")
    # The timeout does not cover compiling, which writes out every counted repeat.
    counts = [int(count) for count in re.findall(r"\{(\d{1,99})", pattern)]
    of_groups = [max(1, int(count)) for count in re.findall(r"\)\{(\d{1,99})", pattern)]
    if math.prod(of_groups) * sum(counts) > _MAX_LENGTH:
        raise ValueError(_TOO_SLOW)
    try:
        compiled = regex.compile(pattern)
    except (regex.error, OverflowError, RecursionError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None

    def matches(name: str) -> object:
        try:
            return compiled.match(name, timeout=_TIMEOUT)
        except TimeoutError:
            raise RecipeError(f"'re:{pattern:.80}' {_TOO_SLOW}") from None

    return matches
