"""Changing an attribute of another library's object for a while."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def setting(name: str, value: Any, *holders: Any) -> Iterator[None]:
    """Give each holder that is not None this attribute, until the block ends."""
    tables = [vars(holder) for holder in holders if holder is not None]
    before = [{name: table[name]} if name in table else {} for table in tables]
    try:
        for table in tables:
            table[name] = value
        yield
    finally:
        for table, own in zip(tables, before, strict=True):
            del table[name]
            table.update(own)
