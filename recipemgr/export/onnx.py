"""Export to ONNX. No file is written until ONNX Runtime has agreed with PyTorch on it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError, require, warn
from recipemgr.export import runtime, signature
from recipemgr.export.check import check
from recipemgr.export.markers import mark
from recipemgr.export.signature import BATCH, DynamicAxes, FlatModel
from recipemgr.model.calling import copy_model
from recipemgr.model.names import unwrap
from recipemgr.model.ranks import is_sharded
from recipemgr.model.torch_compat import drop_compiled_call
from recipemgr.quantization import is_quantized
from recipemgr.utils.files import StrPath, replacing

if TYPE_CHECKING:
    from recipemgr.export.overflow import Guard

__all__ = ["Exported", "export_onnx"]

_OPSETS = range(13, 24)  # 13 is the first with per-channel scales
_LARGEST_FILE = 2**31  # of a protocol buffer


@dataclass(frozen=True)
class Exported:
    """What ``export_onnx`` wrote, and how well the file agrees with the model.

    Attributes:
        path: The ONNX file.
        size: Its size in bytes.
        quantized: Whether it holds quantized weights or activations.
        error: The relative L2 distance of ONNX Runtime's output from PyTorch's, for the output
            that came nearest to its tolerance.
        tolerance: The largest error that was allowed for that output.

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

    The export is run in ONNX Runtime and compared with PyTorch before anything is written.
    Needs the ``onnx`` extra.

    Args:
        model: The model. A float32 copy of it is exported in eval mode.
        example_input: An input to trace the model on. A tuple is spread as arguments, a mapping
            gives keywords, and a list of images is one argument.
        path: The file to write or replace.
        input_names: A name for each input tensor. By default they follow the arguments.
        output_names: A name for each output tensor. By default they follow the output's keys.
        dynamic_axes: The axes that may vary besides the batch, by the name of an input or
            output: a list of axes, or a mapping from axes to their names.
        dynamic_batch: Whether the first axis may vary.
        opset: The ONNX opset, from 13 to 23.
        convert_qat: Whether quantized weights are stored as integers. If not, they are stored
            as floats, which the graph quantizes.
        portable: Whether to rule out INT8 overflow on x86 CPUs without VNNI, which costs speed
            on CPUs with it. By default, layers at risk are protected if this CPU lacks VNNI.
        metadata: Text to store in the file, by key.

    Returns:
        The file's path and size, and the measured error.

    Raises:
        UserError: If the model cannot be traced, has an observer that never saw data, is sharded
            or exceeds 2 GiB, or if ONNX Runtime's outputs differ from PyTorch's.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())
        >>> export_onnx(model, torch.randn(1, 3, 32, 32), "model.onnx").quantized  # doctest: +SKIP
        False
    """
    runtime.onnxruntime()
    require("onnxscript", "onnx")
    from recipemgr.export import graph, qdq

    path = Path(path).expanduser()
    _refuse_early(model, path, opset)
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
        flat = FlatModel(_float32_copy(model), example_input, input_names).eval()
        marks = mark(flat.model)
        outputs = dict(zip(flat.output_names(output_names), flat.run(flat.example), strict=True))
        _refuse_nan(outputs)
        axes = signature.named_axes(flat.example | outputs, dynamic_axes or {})
        batches = [flat.example]
        if dynamic_batch and _takes(flat, longer := signature.with_one_more(flat.example)):
            batches.append(longer)
            for name in signature.batched(longer):
                axes[name].setdefault(0, BATCH)
        # Tracing a batch of one would fix the batch size at one.
        traced = graph.traced(flat, batches[-1], axes, opset)
        storage = qdq.Storage(convert_qat, _guard(portable))
        proto = graph.finished(traced, marks, axes, storage, opset)
        for key, value in (metadata or {}).items():
            proto.metadata_props.add(key=key, value=value)
        if proto.ByteSize() >= _LARGEST_FILE:
            raise UserError("an ONNX file holds at most 2 GiB, and this model needs more")
        contents = proto.SerializeToString()
        agreement = check(flat, contents, batches, list(outputs))
    with replacing(path) as partial:
        partial.write_bytes(contents)
    return Exported(path, len(contents), is_quantized(flat), *agreement[:2])


def _guard(portable: bool | None) -> Guard:
    if portable is None and runtime.int8_overflows():
        return "likely"
    return "all" if portable else "none"


def _refuse_early(model: nn.Module, path: Path, opset: int) -> None:
    if any(map(is_sharded, unwrap(model).parameters())):
        raise UserError("a sharded model cannot be exported: load its weights into a whole one")
    if path.is_dir():
        raise UserError(f"{path} is a folder: name the file, such as {path / 'model.onnx'}")
    if opset not in _OPSETS:
        raise UserError(f"the ONNX opset must be from {_OPSETS[0]} to {_OPSETS[-1]}, not {opset}")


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


def _takes(flat: FlatModel, inputs: Mapping[str, Tensor]) -> bool:
    try:
        flat.run(inputs)
    except Exception as error:  # whatever the model makes of a shape that it does not expect
        warn(f"the batch size is fixed, because the model fails on another: {error}")
        return False
    return True
