"""What ``recipemgr compress`` does: the search on a classifier, and the files that it leaves."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from recipemgr.compression.api import check_goal, compress
from recipemgr.compression.latency import Runtime
from recipemgr.compression.result import Compressed
from recipemgr.compression.samples import MOST_SAMPLES
from recipemgr.errors import MissingExtraError, UserError, warn
from recipemgr.export.onnx import export_onnx
from recipemgr.recipe.manager import ScheduledModifierManager
from recipemgr.report import sparsity_report
from recipemgr.storage import checkpoint, torch_file
from recipemgr.tasks.images import loading as subject
from recipemgr.tasks.images.classifier import Classifier
from recipemgr.tasks.images.deploy import metadata
from recipemgr.tasks.images.evaluation import evaluate
from recipemgr.tasks.images.flags import NUM_SAMPLES
from recipemgr.tasks.images.outputs import LATEST, REPORT, holds_run
from recipemgr.utils.files import StrPath, replacing
from recipemgr.utils.onnx_metadata import ABOUT

RECIPE, ONNX, PLOT = "recipe.yaml", "model.onnx", "tradeoff.png"
FILES = (RECIPE, LATEST, ONNX, REPORT, PLOT)
_OF_TRAINING = ("args", "data_fingerprint", "seen_images")  # they keep validation honest later


def compress_classifier(
    *,
    output_dir: StrPath,
    speedup: float | None = None,
    max_drop: float | None = None,
    checkpoint_path: StrPath | None = None,
    arch_key: str | None = None,
    pretrained: bool = False,
    dataset: str | None = None,
    dataset_path: StrPath | None = None,
    num_samples: int = NUM_SAMPLES,
    val_crop_size: int | None = None,
    val_resize_size: int | None = None,
    runtime: Runtime = "engine",
    threads: int = 1,
    overwrite: bool = False,
    cache_dir: StrPath | None = None,
    quiet: bool = False,
) -> Compressed:
    """Make a classifier meet a goal without training, as ``recipemgr compress`` does.

    The score is top-1 on up to 2,000 validation images. For images without labels that the model
    knows, it is the agreement with the dense model.

    Args:
        output_dir: Gets recipe.yaml, checkpoint.pth, model.onnx, report.json and tradeoff.png.
        speedup: How many times as fast as the dense float model in ONNX Runtime it must be.
        max_drop: How many points of the score it may lose.
        checkpoint_path: The trained model: a checkpoint, a run's folder or a state dict.
        arch_key: The architecture, if no checkpoint names it, or your ``module:factory``.
        pretrained: Whether to take the published weights of ``arch_key``.
        dataset: A dataset's name. By default the data is what the checkpoint was trained on.
        dataset_path: Class folders, or a folder of images without labels.
        num_samples: How many images to calibrate on, from 2 to 512.
        val_crop_size: The side of the images, if not the model's own.
        val_resize_size: The short side of an image before its crop.
        runtime: Where the file will run: ``"engine"`` or ``"onnxruntime"``.
        threads: How many threads it will run on.
        overwrite: Whether to replace an earlier result in ``output_dir``.
        cache_dir: A folder in which to keep the measurements for another goal.
        quiet: Whether to show no progress.

    Returns:
        What ``recipemgr.compress`` returns.

    Raises:
        UserError: The model or the data cannot be used, ``output_dir`` is taken, or the goal
            cannot be met.

    Example:
        >>> compress_classifier(checkpoint_path="run", speedup=3, output_dir="a")  # doctest: +SKIP
    """
    check_goal(speedup, max_drop)
    if not isinstance(num_samples, int) or not 2 <= num_samples <= MOST_SAMPLES:
        problem = f"must be a whole number from 2 to {MOST_SAMPLES}, not {num_samples!r}"
        raise UserError(problem, setting="num_samples")
    folder = Path(output_dir).expanduser()
    weights, data = (Path(p).expanduser() if p else None for p in (checkpoint_path, dataset_path))
    sizes = {"val_crop_size": val_crop_size, "val_resize_size": val_resize_size}
    source = subject.Source(arch_key, pretrained, weights, dataset, data, num_samples, sizes)
    _check_free(folder, overwrite, source.checkpoint_path)
    if arch_key is not None and not source.may_be_trained:
        raise UserError("compressing needs trained weights: give `pretrained` or `checkpoint_path`")

    found, calibration, images = subject.as_it_is(source)
    top1 = None if images is None else lambda model: evaluate(model, images).top1
    goal: dict[str, Any] = {"speedup": speedup, "max_drop": max_drop}
    goal |= {"runtime": runtime, "threads": threads}
    result = compress(
        found.model,
        calibration,
        found.example_input,
        top1,
        cache_dir=cache_dir,
        quiet=quiet,
        **goal,
    )
    if images is not None:
        result = dataclasses.replace(result, score_name="top-1 (%)")
    _write(folder, result, found, goal)
    return result


def _check_free(folder: Path, overwrite: bool, source: Path | None) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(f"{existing} is not a folder that can be written to", setting="output_dir")
    own = {folder.resolve(), (folder / LATEST).resolve()}
    if holds_run(folder) or (source and source.resolve() in own):
        problem = f"{folder} holds a training run or the model to compress: give another"
        raise UserError(problem, setting="output_dir")
    if not overwrite and (taken := [name for name in FILES if (folder / name).exists()]):
        raise UserError(f"{folder / taken[0]} exists: give another `output_dir`, or `overwrite`")


def _write(folder: Path, result: Compressed, found: Classifier, goal: dict[str, Any]) -> None:
    about = metadata(found, ScheduledModifierManager.from_yaml(result.recipe), None)
    model, extra = result.model, found.checkpoint.extra
    export_onnx(model, found.example_input, folder / ONNX, metadata={ABOUT: json.dumps(about)})
    kept = {key: extra[key] for key in _OF_TRAINING if key in extra} | about | {"epoch": -1}
    torch_file.write(folder / LATEST, checkpoint.contents(model, None, None) | kept)
    weights = sparsity_report(model)
    report = {
        "goal": goal,
        "speedup": result.speedup,
        "score": result.score,
        "score_name": result.score_name,
        "sparsity": weights.sparsity,
        "quantized": weights.quantized,
        "candidates": [vars(candidate) for candidate in result.candidates],
    }
    for name, text in ((RECIPE, result.recipe), (REPORT, json.dumps(report, indent=2) + "\n")):
        with replacing(folder / name) as partial:
            partial.write_text(text, encoding="utf-8")
    try:
        result.plot(folder / PLOT)
    except MissingExtraError as error:
        (folder / PLOT).unlink(missing_ok=True)  # it would be of an earlier search
        warn(f"no plot is drawn: {error}")
