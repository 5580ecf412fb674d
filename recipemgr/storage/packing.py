"""One tensor as the parts that a compact file stores, and back."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from recipemgr.model.layers import output_axis
from recipemgr.quantization import grid
from recipemgr.quantization.coverage import Use

Parts = dict[str, Tensor]


def pack(tensor: Tensor, uses: Sequence[Use] = ()) -> Parts:
    """``uses`` are all the ways in which the model reads it, if it always rounds it first."""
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
    """None unless the unpacked weight rounds to the same bits, in every use."""
    weight = weight.detach()
    points = uses[0].grid_of(weight)
    steps = points.steps(weight.float())
    # Steps, unlike codes, are zero where the weight is. An asymmetric grid's may need 9 bits.
    fits = steps.min() >= -128 and steps.max() <= 127
    parts = {"values": steps.to(torch.int8 if fits else torch.int16), "scale": points.scale}

    def rounded(values: Tensor, use: Use) -> Tensor:
        return grid.round_weight(values, use.grid_of(values), use.format)

    def is_faithful(attempt: Parts) -> bool:
        unpacked = unpack(attempt, weight.shape).to(weight.dtype)
        return all(torch.equal(rounded(unpacked, use), rounded(weight, use)) for use in uses)

    if is_faithful(parts):
        return parts
    parts |= _ends(weight.float(), output_axis(uses[0].holder))
    return parts if is_faithful(parts) else None


def _ends(weight: Tensor, axis: int) -> Parts:
    """Each channel's least and greatest weight, exactly: a grid is computed from them."""
    places = torch.arange(weight.numel(), device=weight.device).view(weight.shape)
    rows, places = (t.movedim(axis, 0).flatten(1) for t in (weight, places))
    picked = torch.stack((rows.argmin(1), rows.argmax(1)), 1)
    ends = torch.stack(grid.extremes(weight, axis))
    return {"ends": ends, "ends_at": places.gather(1, picked).T}
