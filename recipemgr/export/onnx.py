"""Export to ONNX. No file is written until ONNX Runtime has agreed with PyTorch on it."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError, require, warn
from recipemgr.export import runtime, signature
from recipemgr.export.check import TOLERANCE, Checker
from recipemgr.export.markers import Markers, mark
from recipemgr.export.signature import DynamicAxes, FlatModel
from recipemgr.model.calling import copy_model
from recipemgr.model.names import unwrap
from recipemgr.model.ranks import is_sharded
from recipemgr.model.torch_compat import drop_compiled_call
from recipemgr.quantization import is_quantized
from recipemgr.utils.files import StrPath, replacing
from recipemgr.utils.onnx_runtime import onnxruntime
from recipemgr.utils.text import few

if TYPE_CHECKING:
    from recipemgr.export.int8.overflow import Guard

__all__ = ["Exported", "export_onnx"]

_OPSETS = range(13, 24)  # 13 is the first with per-channel scales


@dataclass(frozen=True)
class Exported:
    """What ``export_onnx`` wrote, and how well the file agrees with the model.

    Attributes:
        path: The ONNX file.
        size: Its size in bytes, with that of the weights' own file if it has one.
        quantized: Whether it holds quantized weights or activations.
        error: The largest relative L2 distance of the graph's results from PyTorch's, of any
            output at any size that was tried.
        tolerance: The largest error that was allowed.

    Example:
        >>> export_onnx(model, images, "model.onnx").error < 1e-3  # doctest: +SKIP
        True
    """

    path: Path
    size: int
    quantized: bool
    error: float
    tolerance: float


def export_onnx(
    model: nn.Module,
    example_input: Any,
    path: StrPath,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    dynamic_batch: bool = True,
    opset: int = 18,
    convert_qat: bool = True,
    portable: bool | None = None,
    metadata: Mapping[str, str] | None = None,
) -> Exported:
    """Write a model to an ONNX file, in INT8 where it is quantized, and check the file.

    Before anything is written, the export is run in ONNX Runtime and compared with PyTorch,
    output by output and at several sizes of each dynamic axis. Needs the ``onnx`` extra.

    Args:
        model: The model. A float32 copy of it is exported in eval mode.
        example_input: An input to trace the model on. A tuple is spread as arguments, a mapping
            gives keywords, and a list of images is one argument.
        path: The file to write or replace. Weights of more than 2 GiB go beside it, in a file
            whose name ends in ``.data``.
        input_names: A name for each input tensor. By default they follow the arguments.
        output_names: A name for each output tensor. By default they follow the output's keys.
        dynamic_axes: The axes that may vary besides the batch, by the name of an input or
            output: a list of axes, or a mapping from axes to their names. By default they are
            the token axes of a text model.
        dynamic_batch: Whether the first axis may vary. If it cannot, it is fixed with a warning.
        opset: The ONNX opset, from 13 to 23.
        convert_qat: Whether quantized weights are stored as integers. If not, they are stored
            as floats, which the graph quantizes.
        portable: Whether to rule out INT8 overflow on x86 CPUs without VNNI, which costs speed.
            By default the file tests the CPU when it is loaded, and is protected only if need be.
        metadata: Text to store in the file, by key.

    Returns:
        The file's path and size, and the measured error.

    Raises:
        UserError: If the model is sharded, if neither of torch's exporters can trace it, or if
            ONNX Runtime's outputs differ from PyTorch's.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())
        >>> export_onnx(model, torch.randn(1, 3, 32, 32), "model.onnx").quantized  # doctest: +SKIP
        False
    """
    onnxruntime()
    require("onnxscript", "onnx")
    from recipemgr.export.exporters import Attempts
    from recipemgr.export.int8.lowering import LoweringOptions

    path = Path(path).expanduser()
    _refuse_early(model, path, opset, metadata or {})
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        tempfile.TemporaryDirectory() as folder,
    ):
        flat = FlatModel(_float32_copy(model), example_input, input_names).eval()
        marks = mark(flat.model)
        outputs = flat.outputs(output_names)
        _refuse_nan(outputs)
        axes = signature.named_axes(flat.example | outputs, dynamic_axes or {})
        checker, guard = Checker(flat, marks, list(outputs)), _guard(portable, marks)
        empty = [name for name, output in outputs.items() if not output.numel()]
        options, name = LoweringOptions(convert_qat, guard), path.resolve().name
        attempts = Attempts(checker, options, opset, metadata or {}, Path(folder), name, empty)
        run = attempts.run_with_tokens if dynamic_axes is None else attempts.run
        checked = run(axes, dynamic_batch)
        quantized = is_quantized(flat)
        if quantized and (guard != "none" or not runtime.int8_overflows()):
            checker.kernels(checked.path)
        _warn_of_shortfalls(marks, empty, checked.float_layers)
        size = _deliver(checked.path, path.resolve())
    return Exported(path, size, quantized, checked.error, TOLERANCE)


def _guard(portable: bool | None, marks: Markers) -> Guard:
    if marks.tensorrt:
        if portable:
            warn("portable=True has no effect on a model for TensorRT, which takes no uint8")
        return "none"
    if portable is None:
        return "where needed"
    return "all" if portable else "none"


def _warn_of_shortfalls(marks: Markers, empty: Sequence[str], float_layers: Sequence[str]) -> None:
    if marks.uncalibrated:
        warn(
            f"{few(list(marks.uncalibrated))} will stay in float, as in PyTorch, because a "
            "quantizer that has never seen data has no range: train a step, or calibrate with "
            "manager.apply(model, calibration_dataloader=loader)"
        )
    if float_layers:
        warn(
            f"ONNX Runtime will compute {few(float_layers)} in float. It has no integer kernel for "
            "activations with a range per channel, for convolutions with a range per token or "
            "scales per group, for transposed ones with groups or dilation, or for a layer whose "
            "own code changes its weight or its input before the product"
        )
    suits_tensorrt = all(r.symmetric and r.is_plain for r in marks.roundings)
    if marks.tensorrt and (not suits_tensorrt or any(w.zero.any() for w in marks.weights)):
        warn("TensorRT takes only symmetric, static ranges: use `scheme: tensorrt` throughout")
    if empty:  # only the newer exporter gets here, and its graph holds for any number of results
        warn(f"example_input leaves {few(empty)} empty, so the check says little: use real data")


def _deliver(checked: Path, path: Path) -> int:
    """Move the checked file into place, after its weights' file if it has one. Returns the size."""
    size = 0
    for file in sorted(checked.parent.iterdir(), reverse=True):
        size += file.stat().st_size
        with replacing(path.with_name(file.name)) as partial:
            shutil.move(file, partial)
    return size


def _refuse_early(model: nn.Module, path: Path, opset: int, metadata: Mapping[str, str]) -> None:
    if any(map(is_sharded, unwrap(model).parameters())):
        raise UserError("a sharded model cannot be exported: load its weights into a whole one")
    if path.is_dir():
        raise UserError(f"{path} is a folder: name the file, such as {path / 'model.onnx'}")
    if opset not in _OPSETS:
        raise UserError(f"the ONNX opset must be from {_OPSETS[0]} to {_OPSETS[-1]}, not {opset}")
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise UserError(f"metadata must map text to text, not {key!r} to {value!r:.80}")


def _refuse_nan(outputs: Mapping[str, Tensor]) -> None:
    for name, output in outputs.items():
        if output.isnan().any():
            raise UserError(f"the model's {name!r} holds NaN, so no export could be checked")


def _float32_copy(model: nn.Module) -> nn.Module:
    twin = copy_model(unwrap(model), "exporting")
    for module in list(twin.modules()):
        drop_compiled_call(module)
        module._modules.update({name: unwrap(child) for name, child in module.named_children()})
    twin.zero_grad()
    return twin.cpu().float()
