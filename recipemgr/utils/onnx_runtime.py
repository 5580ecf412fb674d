"""Importing ONNX Runtime, and opening a model in it."""

from __future__ import annotations

import functools
import os
from types import ModuleType
from typing import Any

from recipemgr.errors import require
from recipemgr.utils.files import StrPath


def onnxruntime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read on import
    return require("onnxruntime", "onnx")


def open_session(
    model: StrPath | bytes, threads: int = 1, *, shares_cores: bool = False, optimized: bool = True
) -> Any:
    """Open an ``InferenceSession`` on the CPU.

    Args:
        shares_cores: Whether its threads rest between runs.
        optimized: If not, each node runs as it is written, and no memory is kept between runs.
    """
    runtime = onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # its errors are raised too
    if not optimized:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.enable_cpu_mem_arena = False
    if shares_cores:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    source = model if isinstance(model, bytes) else os.fspath(model)
    return runtime.InferenceSession(
        source, options, ["CPUExecutionProvider"], enable_fallback=False
    )


@functools.cache
def int8_overflows() -> bool:
    """Test whether ONNX Runtime's INT8 kernels can overflow on this CPU.

    On x86 without VNNI they add two products of uint8 and int8 in 16 bits. A portable
    export, which is the default, avoids those kernels, and so does the engine.

    Returns:
        True if a product of the largest values comes out wrong.

    Raises:
        UserError: If the ``onnx`` extra is not installed.

    Example:
        >>> int8_overflows()  # doctest: +SKIP
        False
    """
    import numpy as np

    product = require("onnx.parser", "onnx").parse_model("""
        <ir_version: 8, opset_import: ["": 13]>
        product (uint8[4, 4] a, int8[4, 4] b) => (int32[4, 4] c) { c = MatMulInteger(a, b) }
    """)
    largest = {"a": np.full((4, 4), 255, np.uint8), "b": np.full((4, 4), 127, np.int8)}
    (sums,) = open_session(product.SerializeToString()).run(None, largest)
    return bool((sums != 4 * 255 * 127).any())
