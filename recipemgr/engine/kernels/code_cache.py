"""Machine code kept on disk, so that a kernel is compiled once and not in every process.

An entry is an object file behind a checksum. One that is damaged, or that another process is still
writing, fails the checksum and is compiled again. So no lock is needed, and a cache that cannot be
read or written only costs time.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import llvmlite

from recipemgr.utils.files import cache_folder

_KEPT_VERSIONS = 16  # of the engine, as several environments may share one cache
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cached(key: bytes, compile_it: Callable[[], bytes]) -> bytes:
    """Return the code that is stored under ``key``, or else compile it and store it."""
    path = None
    with contextlib.suppress(OSError, RuntimeError):  # the latter if there is no home folder
        path = _own_folder(cache_folder()) / hashlib.sha256(key).hexdigest()
        entry = path.read_bytes()
        checksum, code = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum == hashlib.sha256(key + code).digest():
            return code
    code = compile_it()
    if path:
        with contextlib.suppress(OSError):
            path.write_bytes(hashlib.sha256(key + code).digest() + code)
    return code


@functools.cache
def _own_folder(cache: Path) -> Path:
    """Make the folder for this version of the engine, and remove those of the oldest versions."""
    versions = cache / "kernels"
    versions.mkdir(0o700, parents=True, exist_ok=True)
    status = versions.stat()
    if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
        raise PermissionError(f"others can put code in {versions}")
    own = versions / _version()
    own.mkdir(exist_ok=True)
    os.utime(own)
    for old in sorted(versions.iterdir(), key=os.path.getmtime)[:-_KEPT_VERSIONS]:
        shutil.rmtree(old, ignore_errors=True)
    return own


@functools.cache
def _version() -> str:
    """Hash all that decides a kernel's code besides its key: the engine's source, and LLVM."""
    digest = hashlib.sha256(llvmlite.__version__.encode())
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    if not sources:
        raise FileNotFoundError("the engine is installed without its source")
    for source in sources:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


# An upgrade may replace the files while this process, which has the old code, has yet to compile.
with contextlib.suppress(OSError):
    _version()
