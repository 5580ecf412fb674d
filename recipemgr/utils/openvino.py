"""Opening a model in OpenVINO, which recipemgr only compares itself with."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from recipemgr.errors import require
from recipemgr.utils.files import StrPath

Feeds = Mapping[str, Any]
Runner = Callable[[Feeds], list[Any]]


def openvino() -> ModuleType:
    """Import OpenVINO without its telemetry, which would report the import itself."""
    # OpenVINO and NNCF both use a stub that sends nothing if this package cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return require("openvino", "peers")


def open_in_openvino(path: StrPath, threads: int = 1, like: Feeds | None = None) -> Runner:
    """Compile an ONNX or OpenVINO file for latency on the CPU, and return a function that runs it.

    If inputs are given as ``like``, it is compiled for their shapes alone, which is faster.
    """
    core = openvino().Core()
    model = core.read_model(os.fspath(path))
    if like:
        model.reshape({name: list(array.shape) for name, array in like.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # it takes turns with other runtimes on the same cores
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feeds: list(request.infer(dict(feeds), share_inputs=True).to_tuple())
