"""What the INT8 benchmarks share: our default quantization, and ONNX Runtime's two quantizers."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType

from torch import Tensor, nn

from recipemgr import ScheduledModifierManager
from recipemgr.utils.onnx_runtime import onnxruntime

Inputs = Tensor | Mapping[str, Tensor]


def quantized(model: nn.Module, batches: Iterable[object], recipe: str = "int8") -> nn.Module:
    model = copy.deepcopy(model)
    ScheduledModifierManager.from_yaml(recipe).apply(model, calibration_dataloader=batches)
    return model


def by_name(inputs: Inputs) -> Mapping[str, Tensor]:
    """The inputs under the names that ``export_onnx`` gives them."""
    return {"input": inputs} if isinstance(inputs, Tensor) else inputs


def quantize_static(source: Path, target: Path, batches: Iterable[Inputs]) -> None:
    """With our default formats: uint8 activations, and a scale for each channel of a weight."""
    tools = _quantization_tools()
    feeds = ({name: value.numpy() for name, value in by_name(batch).items()} for batch in batches)

    class Reader(tools.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(feeds, None)

    unsigned = tools.QuantType.QUInt8
    tools.quantize_static(source, target, Reader(), per_channel=True, activation_type=unsigned)


def quantize_dynamic(source: Path, target: Path) -> None:
    """Matrix products only, as its integer convolutions are slower than float ones."""
    _quantization_tools().quantize_dynamic(source, target, ["MatMul", "Gemm"], per_channel=True)


def _quantization_tools() -> ModuleType:
    onnxruntime()  # which turns its telemetry off
    from onnxruntime import quantization

    logging.disable(logging.WARNING)
    return quantization
