"""Recognizing ONNX files, and the metadata that recipemgr writes into them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from recipemgr.errors import UserError
from recipemgr.utils.version import check_version

ABOUT = "recipemgr"  # of the model: the command line's JSON
BITS = "recipemgr.bits"  # of an initializer: the width of its integers
ZEROS = "recipemgr.zeros"  # of an initializer with zero points: how many of its weights are zero

_VERSION = 2
_UNSTATED = {"version": 1, "task": "image-classification"}  # release 0.1.0 wrote neither


def is_onnx(path: Path, start: bytes) -> bool:
    """Tell ONNX by a file's name or its first nine bytes. The byte 8 opens ONNX's IR version."""
    return not is_safetensors(start) and (start[:1] == b"\x08" or path.suffix.lower() == ".onnx")


def is_safetensors(start: bytes) -> bool:
    """Recognize the length of a JSON header, which may begin with an 8 too, and then the header."""
    return start[8:] == b"{"


def about_entry(task: str, about: Mapping[str, Any]) -> dict[str, str]:
    """Make the metadata that tells ``recipemgr.load`` how to use a file."""
    return {ABOUT: json.dumps({"version": _VERSION, "task": task, **about})}


def read_about(metadata: Mapping[str, str], file: object) -> dict[str, Any]:
    """Parse what ``about_entry`` made. A file that the commands did not write has nothing."""
    if ABOUT not in metadata:
        return {}
    try:
        about = {**_UNSTATED, **json.loads(metadata[ABOUT])}
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is damaged: its metadata is not a JSON object") from error
    check_version(file, about["version"], _VERSION)
    return about
