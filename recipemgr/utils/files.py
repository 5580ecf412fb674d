"""Writing a file so that a crash or a full disk never damages the one it replaces."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

StrPath = str | os.PathLike[str]


def cache_folder() -> Path:
    """Name the folder for what recipemgr can make again, such as timings and compiled kernels."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "recipemgr"
    return Path(os.environ.get("RECIPEMGR_CACHE") or usual).expanduser()


def is_absolute(value: object) -> bool:
    """Tell whether a value is an absolute path, which no file that is shared may hold."""
    return isinstance(value, (str, Path)) and Path(value).is_absolute()


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path, which becomes ``path`` only if the block completes."""
    final = Path(path).expanduser().resolve()
    final.parent.mkdir(parents=True, exist_ok=True)
    partial = final.with_name(f".{final.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(final)
    finally:
        partial.unlink(missing_ok=True)
