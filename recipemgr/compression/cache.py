"""Keeping what was measured of a model, for its next goal."""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from recipemgr.errors import warn
from recipemgr.model.repeats import digest
from recipemgr.utils.files import StrPath, replacing

T = TypeVar("T")

# Raise it whenever a measurement would come out otherwise, as with a new kernel or estimate.
FORMAT = 2
_PREFIX = "measurements-"
_MOST_KEPT = 64
_in_memory: weakref.WeakKeyDictionary[nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()


class Cache:
    """The measurements of one model, its data and its machine, which ``subject`` must describe.

    They are one JSON file in ``folder``, where the oldest files are removed. Without a folder
    they last as long as ``model``. A file that is damaged, or of another format, counts as empty.
    """

    def __init__(self, folder: StrPath | None, model: nn.Module, subject: Any) -> None:
        name = f"{_PREFIX}{digest(subject)}.json"
        self._path = None if folder is None else Path(folder).expanduser() / name
        if self._path is None:
            self._values: dict[str, Any] = _in_memory.setdefault(model, {}).setdefault(name, {})
        else:
            self._values = _read(self._path)

    def value(self, key: str, measure: Callable[[], T]) -> T:
        """Return what ``measure`` gave for ``key`` before, or gives now. It must be JSON."""
        if key not in self._values:
            self._values[key] = json.loads(json.dumps(measure()))
            try:
                if self._path is not None:
                    _write(self._path, self._values)
            except OSError as error:
                warn(f"the measurements cannot be kept in {self._path}: {error.strerror}")
                self._path = None
        found: T = self._values[key]
        return found


def _read(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["format"] == FORMAT and stored["checksum"] == digest(stored["values"]):
            return dict(stored["values"])
    return {}


def _write(path: Path, values: dict[str, Any]) -> None:
    stored = {"format": FORMAT, "checksum": digest(values), "values": values}
    with replacing(path) as partial:
        partial.write_text(json.dumps(stored), encoding="utf-8")
    with suppress(FileNotFoundError):  # another search is removing them too
        files = path.parent.glob(f"{_PREFIX}{'[0-9a-f]' * 32}.json")
        for old in sorted(files, key=lambda file: -file.stat().st_mtime)[_MOST_KEPT:]:
            old.unlink()
