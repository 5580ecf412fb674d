"""Matching a recipe's ``re:`` patterns as ``re.match`` does, but never for long.

Python's engine backtracks, so ``(.*)*x`` would not finish. A pattern that could make it
do much of that goes to the linear-time engine inside pydantic instead.
"""

from __future__ import annotations

import functools
import math
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

MAX_PATTERN_LENGTH = 100_000
_MAX_TRIES = 200_000  # for each name, in Python's engine
_MAX_UNROLLED = 2_000  # characters, in the other
# The ways in which a repeat can split a real name: anywhere, or only before a certain word.
_FREE_SPLITS, _WORD_SPLITS = 25, 3
# The other engine's spellings. Its own classes span all of Unicode, and are slow to build.
_SPELLINGS = {
    "{,": "{0,",
    r"\Z": r"\z",
    r"\w": "[[:word:]]",
    r"\W": "[[:^word:]]",
    r"\d": "[0-9]",
    r"\D": "[^0-9]",
}


@functools.lru_cache(maxsize=4096)
def matcher(pattern: str) -> Callable[[str], object]:
    """A test of whether a name begins with a match. ValueError says why there can be none."""
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise ValueError(f"is too long: the limit is {MAX_PATTERN_LENGTH:,} characters")
    try:
        with warnings.catch_warnings(action="ignore"):
            compiled = re.compile(pattern)
            _, tries = _backtracking(_parser.parse(pattern))
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    return compiled.match if tries <= _MAX_TRIES else _linear(pattern)


def _linear(pattern: str) -> Callable[[str], object]:
    copies = math.prod(max(1, int(count)) for count in re.findall(r"(?<!\d)(\d++),?\}", pattern))
    if len(pattern) * copies <= _MAX_UNROLLED:
        spelled = re.sub(r"\\.|\{,", lambda part: _SPELLINGS.get(part[0], part[0]), pattern)
        with suppress(SchemaError):  # it has no lookarounds and no backreferences
            schema = core_schema.str_schema(pattern=f"^(?:{spelled})")
            return SchemaValidator(schema).isinstance_python
    raise ValueError("could take too long to match; use fewer or simpler repeats")


def _backtracking(items: Any) -> tuple[float, float]:
    """About how many ways a parsed pattern has to match, and the tries that find them all."""
    ways, tries = 1.0, 0.0
    kinds = [operation.name for operation, _ in items]
    for place, (operation, argument) in enumerate(items):
        splits = _WORD_SPLITS if kinds[place + 1 : place + 3] == ["LITERAL"] * 2 else _FREE_SPLITS
        own_ways, own_tries = _item(operation.name, argument, splits)
        tries += ways * own_tries
        ways *= own_ways
    return ways, tries


def _item(kind: str, argument: Any, splits: int) -> tuple[float, float]:
    if kind == "SUBPATTERN":
        return _backtracking(argument[-1])
    if kind in ("BRANCH", "GROUPREF_EXISTS"):
        options = argument[1] if kind == "BRANCH" else filter(None, argument[1:])
        costs = [_backtracking(option) for option in options]
        return max(1, sum(ways for ways, _ in costs)), 1 + sum(tries for _, tries in costs)
    if kind in ("ASSERT", "ASSERT_NOT", "ATOMIC_GROUP"):  # nothing backtracks into these
        return 1, 1 + _backtracking(argument if kind == "ATOMIC_GROUP" else argument[1])[1]
    if not kind.endswith("_REPEAT"):
        return 1, 1
    least, most, body = argument
    ways, tries = _backtracking(body)
    if most > 1 and ways > 1:
        return math.inf, math.inf
    counts = min(most - least + 1, _FREE_SPLITS)
    ways_out = 1 if kind == "POSSESSIVE_REPEAT" else min(counts, splits) * ways
    return ways_out, (least + counts) * (1 + tries)
