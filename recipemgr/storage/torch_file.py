"""Reading and writing torch's files with care: whole or not at all, and never running code."""

from __future__ import annotations

import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from recipemgr.errors import UserError
from recipemgr.utils.files import StrPath, replacing


def write(path: StrPath, contents: Mapping[str, Any]) -> None:
    try:
        with replacing(path) as partial:
            with partial.open("wb") as file:
                torch.save(dict(contents), file)
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
                raise UserError(
                    f"{path} was not written: it could not be read back safely, as it would hold "
                    f"{', '.join(sorted(unsafe))}; store tensors, numbers, strings, lists and dicts"
                )
    except (OSError, RuntimeError) as error:
        # torch's writer fails a second time as it closes, which hides the first cause.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise unwritten(path, cause) from error


def unwritten(path: StrPath, cause: OSError) -> OSError:
    kept = "; the earlier file is intact" if Path(path).is_file() else ""
    return OSError(cause.errno, f"not saved: {cause.strerror}{kept}", str(path))


def read(path: Path) -> Any:
    """What a torch or safetensors file holds, on the CPU."""
    with path.open("rb") as file:
        start = file.read(16)
    try:
        if start[8:9] == b"{":
            with safetensors.safe_open(path, "pt") as tensors:
                return {key: tensors.get_tensor(key) for key in tensors.keys()}  # noqa: SIM118
        if start.startswith(b"PK"):
            _verify_checksums(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # a parser fed with damaged bytes may raise anything
        found = re.search(r"GLOBAL (\S+)", str(error))
        if found and isinstance(error, pickle.UnpicklingError):
            raise UserError(
                f"{path} holds a Python object, {found[1]}, and loading it could run code: "
                "save only the model's state_dict()"
            ) from error
        raise UserError(f"{path} is damaged, cut short, or not a checkpoint") from error


def _verify_checksums(path: Path) -> None:
    """torch writes them and never looks at them, so a flipped bit would load as a weight."""
    with zipfile.ZipFile(path) as archive:
        computed = any(entry.CRC for entry in archive.infolist())
        if computed and (damaged := archive.testzip()):
            raise zipfile.BadZipFile(f"wrong checksum of {damaged}")
