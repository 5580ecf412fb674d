"""Small pieces of wording that messages and tables share."""

from __future__ import annotations

from collections.abc import Sequence

from recipemgr.errors import printable


def one_line(text: str) -> str:
    """``text`` with its line breaks and control characters escaped."""
    return printable(text).replace("\n", "\\n")


def abridged(items: Sequence[str], most: int = 3, separator: str = ", ") -> str:
    """The first ``most`` items, joined, and how many are left out: ``a; b; c; and 2 more``."""
    shown = separator.join(items[:most])
    if len(items) <= most:
        return shown
    return f"{shown}{' ' if separator == ', ' else separator}and {len(items) - most} more"


def few(names: Sequence[str], most: int = 3) -> str:
    """``a, b, c and 2 more``, with very long names cut short."""
    return abridged([name if len(name) <= 60 else f"{name[:57]}..." for name in names], most)


def counted(number: int, noun: str) -> str:
    """``1 layer`` or ``1,200 layers``."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
