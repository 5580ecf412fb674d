"""The compact format: tensors without their zeros, and as integers where they are quantized.

A plain tensor is stored under its key, and the parts of a packed one under ``KEY:PART``.
The metadata holds the shapes, the model's structure and a checksum.
"""

from __future__ import annotations

import json
import math
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recipemgr.errors import UserError
from recipemgr.model.layers import output_axis
from recipemgr.quantization import grid
from recipemgr.quantization.coverage import Use
from recipemgr.utils.version import check_version

Parts = dict[str, Tensor]

FORMAT, _VERSION = "recipemgr.compact", 1


def metadata_for(tensors: Parts, about: Mapping[str, Any]) -> dict[str, str]:
    text = json.dumps(about, separators=(",", ":"))
    return {FORMAT: str(_VERSION), "model": text, "checksum": _checksum(tensors, text)}


def decode(tensors: Parts, metadata: Mapping[str, str], path: Path) -> tuple[Parts, dict[str, Any]]:
    """The state dict that a compact file's tensors stand for, and what its metadata says."""
    check_version(path, metadata[FORMAT], _VERSION)
    if metadata.get("checksum") != _checksum(tensors, metadata.get("model", "")):
        raise UserError(f"{path} is damaged: its checksum is wrong")
    about = json.loads(metadata["model"])
    parts: dict[str, Parts] = defaultdict(dict)
    for name, tensor in tensors.items():
        key, _, part = name.rpartition(":")
        key, part = (key, part) if key in about["shapes"] else (name, "values")
        parts[key][part] = tensor
    state = {key: unpack(own, about["shapes"].get(key, ())) for key, own in parts.items()}
    return state | {alias: state[key] for alias, key in about["aliases"].items()}, about


def _checksum(tensors: Mapping[str, Tensor], text: str) -> str:
    total = zlib.crc32(text.encode())
    for key in sorted(tensors):
        total = zlib.crc32(key.encode(), total)
        total = zlib.crc32(tensors[key].reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def pack(tensor: Tensor, uses: Sequence[Use] = ()) -> Parts:
    """The parts to store. ``uses`` are the tensor's quantizers, if it is never read in float."""
    parts = (_as_integers(tensor, uses) if uses else None) or {"values": tensor.detach()}
    parts = {name: part.cpu().contiguous() for name, part in parts.items()}
    values = parts["values"]
    kept = values != 0
    if values.dim() > 1 and not kept.all():
        bits = zlib.compress(np.packbits(kept.numpy()).tobytes())
        if len(bits) < int((~kept).sum()) * values.element_size():
            positions = torch.frombuffer(bytearray(bits), dtype=torch.uint8)
            parts |= {"values": values[kept], "positions": positions}
    return parts


def unpack(parts: Mapping[str, Tensor], shape: Sequence[int]) -> Tensor:
    values = parts["values"]
    if "positions" in parts:
        bits = np.frombuffer(zlib.decompress(parts["positions"].numpy().tobytes()), np.uint8)
        kept = torch.from_numpy(np.unpackbits(bits, count=math.prod(shape))).bool().view(*shape)
        values = values.new_zeros(tuple(shape)).masked_scatter_(kept, values)
    if "scale" not in parts:
        return values
    weight = values * parts["scale"]
    if "ends" in parts:
        weight = weight.clamp(*parts["ends"]).contiguous()
        weight.view(-1)[parts["ends_at"]] = parts["ends"].flatten(1)
    return weight


def _as_integers(weight: Tensor, uses: Sequence[Use]) -> Parts | None:
    """The weight as integers and a scale, or None if quantizing it again would change it."""
    weight = weight.detach()
    points = uses[0].grid_of(weight)
    steps = points.steps(weight.float())
    # Without the zero point, zeros stay zero, but asymmetric values may then need 9 bits.
    fits = steps.min() >= -128 and steps.max() <= 127
    parts = {"values": steps.to(torch.int8 if fits else torch.int16), "scale": points.scale}

    def rounded(values: Tensor, use: Use) -> Tensor:
        return grid.round_weight(values, use.grid_of(values))

    def is_faithful(attempt: Parts) -> bool:
        unpacked = unpack(attempt, weight.shape).to(weight.dtype)
        return all(torch.equal(rounded(unpacked, use), rounded(weight, use)) for use in uses)

    if is_faithful(parts):
        return parts
    parts |= _ends(weight.float(), output_axis(uses[0].holder))
    return parts if is_faithful(parts) else None


def _ends(weight: Tensor, axis: int) -> Parts:
    """Each channel's exact minimum and maximum, from which its scale is computed again."""
    places = torch.arange(weight.numel(), device=weight.device).view(weight.shape)
    rows, places = (t.movedim(axis, 0).flatten(1) for t in (weight, places))
    picked = torch.stack((rows.argmin(1), rows.argmax(1)), 1)
    ends = torch.stack(grid.extremes(weight, axis))
    return {"ends": ends, "ends_at": places.gather(1, picked).T}
