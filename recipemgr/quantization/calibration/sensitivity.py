"""How far the rounding in each quantized module moves the model's outputs."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from recipemgr.model.calibration import Calibration
from recipemgr.model.outputs import Metric
from recipemgr.model.sensitivity import PASSES, gradients_of, random_mixes
from recipemgr.quantization.control import rounding_by
from recipemgr.quantization.forward import Quantizer
from recipemgr.quantization.install import quantizers
from recipemgr.quantization.rounding import Rounding


class _Gated(Rounding):
    """Adds each rounding error times a gate of zero, whose gradient is then the error's effect.

    The errors of two rows, tokens or channels are independent, so each has its own gate. The sum of
    their squared effects varies far less from pass to pass than the square of their sum.
    """

    def __init__(self) -> None:
        self.gates: dict[Tensor, Quantizer] = {}

    def weight(self, quantizer: Quantizer, path: str, weight: Tensor) -> Tensor:
        return self._gated(quantizer, weight, super().weight(quantizer, path, weight.detach()))

    def activation(self, quantizer: Quantizer, name: str, values: Tensor) -> Tensor:
        return self._gated(quantizer, values, super().activation(quantizer, name, values.detach()))

    def _gated(self, quantizer: Quantizer, exact: Tensor, rounded: Tensor) -> Tensor:
        apart = exact.shape[: min(max(exact.dim() - 1, 0), 2)]
        gate = exact.new_zeros([*apart, *[1] * (exact.dim() - len(apart))], requires_grad=True)
        self.gates[gate] = quantizer
        return exact + gate * (rounded - exact.detach()).nan_to_num(0, 0, 0)


def rounding_sensitivities(
    calibration: Calibration, metrics: Mapping[str, Metric], passes: int = PASSES
) -> dict[str, float]:
    """Estimate, by module, the distance that rounding its weight and activations causes."""
    named = dict(quantizers(calibration.model))
    sums = dict.fromkeys(named.values(), 0.0)
    with rounding_by(calibration.model, gated := _Gated()):
        for mix in random_mixes(calibration, metrics, passes):
            gates, gated.gates = gated.gates, {}
            effects = gradients_of(mix, list(gates)) if gates else []
            for quantizer, effect in zip(gates.values(), effects, strict=True):
                sums[quantizer] += float(effect.float().square().sum())
    return {name: sums[quantizer] / passes for name, quantizer in named.items()}
