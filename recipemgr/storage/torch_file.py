"""torch's own file format, written atomically and read without running code."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from recipemgr.errors import UserError
from recipemgr.utils.files import StrPath, replacing

# What training scripts save beside their weights: their arguments, paths and best scores.
_BYSTANDERS = (
    *("argparse.Namespace", "types.SimpleNamespace", "datetime.datetime"),
    *(f"pathlib{m}.{kind}Path" for m in ("", "._local") for kind in ("Posix", "Windows")),
    *(f"numpy.{m}.multiarray.{f}" for m in ("core", "_core") for f in ("scalar", "_reconstruct")),
    *("numpy.dtype", "numpy.ndarray"),
)


class _Skipped:
    """Is built in place of a bystander, so that none of its code runs."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def write(path: StrPath, contents: Mapping[str, Any]) -> None:
    with saving(path) as partial:
        with partial.open("wb") as file:
            torch.save(dict(contents), file)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
            raise UserError(
                f"{path} was not written: it could not be read back safely, as it would hold "
                f"{', '.join(sorted(unsafe))}; store tensors, numbers, strings, lists and dicts"
            )


@contextmanager
def saving(path: StrPath) -> Iterator[Path]:
    """Like ``replacing``, but its error names ``path`` and says if an earlier file is intact."""
    try:
        with replacing(path) as partial:
            yield partial
    except (OSError, RuntimeError) as error:
        # torch's writer fails a second time as it closes, which hides the first cause.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        kept = "; the earlier file is intact" if Path(path).is_file() else ""
        raise OSError(cause.errno, f"not saved: {cause.strerror}{kept}", str(path)) from error


def read(path: Path) -> Any:
    """What the file holds, on the CPU, once its checksums are verified."""
    with path.open("rb") as file:
        if file.read(2) == b"PK":  # torch writes a zip archive's checksums but never checks them
            with zipfile.ZipFile(file) as archive:
                computed = any(entry.CRC for entry in archive.infolist())
                if computed and (damaged := archive.testzip()):
                    raise zipfile.BadZipFile(f"wrong checksum of {damaged}")
        file.seek(0)
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            skipped = [(_Skipped, name) for name in (*_BYSTANDERS, *_hyperparameter_classes(path))]
            file.seek(0)
            with torch.serialization.safe_globals([*skipped]):
                return torch.load(file, map_location="cpu", weights_only=True)


def _hyperparameter_classes(path: Path) -> list[str]:
    """Lightning stores whatever a module was built from: losses, optimizers, Hydra's configs."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            pickles = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            if any(b"pytorch-lightning_version" in archive.read(name) for name in pickles):
                return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    return []
