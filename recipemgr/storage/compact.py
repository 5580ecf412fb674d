"""A safetensors file that stores no zeros, and integers where the model is quantized.

A plain tensor is stored under its key, and the parts of a packed one under ``KEY:PART``.
The metadata holds the shapes, the model's structure and a checksum.
"""

from __future__ import annotations

import json
import zlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from recipemgr import quantization
from recipemgr.errors import UserError
from recipemgr.model.names import unwrap
from recipemgr.model.ranks import is_sharded
from recipemgr.quantization.coverage import always_rounded
from recipemgr.storage.checkpoint import Checkpoint, plain_key
from recipemgr.storage.packing import Parts, pack, unpack
from recipemgr.structure.shapes import shrunk_layout
from recipemgr.utils.files import StrPath, replacing

__all__ = ["load_compact", "save_compact"]

Model = TypeVar("Model", bound=nn.Module)

_FORMAT, _VERSION = "recipemgr.compact", 1
_OWN_KEYS = ("shapes", "bits", "aliases", "channels_last", "layout", "quantization")
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def save_compact(model: nn.Module, path: StrPath, **extra: Any) -> None:
    """Write the weights and structure of ``model``. ``extra`` is any JSON to keep beside them."""
    if not isinstance(model, nn.Module):
        raise UserError(f"save_compact takes the model, then a path, not a {type(model).__name__}")
    if taken := sorted(extra.keys() & _OWN_KEYS):
        raise UserError(f"a compact file has its own {taken[0]!r}: give that value another name")
    tensors, about = _packed(unwrap(model))
    try:
        text = json.dumps(about | extra, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise UserError(f"{path} was not written: its extras must be JSON: {error}") from error
    metadata = {_FORMAT: str(_VERSION), "model": text, "checksum": _checksum(tensors, text)}
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, metadata))


def load_compact(model: Model, path: StrPath) -> Model:
    """Make a freshly built ``model`` the saved one, and return it. A misfit changes nothing."""
    if not isinstance(model, nn.Module):
        raise UserError(f"load_compact takes the model, then a path, not a {type(model).__name__}")
    saved = read_compact(path)
    saved.restore(model)
    # Convolutions sum in an order that depends on the layout of their weights.
    for name, param in unwrap(model).named_parameters():
        if plain_key(name) in saved.saved["channels_last"]:
            param.data = param.data.contiguous(memory_format=_CHANNELS_LAST[param.dim()])
    return model


def _packed(model: nn.Module) -> tuple[Parts, dict[str, Any]]:
    quantized, uses = quantization.is_quantized(model), always_rounded(model)
    tensors: Parts = {}
    shapes, bits, aliases, channels_last = {}, {}, {}, []
    first_keys: dict[int, str] = {}
    state = {plain_key(key): value for key, value in model.state_dict(keep_vars=True).items()}
    for key, tensor in state.items():
        if not isinstance(tensor, Tensor) or is_sharded(tensor) or tensor.is_meta:
            raise UserError(f"a compact file holds whole tensors, and {key} is not one")
        if quantization.is_quantizer_key(key) and not quantized:
            continue
        if first_keys.setdefault(id(tensor), key) != key:
            aliases[key] = first_keys[id(tensor)]
            continue
        parts = pack(tensor, uses.get(tensor, ()))
        if len(parts) == 1:
            tensors[key] = parts["values"].clone()  # safetensors refuses views of one buffer
        else:
            tensors |= {f"{key}:{name}": part for name, part in parts.items()}
            shapes[key] = list(tensor.shape)
        if tensor in uses:
            bits[key] = uses[tensor][0].format.bits
        if tensor.dim() in _CHANNELS_LAST and tensor.stride(1) == 1 < tensor.stride(-1):
            channels_last.append(key)
    described = quantization.describe(model) if quantized else None
    values = (shapes, bits, aliases, channels_last, shrunk_layout(model), described)
    return tensors, dict(zip(_OWN_KEYS, values, strict=True))


def _checksum(tensors: Mapping[str, Tensor], text: str) -> str:
    total = zlib.crc32(text.encode())
    for key in sorted(tensors):
        total = zlib.crc32(key.encode(), total)
        total = zlib.crc32(tensors[key].reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def is_compact(path: StrPath) -> bool:
    """Whether the file's header says so. The rest may be damaged."""
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        size, first = int.from_bytes(file.read(8), "little"), file.read(1)
        return first == b"{" and f'"{_FORMAT}":'.encode() in file.read(min(size, 2**27))


def read_compact(path: StrPath) -> Checkpoint:
    """The file as a checkpoint of weights and structure, with the extras that it was given."""
    path = Path(path).expanduser()
    tensors, metadata = _opened(path)
    if _FORMAT not in metadata:
        raise UserError(f"{path} is a safetensors file, but save_compact did not write it")
    if metadata[_FORMAT] != str(_VERSION):
        raise UserError(
            f"{path} has compact format version {metadata[_FORMAT]}, but this recipemgr reads "
            f"up to {_VERSION}: upgrade it"
        )
    if metadata.get("checksum") != _checksum(tensors, metadata.get("model", "")):
        raise UserError(f"{path} is damaged: its checksum is wrong")
    about = json.loads(metadata["model"])
    parts: dict[str, Parts] = defaultdict(dict)
    for name, tensor in tensors.items():
        key, _, part = name.rpartition(":")
        key, part = (key, part) if key in about["shapes"] else (name, "values")
        parts[key][part] = tensor
    state = {key: unpack(own, about["shapes"].get(key, ())) for key, own in parts.items()}
    return Checkpoint(path, state | {k: state[v] for k, v in about["aliases"].items()}, about)


def _opened(path: Path) -> tuple[Parts, dict[str, str]]:
    with path.open("rb") as file:
        start = file.read(9)
    if len(start) == 9 and start[8:] != b"{":
        raise UserError(f"{path} is not a compact file: save_compact writes safetensors")
    try:
        with safetensors.safe_open(path, "pt") as opened:
            return {
                key: opened.get_tensor(key) for key in opened.offset_keys()
            }, opened.metadata() or {}
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is truncated or damaged: {error}") from error
