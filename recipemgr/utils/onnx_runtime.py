"""Importing ONNX Runtime, and opening a model in it."""

from __future__ import annotations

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
    """An ``InferenceSession`` on the CPU. If it ``shares_cores``, its threads rest between runs."""
    runtime = onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # its errors are raised too
    if not optimized:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
    if shares_cores:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    source = model if isinstance(model, bytes) else os.fspath(model)
    return runtime.InferenceSession(
        source, options, ["CPUExecutionProvider"], enable_fallback=False
    )
