"""``recipemgr init``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from recipemgr.cli._options import (
    ArchKey,
    AsJson,
    CacheDir,
    CropSize,
    Factory,
    NumClasses,
    Pretrained,
    Quiet,
    Runtime,
    Speedup,
    Threads,
    Weights,
    architecture,
    build_named_model,
    cache_folder,
    flag_name,
    print_json,
)
from recipemgr.errors import UserError, printable, require
from recipemgr.tasks.base import NUM_SAMPLES, Source
from recipemgr.utils.files import replacing
from recipemgr.utils.progress import Reporter

_USUAL_SPARSITY, _MOST_SPARSITY = 0.9, 0.999


def init(
    arch_key: ArchKey = None,
    model: Factory = None,
    num_classes: NumClasses = None,
    sparsity: Annotated[
        float | None,
        Option(help=f"Of all prunable weights together. [default: {_USUAL_SPARSITY}]"),
    ] = None,
    speedup: Speedup = None,
    epochs: Annotated[int, Option(min=1, max=10**6, help="The length of the run.")] = 30,
    quantize: Annotated[bool, Option("--quantize", help="End with INT8 training.")] = False,
    output: Annotated[
        Path | None, Option(dir_okay=False, help="A .yaml file; else it is printed.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace --output.")] = False,
    checkpoint_path: Weights = None,
    pretrained: Pretrained = False,
    dataset: Annotated[
        str | None, Option(metavar="NAME", help="Measure each layer's sensitivity on it.")
    ] = None,
    dataset_path: Annotated[Path | None, Option(help="The same, on class folders.")] = None,
    num_samples: Annotated[
        int | None, Option(min=2, help=f"The images to measure on. [default: {NUM_SAMPLES}]")
    ] = None,
    val_crop_size: CropSize = None,
    runtime: Annotated[Runtime | None, Option(help="For --speedup. [default: engine]")] = None,
    threads: Threads = 1,
    cache_dir: CacheDir = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Write a training recipe for a model, for a sparsity or for a speed-up on this machine.

    With weights and a dataset, each layer is pruned by how little that changes the outputs.
    """
    has_data = dataset is not None or dataset_path is not None
    output = output and output.expanduser()
    _check_output(output, force)
    timing = {"runtime": runtime, "threads": threads > 1, "cache_dir": cache_dir}
    _check_goal(sparsity, speedup, timing)
    trained = pretrained or checkpoint_path is not None
    if has_data and speedup is None and not (trained or model):
        raise UserError("measuring needs trained weights: give --checkpoint-path or --pretrained")
    if num_samples and not has_data:
        raise UserError("--num-samples needs --dataset or --dataset-path")
    if num_classes and has_data:
        raise UserError("the data has its classes: leave out --num-classes")
    if val_crop_size and not (has_data or speedup):
        raise UserError("--val-crop-size needs --speedup, --dataset or --dataset-path")

    from recipemgr.compression import gradual

    batches: list[Any] = []
    if trained or has_data or speedup:
        require("torchvision", "vision")
        from recipemgr.tasks.images.loading import for_training

        source = Source(
            architecture(arch_key, model),
            pretrained,
            checkpoint_path,
            dataset,
            dataset_path,
            num_samples or NUM_SAMPLES,
            {"val_crop_size": val_crop_size},
        )
        classifier, batches = for_training(source, num_classes)
        network = classifier.model
    elif (named := build_named_model(arch_key, model, num_classes)) is not None:
        network = named
    else:
        raise UserError("name the model: give --arch-key, --model or --checkpoint-path")

    training, reporter = gradual.Training(epochs, quantize, trained), Reporter(quiet)
    if speedup is None:
        goal, measured_on = sparsity or _USUAL_SPARSITY, batches if has_data else None
        draft = gradual.for_sparsity(network, goal, measured_on, training, reporter)
    else:
        place: dict[str, Any] = {
            "runtime": (runtime or Runtime.ENGINE).value,
            "threads": threads,
            "cache_dir": cache_folder(cache_dir),
        }
        draft = gradual.for_speedup(network, speedup, batches, training, reporter, **place)

    if output:
        with replacing(output) as partial:
            partial.write_text(draft.recipe, encoding="utf-8")
    if as_json:
        print_json(draft._asdict())
    else:
        print(printable(f"Wrote {output}" if output else draft.recipe.rstrip()))


def _check_output(output: Path | None, force: bool) -> None:
    if output and output.suffix.lower() not in (".yaml", ".yml"):
        raise UserError(f"--output: the name of {output} must end in .yaml or .yml")
    if output and output.exists() and not force:
        raise UserError(f"--output: {output} exists; to replace it, add --force")


def _check_goal(sparsity: float | None, speedup: float | None, timing: dict[str, Any]) -> None:
    if speedup is not None:
        from recipemgr.compression.api import check_goal

        if sparsity is not None:
            raise UserError("give --sparsity or --speedup, not both")
        check_goal(speedup, None)
    elif given := [name for name, value in timing.items() if value]:
        raise UserError(f"{flag_name(given[0])} needs --speedup")
    if sparsity is not None and not 0 < sparsity <= _MOST_SPARSITY:
        hint = f"; for {sparsity:g}% write {sparsity / 100:g}" if 1 < sparsity < 100 else ""
        raise UserError(
            f"--sparsity must be above 0 and at most {_MOST_SPARSITY}, not {sparsity:g}{hint}"
        )
