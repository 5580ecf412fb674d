"""What happens to a tensor at a quantizer. Calibration and export put their own in its place."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from recipemgr.quantization import grid
from recipemgr.quantization.policy import Format

if TYPE_CHECKING:
    from recipemgr.quantization.forward import Quantizer


class Activation(NamedTuple):
    """How a site rounds now. A dynamic one has no grid, and a per-channel one has an axis."""

    format: Format
    axis: int | None
    grid: grid.Grid | None


class Rounding:
    """Fake quantization. Every weight and activation that is quantized passes through here."""

    def weight(self, quantizer: Quantizer, path: str, weight: Tensor) -> Tensor:
        setup = quantizer.setup
        points = quantizer.weight_grid(setup, path, weight)
        clamps = path in setup.plan.pinned or not setup.plan.weights[path].symmetric
        return grid.round_weight(weight, points, clamps)

    def activation(self, quantizer: Quantizer, name: str, values: Tensor) -> Tensor:
        site, form = quantizer.setup.plan.sites[name], quantizer.format_of(name)
        if form.dynamic:
            return grid.round_dynamically(values, form, quantizer.balance(quantizer.setup))
        quantizer.observe(name, values)
        observed = quantizer.range_of(name).to(values.device)
        points = grid.activation_grid(observed, form, site.axis, values.dim())
        is_set = observed[2, 0] > 0
        # On a CPU, reading the flag saves a pass over the values and waits for nothing.
        if observed.is_cpu and not grid.is_tracing():
            return grid.round_activation(values, points) if is_set else values
        return torch.where(is_set, grid.round_activation(values, points), values)
