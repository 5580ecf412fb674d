"""``recipemgr compress``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from recipemgr.cli._options import (
    ArchKey,
    AsJson,
    CacheDir,
    Columns,
    CropSize,
    Deviation,
    Factory,
    Mean,
    Pretrained,
    Quiet,
    Runtime,
    Speedup,
    Threads,
    Weights,
    architecture,
    cache_folder,
    print_json,
)
from recipemgr.errors import printable
from recipemgr.tasks import TASKS
from recipemgr.tasks.base import Source


def compress(
    name: Annotated[
        str | None,
        Argument(
            metavar="[MODEL]",
            help="A Hub id, a Transformers or sentence-transformers folder, a timm or torchvision "
            "name, or a checkpoint.",
        ),
    ] = None,
    dataset_path: Annotated[
        Path | None, Option(help="A folder of images, lines of text, CSV, TSV, JSON or Parquet.")
    ] = None,
    max_drop: Annotated[
        float | None, Option(help="The points of the score to lose at most.")
    ] = None,
    speedup: Speedup = None,
    minutes: Annotated[
        float | None, Option(help="How long it may take, which allows it to train.")
    ] = None,
    output_dir: Annotated[Path, Option(help="Where the files go.")] = Path("compressed"),
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier result.")] = False,
    task: Annotated[
        str | None, Option(metavar="NAME", help=f"{', '.join(TASKS)}. [default: the model's]")
    ] = None,
    text_column: Columns = None,
    label_column: Annotated[
        str | None, Option(metavar="NAME", help="The column of labels. [default: by its name]")
    ] = None,
    num_samples: Annotated[
        int | None, Option(help="The most samples to use. [default: 2000, or 20000 with --minutes]")
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="The inputs that a call will have.")] = 1,
    runtime: Annotated[Runtime, Option(help="Where the file will run.")] = Runtime.ENGINE,
    threads: Threads = 1,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the code that comes with the model.")
    ] = False,
    checkpoint_path: Weights = None,
    arch_key: ArchKey = None,
    model: Factory = None,
    pretrained: Pretrained = False,
    dataset: Annotated[
        str | None, Option(metavar="NAME", help="[default: the checkpoint's own data]")
    ] = None,
    val_crop_size: CropSize = None,
    val_resize_size: Annotated[
        int | None, Option(min=1, help="Short side of an image before its crop.")
    ] = None,
    rgb_mean: Mean = None,
    rgb_std: Deviation = None,
    cache_dir: CacheDir = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Make a model faster, to a goal. `predict` and recipemgr.load run the folder that it writes.

    \b
    recipemgr compress sentence-transformers/all-MiniLM-L6-v2 --dataset-path texts.txt --max-drop 1
    recipemgr compress resnet18 --dataset-path photos --speedup 3
    recipemgr compress run --max-drop 1 --minutes 15
    """
    from recipemgr.tasks.compressing import compress_to_folder
    from recipemgr.tasks.recognition import task_of, with_model

    sizes = {"val_crop_size": val_crop_size, "val_resize_size": val_resize_size}
    source = Source(
        architecture(arch_key, model),
        pretrained,
        checkpoint_path and checkpoint_path.expanduser(),
        dataset,
        dataset_path and dataset_path.expanduser(),
        preprocessing=sizes | {"rgb_mean": rgb_mean, "rgb_std": rgb_std},
        columns=text_column or (),
        label_column=label_column,
        batch_size=batch_size,
    )
    if name is not None:
        source = with_model(source, name, trust_remote_code)
    goal = {"speedup": speedup, "max_drop": max_drop, "minutes": minutes}
    result, report, was_stopped = compress_to_folder(
        task or task_of(source),
        source,
        output_dir,
        goal | {"runtime": runtime.value, "threads": threads},
        num_samples=num_samples,
        overwrite=overwrite,
        cache_dir=cache_folder(cache_dir),
        quiet=quiet,
    )
    lines = [str(result)]
    if (kept := report.get("neighbours_kept")) is not None:
        among = report["neighbours_among"]
        lines.append(f"Among {among:,} samples, it keeps {kept:.1f}% of the 10 nearest neighbours.")
    if preferred := report["goal"].get("preferred_drop"):
        lines.append(f"For the neighbours' sake it aimed at a drop of {preferred:g} at most.")
    if was_stopped:
        lines.append("The search was stopped, so this is the best result so far.")
    lines.append(f"Wrote {', '.join(report['files'])} in {output_dir}")
    print_json(report) if as_json else print(printable("\n".join(lines)))
    if was_stopped:
        raise Exit(130)
