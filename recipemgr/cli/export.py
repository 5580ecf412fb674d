"""``recipemgr export``."""

from __future__ import annotations

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

from typer import Argument, Option

from recipemgr.cli._options import Deviation, Factory, Mean, architecture
from recipemgr.errors import UserError, printable, require, warn
from recipemgr.tasks.images.flags import Interpolation

if TYPE_CHECKING:
    from recipemgr.tasks.images.deploy import ExportOptions, ExportResult


class Format(enum.StrEnum):
    ONNX = "onnx"
    COMPACT = "compact"


_SUFFIXES = {Format.ONNX: ".onnx", Format.COMPACT: ".safetensors"}
_FASTER = 1.05  # less of a gain counts as none


def export(
    checkpoint: Annotated[
        Path | None, Argument(help="A checkpoint, a run's folder or a Transformers folder.")
    ] = None,
    format: Annotated[Format | None, Option(help="[default: by --output, else onnx]")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="The file to write.")] = None,
    save_dir: Annotated[
        Path | None, Option(help="A folder for model.onnx. [default: the checkpoint's]")
    ] = None,
    dataset: Annotated[str | None, Option(help="A dataset's name, to measure top-1 on.")] = None,
    dataset_path: Annotated[
        Path | None,
        Option(help="Class folders, or a Transformers model's inputs."),
    ] = None,
    one_shot: Annotated[str | None, Option(help="A recipe to apply first, untrained.")] = None,
    recipe_args: Annotated[str | None, Option(help="Its variables: a=1,b=2 or JSON.")] = None,
    shrink: Annotated[bool, Option("--shrink", help="Cut out the pruned channels.")] = False,
    arch_key: Annotated[str | None, Option(help="Needed for a plain state dict.")] = None,
    model: Factory = None,
    labels_to_class_mapping: Annotated[
        Path | None, Option(help="A JSON file of class names, to keep in the export.")
    ] = None,
    onnx_opset: Annotated[int | None, Option(help="From 13. [default: 18]")] = None,
    convert_qat: Annotated[
        bool | None, Option(help="Store weights as integers, or as floats that the graph rounds.")
    ] = None,
    portable: Annotated[
        bool | None, Option(help="INT8 that suits x86 without VNNI. [default: right on any]")
    ] = None,
    interpolation: Annotated[str | None, Option(help="[default: the checkpoint's]")] = None,
    img_resize_size: Annotated[int | None, Option(min=1, help="[default: the same]")] = None,
    img_crop_size: Annotated[int | None, Option(min=1, help="[default: the same]")] = None,
    rgb_mean: Mean = None,
    rgb_std: Deviation = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a file of the default name.")
    ] = False,
    checkpoint_path: Annotated[Path | None, Option(hidden=True)] = None,
    num_samples: Annotated[int, Option(hidden=True)] = -1,
) -> None:
    """Write a checked ONNX file or a compact one, and measure it.

    \b
    recipemgr export run/checkpoint.pth --dataset digits
    recipemgr export run --format compact
    recipemgr export dense.pth --one-shot one-shot --dataset-path photos -o int8.onnx
    """
    source = checkpoint or checkpoint_path
    if source is None or (checkpoint and checkpoint_path):
        raise UserError("give one checkpoint: recipemgr export CHECKPOINT")
    if dataset and dataset_path:
        raise UserError("give --dataset or --dataset-path, not both")
    if recipe_args and not one_shot:
        raise UserError("--recipe-args sets the variables of the recipe in --one-shot")
    if interpolation not in (None, *get_args(Interpolation)):
        raise UserError(f"--interpolation must be one of {', '.join(get_args(Interpolation))}")
    format, file = _destination(source.expanduser(), format, output, save_dir)
    is_named = output is not None and file == output.expanduser()
    given = {"opset": onnx_opset, "convert_qat": convert_qat, "portable": portable}
    onnx_options = {name: value for name, value in given.items() if value is not None}
    if onnx_options and format is Format.COMPACT:
        raise UserError("--onnx-opset, --convert-qat and --portable do not apply to a compact file")
    if num_samples > 0:
        warn("--num-samples: DeepSparse's sample folders are not written")

    if (source.expanduser() / "config.json").is_file() and not (arch_key or model):
        from recipemgr.tasks.exporting import export_to_folder

        for_images = (dataset, one_shot, shrink, labels_to_class_mapping, interpolation)
        if any((*for_images, img_resize_size, img_crop_size, rgb_mean, rgb_std)) or (
            file.name != "model.onnx"
        ):
            raise UserError(
                "a Transformers model is exported as it is, to model.onnx in a folder: give "
                "only --output FOLDER, --dataset-path and the flags for ONNX"
            )
        folder = file.parent if output or save_dir else file.parent / "exported"
        data = dataset_path and dataset_path.expanduser()
        report = export_to_folder(source.expanduser(), data, folder, overwrite, onnx_options)
        kind = "quantized" if report.quantized else "float"
        print(printable(f"Wrote {folder}: {report.sparsity:.1%} sparsity, {kind}"))
        return

    require("torchvision", "vision")
    from recipemgr.tasks.images.deploy import ExportOptions, deploy

    sizes = {"val_resize_size": img_resize_size, "val_crop_size": img_crop_size}
    options = ExportOptions(
        checkpoint=source,
        output=file,
        keeps_output=not (is_named or overwrite),
        compact=format is Format.COMPACT,
        arch_key=architecture(arch_key, model),
        data=dataset or dataset_path,
        preprocessing={
            "interpolation": interpolation,
            "rgb_mean": rgb_mean,
            "rgb_std": rgb_std,
            **sizes,
        },
        class_mapping=labels_to_class_mapping,
        one_shot=one_shot,
        recipe_args=recipe_args,
        shrink=shrink,
        onnx_options=onnx_options,
    )
    try:
        result = deploy(options)
    except UserError as error:
        if error.setting == "val_resize_size":  # this command has SparseML's other name for it
            error.setting = "img_resize_size"
        raise
    print(printable("\n".join(_summary(options, result))))


