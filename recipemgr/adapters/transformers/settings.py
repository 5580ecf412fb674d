"""Changing a setting of another library for a while."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers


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


@contextmanager
def quietly() -> Iterator[None]:
    """Keep Transformers from reporting the quantizers and the removed layers as faults."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
