"""The one reader of stored models: it tells the kinds of file apart, and never runs code."""

from __future__ import annotations

import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from recipemgr.errors import UserError
from recipemgr.storage import onnx_file, packing, torch_file
from recipemgr.storage.saved import CHECKPOINT_VERSION, WRAPPERS, Kind, SavedModel
from recipemgr.storage.weights import plain_key
from recipemgr.utils.files import StrPath
from recipemgr.utils.onnx_metadata import is_onnx, is_safetensors
from recipemgr.utils.version import check_version

_DESCRIPTIONS: dict[Kind, str] = {
    "checkpoint": "a checkpoint of recipemgr",
    "compact": "a compact file",
    "weights": "a plain state dict",
    "onnx": "an ONNX file",
}
_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")


def read(path: StrPath, *kinds: Kind) -> SavedModel:
    """Read a file, or a folder's ``checkpoint.pth``. If ``kinds`` are given, refuse any other."""
    path = Path(path).expanduser()
    if (path / "checkpoint.pth").is_file():
        path /= "checkpoint.pth"
    with path.open("rb") as file:
        start = file.read(9)
    expected = " or ".join(_DESCRIPTIONS[kind] for kind in kinds) or "a saved model"
    try:
        saved = _parse(path, start)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # a parser fed with damaged bytes may raise anything
        found = re.search(r"GLOBAL (\S+)", str(error))
        if found and isinstance(error, pickle.UnpicklingError):
            raise UserError(
                f"{path} holds a Python object, {found[1]}, and loading it could run code: "
                "save only the model's state_dict()"
            ) from error
        raise UserError(f"{path} is damaged, truncated, or not {expected}") from error
    if kinds and saved.kind not in kinds:
        raise UserError(f"{path} is {_DESCRIPTIONS[saved.kind]}, not {expected}")
    return saved


def _parse(path: Path, start: bytes) -> SavedModel:
    if is_safetensors(start):
        with safetensors.safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
            metadata = file.metadata() or {}
        if packing.FORMAT in metadata:
            return SavedModel(path, *packing.decode(tensors, metadata, path), "compact")
        return _plain_weights(path, dict(sorted(tensors.items())))
    if is_onnx(path, start):
        about, layers = onnx_file.read(path)
        return SavedModel(path, {}, about, "onnx", layers)

    saved = torch_file.read(path)
    if not isinstance(saved, Mapping):
        raise UserError(f"{path} holds a {type(saved).__name__}, not a checkpoint")
    if "format_version" not in saved:
        return _plain_weights(path, saved)
    check_version(path, saved["format_version"], CHECKPOINT_VERSION)
    if not isinstance(saved.get("state_dict"), Mapping):
        raise UserError(f"{path} is damaged: it has no state_dict")
    return SavedModel(path, saved["state_dict"], saved, "checkpoint")


def _plain_weights(path: Path, saved: Mapping[str, Any]) -> SavedModel:
    """A state dict that another program saved, perhaps under a key among other things."""
    found = dict(_state_dicts(saved))
    if not found:
        raise UserError(f"{path} holds neither a checkpoint nor a state dict")
    usual = next((key for key in _USUAL_KEYS if key in found), None)
    if usual is not None or len(found) == 1:
        state = next(iter(found.values())) if usual is None else found[usual]
    else:  # the model that it is loaded into will pick its own, by the prefix
        state = {f"{name}.{key}": t for name, part in found.items() for key, t in part.items()}
    state = {plain_key(key): value for key, value in state.items()}
    for prefix in WRAPPERS:
        if all(key.startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    return SavedModel(path, state)


def _state_dicts(
    saved: Mapping[Any, Any], place: str = "", depth: int = 3
) -> Iterator[tuple[str, Mapping[str, Tensor]]]:
    """Each mapping of names to tensors in ``saved``, with the dotted keys that lead to it."""
    if saved and all(isinstance(k, str) and torch.is_tensor(v) for k, v in saved.items()):
        yield place, saved
    elif depth and "param_groups" not in saved:  # an optimizer's state holds no weights
        for key, value in saved.items():
            if isinstance(value, Mapping):
                yield from _state_dicts(value, f"{place}.{key}" if place else str(key), depth - 1)