def _destination(
    source: Path, format: Format | None, output: Path | None, folder: Path | None
) -> tuple[Format, Path]:
    if output and folder:
        raise UserError("give --output or --save-dir, not both")
    if output and (output.is_dir() or not output.suffix):
        output, folder = None, output
    implied = next((f for f in Format if output and output.suffix == _SUFFIXES[f]), None)
    if format and implied and format is not implied:
        raise UserError(f"--format {format} does not go with the name {output}")
    format = format or implied or Format.ONNX
    folder = folder or (source if source.is_dir() else source.parent)
    return format, (output or folder / f"model{_SUFFIXES[format]}").expanduser()


def _summary(options: ExportOptions, done: ExportResult) -> list[str]:
    widths = sorted({layer.bits for layer in done.report.layers if layer.bits})
    stored = ", ".join(f"INT{bits}" for bits in widths) or "float"
    lines = [
        f"Wrote {options.output}: {done.report.sparsity:.1%} sparsity, {stored}",
        f"size: {_bytes(done.size)}, {done.size / done.float_size:.1%} of the dense float weights",
    ]
    dense, deployed, engine = done.latencies
    baseline = "PyTorch" if options.compact else "ONNX Runtime"
    runtime = "PyTorch, which simulates integers" if options.compact and widths else baseline
    lines.append(f"latency of the dense float model in {baseline}: {1000 * dense:.3f} ms an image")
    for where, seconds in ((runtime, deployed), ("the sparse engine", engine)):
        if seconds is not None:
            speed = f"{1000 * seconds:.3f} ms, {dense / seconds:.2f} times as fast"
            lines.append(f"latency of this file in {where}: {speed}")
    if done.accuracy is not None:
        before, after, agreement = done.accuracy
        lines.append(
            f"accuracy: top-1 {before:.2f}% before the export, and top-1 {after:.2f}% after. "
            f"They agree on {agreement:.2f}% of the images."
        )
    if done.error is not None:
        lines.append(
            f"check: the graph differs from PyTorch by a relative error of {done.error:.2g}"
        )
    if not options.compact and dense < _FASTER * min(deployed, engine or deployed):
        lines.append("For a file that is faster, let recipemgr compress choose the recipe.")
    return lines


def _bytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
