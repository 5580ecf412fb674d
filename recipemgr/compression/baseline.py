"""Dense INT8 by ONNX Runtime's own quantizer, which is what anyone gets without this library."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from recipemgr.utils.onnx_runtime import onnxruntime

_PRODUCTS = ["MatMul", "Gemm"]


def dense_int8(source: Path, feeds: Mapping[str, Any], is_convolutional: bool, path: Path) -> None:
    """Quantize a float file in the way that runs fastest. It is for timing, so one input does."""
    onnxruntime()
    from onnxruntime import quantization

    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)  # its advice is for those who call it themselves
    try:
        if is_convolutional:
            quantize_static(source, [feeds], False, path)
        else:
            quantization.quantize_dynamic(source, path, _PRODUCTS)
    finally:
        logging.disable(silenced)


def quantize_static(
    source: Path, calibration: Sequence[Mapping[str, Any]], only_layers: bool, path: Path
) -> None:
    """Quantize with ranges from data. A transformer is fastest with ``only_layers``, a CNN not."""
    onnxruntime()
    from onnxruntime import quantization

    batches = iter(calibration)
    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder, "prepared.onnx")
        quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            path,
            SimpleNamespace(get_next=lambda: next(batches, None)),
            op_types_to_quantize=[*_PRODUCTS, "Conv"] if only_layers else None,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
