"""``recipemgr compress``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from recipemgr.cli._options import (
    ArchKey,
    CacheDir,
    CropSize,
    Factory,
    Pretrained,
    Quiet,
    Runtime,
    Speedup,
    Threads,
    Weights,
    architecture,
    cache_folder,
)
from recipemgr.errors import printable
from recipemgr.tasks.base import NUM_SAMPLES, Source


def compress(
    speedup: Speedup = None,
    max_drop: Annotated[
        float | None,
        Option(help="The points of top-1, or without labels of agreement, to lose at most."),
    ] = None,
    checkpoint_path: Weights = None,
    arch_key: ArchKey = None,
    model: Factory = None,
    pretrained: Pretrained = False,
    dataset: Annotated[
        str | None, Option(metavar="NAME", help="[default: the checkpoint's own data]")
    ] = None,
    dataset_path: Annotated[
        Path | None, Option(help="Class folders, or a folder of images without labels.")
    ] = None,
    num_samples: Annotated[int, Option(help="The images to calibrate on.")] = NUM_SAMPLES,
    val_crop_size: CropSize = None,
    val_resize_size: Annotated[
        int | None, Option(min=1, help="Short side of an image before its crop.")
    ] = None,
    runtime: Annotated[Runtime, Option(help="Where the file will run.")] = Runtime.ENGINE,
    threads: Threads = 1,
    output_dir: Annotated[Path, Option(help="Where the files go.")] = Path("compressed"),
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier result.")] = False,
    cache_dir: CacheDir = None,
    quiet: Quiet = False,
) -> None:
    """Make a classifier faster, to a goal and without training.

    It writes a recipe, a checkpoint, an ONNX file, a report and a plot.

    \b
    recipemgr compress --checkpoint-path run --max-drop 1
    recipemgr compress --arch-key resnet18 --pretrained --dataset-path photos --speedup 3
    """
    from recipemgr.tasks.compressing import FILES, compress_to_folder

    source = Source(
        architecture(arch_key, model),
        pretrained,
        checkpoint_path and checkpoint_path.expanduser(),
        dataset,
        dataset_path and dataset_path.expanduser(),
        num_samples,
        {"val_crop_size": val_crop_size, "val_resize_size": val_resize_size},
    )
    result = compress_to_folder(
        "image-classification",
        source,
        output_dir,
        {"speedup": speedup, "max_drop": max_drop, "runtime": runtime.value, "threads": threads},
        overwrite=overwrite,
        cache_dir=cache_folder(cache_dir),
        quiet=quiet,
    )
    written = ", ".join(name for name in FILES if (output_dir.expanduser() / name).exists())
    print(printable(f"{result}\nWrote {written} in {output_dir}"))
