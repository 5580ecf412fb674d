"""What ``recipemgr compress`` does: the search on a classifier, and the files that it leaves."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

from recipemgr.adapters.torchvision import subject
from recipemgr.adapters.torchvision.classifier import Classifier
from recipemgr.adapters.torchvision.deploy import metadata
from recipemgr.adapters.torchvision.evaluation import evaluate
from recipemgr.adapters.torchvision.training.outputs import LATEST, REPORT, holds_run
from recipemgr.errors import MissingExtraError, UserError, warn
from recipemgr.export.onnx import export_onnx
from recipemgr.manager import ScheduledModifierManager
from recipemgr.report import sparsity_report
from recipemgr.search.compress import compress
from recipemgr.search.result import Compressed
from recipemgr.storage import checkpoint, torch_file
from recipemgr.utils.files import replacing
from recipemgr.utils.onnx_metadata import ABOUT

RECIPE, ONNX, PLOT = "recipe.yaml", "model.onnx", "tradeoff.png"
FILES = (RECIPE, LATEST, ONNX, REPORT, PLOT)
_OF_TRAINING = ("args", "data_fingerprint", "seen_images")  # they keep validation honest later


def compress_classifier(
    source: subject.Source, folder: Path, overwrite: bool, **search: Any
) -> Compressed:
    """``search`` has the goal, and the other keywords of ``compress``."""
    _check_free(folder, overwrite, source.checkpoint_path)
    if source.arch_key is not None and not source.may_be_trained:
        raise UserError("compressing needs trained weights: give `pretrained` or `checkpoint_path`")
    found, calibration, images = subject.as_it_is(source)
    top1 = None if images is None else lambda model: evaluate(model, images).top1
    result = compress(found.model, calibration, found.example_input, top1, **search)
    if images is not None:
        result = dataclasses.replace(result, score_name="top-1 (%)")
    goal = {key: search[key] for key in ("speedup", "max_drop", "runtime", "threads")}
    _write(folder, result, found, goal)
    return result


def _check_free(folder: Path, overwrite: bool, source: Path | None) -> None:
    if file := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise UserError(f"{file} is not a folder", setting="output_dir")
    own = {folder.resolve(), (folder / LATEST).resolve()}
    if holds_run(folder) or (source and source.expanduser().resolve() in own):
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
