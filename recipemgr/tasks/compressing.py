"""What ``recipemgr compress`` does for any task: the search, and the folder that it leaves."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from recipemgr.compression.api import check_goal, compress
from recipemgr.compression.result import Compressed
from recipemgr.errors import MissingExtraError, UserError, warn
from recipemgr.export.onnx import export_onnx
from recipemgr.report import sparsity_report
from recipemgr.tasks import task_named
from recipemgr.tasks.base import Job, Source
from recipemgr.tasks.images.run_files import LATEST, REPORT, holds_run
from recipemgr.utils.files import StrPath, replacing
from recipemgr.utils.onnx_metadata import ABOUT

RECIPE, ONNX, PLOT = "recipe.yaml", "model.onnx", "tradeoff.png"
FILES = (RECIPE, LATEST, ONNX, REPORT, PLOT)
_MOST_SAMPLES = 512


def compress_to_folder(
    task: str,
    source: Source,
    output_dir: StrPath,
    goal: dict[str, Any],
    *,
    overwrite: bool,
    cache_dir: StrPath | None,
    quiet: bool,
) -> Compressed:
    """Compress the model of ``source``. ``goal`` holds keywords of ``recipemgr.compress``."""
    check_goal(goal["speedup"], goal["max_drop"])
    if not isinstance(source.num_samples, int) or not 2 <= source.num_samples <= _MOST_SAMPLES:
        problem = f"must be a whole number from 2 to {_MOST_SAMPLES}, not {source.num_samples!r}"
        raise UserError(problem, setting="num_samples")
    folder = Path(output_dir).expanduser()
    _check_free(folder, overwrite, source.checkpoint_path)
    job = task_named(task).open(source)
    result = compress(
        job.model,
        job.calibration,
        job.example_input,
        job.evaluate,
        cache_dir=cache_dir,
        quiet=quiet,
        **goal,
    )
    if job.score_name is not None:
        result = dataclasses.replace(result, score_name=job.score_name)
    _write(folder, result, job, goal)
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


def _write(folder: Path, result: Compressed, job: Job, goal: dict[str, Any]) -> None:
    about = json.dumps(job.save(folder, result))
    export_onnx(result.model, job.example_input, folder / ONNX, metadata={ABOUT: about})
    weights = sparsity_report(result.model)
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
