"""Dense INT8, the yardstick: ONNX Runtime and OpenVINO, each with its own quantizer.

    files = quantized_by_peers("float.onnx", calibration_feeds, folder)
    runners = open_peers(files, threads=1)      # by name, a function from feeds to outputs
    name = fastest(runners, some_feeds)

OpenVINO and NNCF come with the ``peers`` extra. Their telemetry is off.
"""

from __future__ import annotations

import logging
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import onnx

from recipemgr.compression.baseline import quantize_static
from recipemgr.utils.onnx_runtime import onnxruntime, open_session
from recipemgr.utils.openvino import Feeds, Runner, open_in_openvino, openvino

STATIC, DYNAMIC, OPENVINO = "ONNX Runtime, static", "ONNX Runtime, dynamic", "OpenVINO"
_PRODUCTS = ["MatMul", "Gemm"]


def quantized_by_peers(
    float_file: Path, calibration: Sequence[Feeds], folder: Path, only_timed: bool = False
) -> dict[str, Path]:
    """Quantize a float ONNX file with each peer's quantizer, and return the files by peer.

    Files that are already in ``folder`` are kept. If they are ``only_timed``, NNCF skips its
    correction of the biases, which takes long and changes no speed.
    """
    float_file, folder = Path(float_file), Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    operators = [node.op_type for node in onnx.load(float_file).graph.node]
    has_products = operators.count("MatMul") > 4  # more than a head
    makers: dict[str, tuple[str, Callable[[Path], None]]] = {
        STATIC: ("static.onnx", partial(quantize_static, float_file, calibration, has_products)),
        DYNAMIC: ("dynamic.onnx", partial(_dynamic, float_file)),
        OPENVINO: ("openvino.xml", partial(_nncf, float_file, calibration, operators, only_timed)),
    }
    if not has_products:  # its convolutions would be slower than in float
        del makers[DYNAMIC]
    for name, make in makers.values():
        if not (folder / name).exists():
            make(folder / name)
    return {peer: folder / name for peer, (name, _) in makers.items()}


def _dynamic(source: Path, path: Path) -> None:
    onnxruntime()
    from onnxruntime import quantization

    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder, "prepared.onnx")
        quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
        quantization.quantize_dynamic(prepared, path, _PRODUCTS, per_channel=True)


def _nncf(
    source: Path,
    calibration: Sequence[Feeds],
    operators: Sequence[str],
    only_timed: bool,
    path: Path,
) -> None:
    runtime = openvino()
    import nncf

    nncf.set_log_level(logging.ERROR)
    is_transformer = "Softmax" in operators and "LayerNormalization" in operators
    quantized = nncf.quantize(
        runtime.Core().read_model(source),
        nncf.Dataset([dict(feeds) for feeds in calibration]),
        subset_size=len(calibration),
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(disable_bias_correction=only_timed),
    )
    runtime.save_model(quantized, path, compress_to_fp16=False)


def open_peers(
    files: Mapping[str, Path], threads: int = 1, like: Feeds | None = None
) -> dict[str, Runner]:
    """Open each peer's file. OpenVINO is compiled for the shapes of ``like``, if that is given."""
    return {
        peer: open_in_openvino(path, threads, like)
        if peer == OPENVINO
        else partial(open_session(path, threads, shares_cores=True).run, None)
        for peer, path in files.items()
    }


def fastest(runners: Mapping[str, Runner], stream: Sequence[Feeds], rounds: int = 3) -> str:
    """Name the runner that gets through the stream of inputs soonest, at its best round."""

    def seconds(name: str) -> float:
        start = time.perf_counter()
        for feeds in stream:
            runners[name](feeds)
        return time.perf_counter() - start

    return min((seconds(name), name) for _ in range(rounds) for name in runners)[1]
