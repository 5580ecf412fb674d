"""How far the rounding in each quantized module moves the model's outputs."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from recipemgr.model.calibration import Calibration
from recipemgr.model.outputs import Metric
from recipemgr.model.sensitivity import PASSES, gradients_of, random_mixes
from recipemgr.quantization.control import rounding_by
from recipemgr.quantization.forward import Quantizer
from recipemgr.quantization.install import quantizers
from recipemgr.quantization.rounding import Rounding


class _Gated(Rounding):
    """Adds each rounding error times a gate of zero, whose gradient is then the error's effect."""

    def __init__(self, gates: Mapping[Quantizer, Tensor]) -> None:
        self._gates = gates

    def weight(self, quantizer: Quantizer, path: str, weight: Tensor) -> Tensor:
        return self._gated(quantizer, weight, super().weight(quantizer, path, weight.detach()))

    def activation(self, quantizer: Quantizer, name: str, values: Tensor) -> Tensor:
        return self._gated(quantizer, values, super().activation(quantizer, name, values.detach()))

    def _gated(self, quantizer: Quantizer, exact: Tensor, rounded: Tensor) -> Tensor:
        return exact + self._gates[quantizer] * (rounded - exact.detach()).nan_to_num(0, 0, 0)


def rounding_sensitivities(
    calibration: Calibration, metrics: Mapping[str, Metric], passes: int = PASSES
) -> dict[str, float]:
    """Estimate, by module, the distance that rounding its weight and activations causes."""
    named = dict(quantizers(calibration.model))
    gates = {quantizer: torch.zeros((), requires_grad=True) for quantizer in named.values()}
    with rounding_by(calibration.model, _Gated(gates)):
        mixes = random_mixes(calibration, metrics, passes)
        effects = [torch.stack(gradients_of(mix, list(gates.values()))) for mix in mixes]
    return dict(zip(named, torch.stack(effects).square().mean(0).tolist(), strict=True))
