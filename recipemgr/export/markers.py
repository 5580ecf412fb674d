"""Quantizers that, while a model is traced, only mark the places where they would round."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.layers import output_axis
from recipemgr.quantization import rounding
from recipemgr.quantization.coverage import Use
from recipemgr.quantization.forward import Quantizer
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


@dataclass
class _Marker(rounding.Rounding):
    """Marks while tracing, and rounds otherwise. ``indices`` omits uncalibrated activations."""

    name: str
    indices: dict[str, int]
    marks: Markers

    def weight(self, quantizer: Quantizer, path: str, weight: Tensor) -> Tensor:
        if not torch.compiler.is_exporting():
            return super().weight(quantizer, path, weight)
        return _mark(WEIGHT, weight, self.indices[path])

    def activation(self, quantizer: Quantizer, name: str, values: Tensor) -> Tensor:
        if quantizer.format_of(name).dynamic:
            return super().activation(quantizer, name, values)
        if name not in self.indices:
            raise UserError(
                f"the quantizer at {name} of {self.name or 'the model'} has never seen data, so "
                "it has no range: train a step, or calibrate with "
                "manager.apply(model, calibration_dataloader=loader)"
            )
        if torch.compiler.is_exporting():
            return _mark(ACTIVATION, values, self.indices[name])
        rounded = super().activation(quantizer, name, values)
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
        for place, (form, axis, points) in quantizer.activations().items():
            if points is not None:
                scale, zero = tuple(points.scale.tolist()), tuple(points.zero.int().tolist())
                static = Rounding(scale, zero, form.bits, form.symmetric, axis)
                indices[place] = roundings.setdefault(static, len(roundings))
        for path in setup.plan.weights:
            indices[path] = len(marks.weights)
            marks.weights.append(_weight(f"{name}.{path}".lstrip("."), Use(quantizer, setup, path)))
        quantizer.rounding = _Marker(name, indices, marks)
    marks.roundings = list(roundings)
    return marks


def _weight(name: str, use: Use) -> Weight:
    points = use.grid_of(use.weight)
    codes = (points.steps(use.weight.detach()) + points.zero).to(torch.int8).contiguous()
    scale, zero = points.scale.flatten(), points.zero.flatten().to(torch.int8)
    return Weight(name, codes, scale, zero, output_axis(use.holder), use.format.bits)
