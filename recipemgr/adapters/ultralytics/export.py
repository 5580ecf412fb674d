"""Exporting an Ultralytics model to ONNX, by our function or by its own ``export``."""

from __future__ import annotations

import functools
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.adapters.bridge import calling
from recipemgr.errors import UserError, warn
from recipemgr.export.failures import MismatchError
from recipemgr.export.onnx import Exported, export_onnx
from recipemgr.model.calling import copy_model, tensors_in
from recipemgr.structure.shrink import shrink
from recipemgr.utils.files import StrPath

# An attribute of the network, which tells an export to cut channels out.
SHRINKS = "has_pruned_channels"


def export_yolo(
    model: Any, path: StrPath, imgsz: int | tuple[int, int] | None = None, **options: Any
) -> Exported:
    """Write an Ultralytics model to a checked ONNX file, in INT8 where it is quantized.

    The file has the input, outputs and metadata that ``YOLO("model.onnx")`` expects. Channels
    that were pruned under ``RecipeCallback`` are cut out.

    Args:
        model: A ``YOLO``, or the network inside it. It is left unchanged.
        path: The file to write or replace.
        imgsz: The images' side, or their height and width. By default, the size it trained at.
        **options: Keywords for ``export_onnx``.

    Returns:
        The file's path and size, and the measured error.

    Raises:
        UserError: The size is unknown or no multiple of the model's stride, or the export fails.

    Example:
        >>> export_yolo(YOLO("best.pt"), "best.onnx", imgsz=320)  # doctest: +SKIP
    """
    network = model.model if hasattr(model, "add_callback") else model
    if not isinstance(network, nn.Module) or not hasattr(network, "yaml"):
        raise UserError(f"expected a YOLO with PyTorch weights, not a {type(network).__name__}")
    network = _for_inference(network)
    return _export_checked(network, example_for(network, _sides(network, imgsz)), path, options)


def _export_checked(network: Any, images: Tensor, path: StrPath, options: Any) -> Exported:
    if getattr(network, SHRINKS, False):
        network = shrink(network, images)
    try:
        return _export(network, images, path, options)
    except MismatchError:
        if not getattr(network, "end2end", False):
            raise
        network.end2end = False
        if network.end2end:  # fusing has taken the other branch away
            raise
    exported = _export(network, images, path, options)
    warn(
        "the head's own choice of boxes differs in ONNX Runtime, as it does among equal scores, "
        f"so {path} has the branch that needs non-maximum suppression"
    )
    return exported


def _sides(network: Any, imgsz: Any) -> tuple[int, int]:
    """The height and width that ``imgsz`` stands for."""
    size = dict(getattr(network, "args", {})).get("imgsz") if imgsz is None else imgsz
    if size is None:
        raise UserError("the model does not say what size its images have: pass imgsz=")
    sides, stride = size if isinstance(size, (list, tuple)) else [size], int(network.stride.max())
    if len(sides) not in (1, 2) or not all(isinstance(side, Integral) for side in sides):
        raise UserError(f"imgsz must be one whole number or two, not {size!r:.80}")
    if any(side <= 0 or side % stride for side in sides):
        raise UserError(
            f"imgsz must be a positive multiple of the model's stride, {stride}, not {size}"
        )
    return int(sides[0]), int(sides[-1])


def _export(network: Any, images: Tensor, path: StrPath, options: dict[str, Any]) -> Exported:
    batch, channels, *sides = images.shape
    about = {"imgsz": sides, "channels": channels, "batch": batch}
    about |= {"stride": int(network.stride.max()), "head": type(network.model[-1]).__name__}
    for key in ("task", "names", "end2end", "kpt_shape", "kpt_names"):
        if hasattr(network, key):
            about[key] = getattr(network, key)
    metadata = {key: str(value) for key, value in about.items()} | (options.get("metadata") or {})
    with torch.no_grad():
        outputs = [f"output{index}" for index, _ in enumerate(tensors_in(network(images)))]
    defaults = {"input_names": ["images"], "output_names": outputs, "dynamic_batch": False}
    options = {**defaults, **options, "metadata": metadata}
    return export_onnx(network, images, path, **options)


def _for_inference(network: nn.Module) -> Any:
    """A copy whose head returns its predictions alone, without what the loss needs."""
    twin = copy_model(network, "exporting").cpu().float().eval()
    for module in twin.modules():
        if isinstance(getattr(module, "export", None), bool):
            vars(module).update(export=True, format="onnx")
    return twin


def example_for(network: Any, sides: tuple[int, int], batch: int = 1) -> Tensor:
    """Make images of noise, the same on every call."""
    shape = (batch, network.yaml.get("channels", 3), *sides)
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def unfused(network: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """Stand in for ``fuse``, which would move batch norms from under their quantizers.

    Ultralytics' exporter calls it too, and is then made to write ONNX files our way. Saved
    checkpoints refer to it by name.
    """
    exporter = calling("Exporter")
    if exporter is not None and exporter.args.format == "onnx":
        if exporter.args.nms or exporter.args.quantize not in (None, 8):
            raise UserError("a model that a recipe has quantized exports without nms= or quantize=")
        # The copy is made now, before the exporter replaces the forward of some layers.
        exporter.export_onnx = functools.partial(
            _export_as_asked, exporter, _for_inference(network)
        )
    return network


def _export_as_asked(exporter: Any, network: Any) -> str:
    """Write the file that Ultralytics' own ``export`` was asked for, in INT8."""
    args, head = exporter.args, network.model[-1]
    for name in ("dynamic", "max_det", "agnostic_nms"):
        if hasattr(theirs := exporter.model.model[-1], name):
            setattr(head, name, getattr(theirs, name))
    # Ultralytics' description and its argument `data` hold the path of the data.
    exporter.metadata["args"].pop("data", None)
    metadata = {key: str(value) for key, value in exporter.metadata.items()}
    del metadata["description"], metadata["end2end"]
    options: dict[str, Any] = {"metadata": metadata, "dynamic_batch": bool(args.dynamic)}
    options |= {"opset": args.opset} if args.opset else {}
    options |= {"dynamic_axes": {"images": [2, 3]}} if args.dynamic else {}
    images = example_for(network, exporter.imgsz, args.batch)
    return str(_export_checked(network, images, exporter.file.with_suffix(".onnx"), options).path)
