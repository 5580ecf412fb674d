"""``recipemgr compress``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from recipemgr.cli._options import (
    SAMPLES,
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
from recipemgr.errors import printable, require


def compress(
    speedup: Speedup = None,
    max_drop: Annotated[
        float | None, Option(help="The points of top-1 that it may lose; gives the fastest such.")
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
    num_samples: Annotated[
        int, Option(min=2, max=512, help="The images to calibrate on.")
    ] = SAMPLES,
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
    recipemgr compress --checkpoint-path run --speedup 3
    recipemgr compress --arch-key resnet18 --pretrained --dataset-path photos --max-drop 1
    """
    require("torchvision", "vision")
    from recipemgr.adapters.torchvision.compressing import FILES, compress_classifier
    from recipemgr.adapters.torchvision.subject import Source
    from recipemgr.search.compress import check_goal

    check_goal(speedup, max_drop)
    sizes = {"val_crop_size": val_crop_size, "val_resize_size": val_resize_size}
    name, folder = architecture(arch_key, model), output_dir.expanduser()
    result = compress_classifier(
        Source(name, pretrained, checkpoint_path, dataset, dataset_path, num_samples, sizes),
        folder,
        overwrite,
        speedup=speedup,
        max_drop=max_drop,
        runtime=runtime.value,
        threads=threads,
        cache_dir=cache_folder(cache_dir),
        quiet=quiet,
    )
    written = ", ".join(name for name in FILES if (folder / name).exists())
    print(printable(f"{result}\nWrote {written} in {folder}"))
