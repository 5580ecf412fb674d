"""Quantizers that, while a model is traced, only mark the places where they would round."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.layers import output_axis
from recipemgr.quantization import grid, layers
from recipemgr.quantization.control import has_seen_data
from recipemgr.quantization.coverage import Use
from recipemgr.quantization.forward import Quantizer, Setup, range_key
from recipemgr.quantization.install import quantizers

DOMAIN = "recipemgr"
ACTIVATION, WEIGHT = "Activation", "Weight"


@dataclass(frozen=True)
class Rounding:
    """An activation's scale and zero point. Equal ones share a node in the graph."""

    scale: tuple[float, ...]
    zero: tuple[int, ...]
    bits: int
    symmetric: bool
    axis: int | None


@dataclass(frozen=True)
class Weight:
    """The values ``(codes - zero) * scale``, with one scale in all or one along ``axis``."""

    name: str
    codes: Tensor
    scale: Tensor
    zero: Tensor
    axis: int
    bits: int


@dataclass
class Markers:
    """What the ``index`` of each mark stands for."""

    roundings: list[Rounding] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    # By rounding: the share of the example's values that exceed half of the greatest.
    large_share: dict[int, float] = field(default_factory=dict)


class _Marker(Quantizer):
    """Marks while tracing, and rounds otherwise. ``indices`` omits uncalibrated activations."""

    name: str
    indices: dict[str, int]
    marks: Markers

    def weight(self, setup: Setup, path: str) -> Tensor:
        if not torch.compiler.is_exporting():
            return super().weight(setup, path)
        return _mark(WEIGHT, getattr(*layers.holder_of(self.module, path)), self.indices[path])

    def activation(self, setup: Setup, name: str, values: Tensor) -> Tensor:
        if name not in self.indices:
            raise UserError(
                f"the quantizer at {name} of {self.name or 'the model'} has never seen data, so "
                "it has no range: train a step, or calibrate with "
                "manager.apply(model, calibration_dataloader=loader)"
            )
        if torch.compiler.is_exporting():
            return _mark(ACTIVATION, values, self.indices[name])
        rounded = super().activation(setup, name, values)
        if rounded.numel():
            share = (rounded >= rounded.max() / 2).count_nonzero() / rounded.numel()
            self.marks.large_share[self.indices[name]] = float(share)
        return rounded


def _mark(kind: str, values: Tensor, index: int) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{kind}", [values], {"index": index}, dtype=values.dtype, shape=values.shape
    )


def mark(model: nn.Module) -> Markers:
    """Turn the quantizers of ``model``, which must be a copy, into markers."""
    marks = Markers()
    roundings: dict[Rounding, int] = {}
    for name, quantizer in quantizers(model):
        if (setup := quantizer.active) is None:
            continue
        indices = {}
        for place, site in setup.plan.sites.items():
            if has_seen_data(observed := quantizer.buffer(range_key(place, site))):
                points, form = grid.activation_grid(observed, site.format, 0, 1), site.format
                scale, zero = tuple(points.scale.tolist()), tuple(points.zero.int().tolist())
                rounding = Rounding(scale, zero, form.bits, form.symmetric, site.axis)
                indices[place] = roundings.setdefault(rounding, len(roundings))
        for path in setup.plan.weights:
            indices[path] = len(marks.weights)
            marks.weights.append(_weight(f"{name}.{path}".lstrip("."), Use(quantizer, setup, path)))
        quantizer.__class__ = _Marker
        vars(quantizer).update(name=name, indices=indices, marks=marks)
    marks.roundings = list(roundings)
    return marks


def _weight(name: str, use: Use) -> Weight:
    points = use.grid_of(use.weight)
    codes = (points.steps(use.weight.detach()) + points.zero).to(torch.int8).contiguous()
    scale, zero = points.scale.flatten(), points.zero.flatten().to(torch.int8)
    return Weight(name, codes, scale, zero, output_axis(use.holder), use.format.bits)
