"""What ``recipemgr export`` does: from a checkpoint to the file that is deployed."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError, warn
from recipemgr.export.onnx import export_onnx
from recipemgr.export.runtime import Session
from recipemgr.quantization.calibration import calibrate
from recipemgr.quantization.control import is_calibrated
from recipemgr.recipe.manager import ScheduledModifierManager
from recipemgr.report import SparsityReport, sparsity_report
from recipemgr.storage.compact import load_compact, save_compact
from recipemgr.structure.shrink import shrink
from recipemgr.tasks.images.classifier import Classifier
from recipemgr.tasks.images.data.batches import BatchBuilder, Loader, sample_batches
from recipemgr.tasks.images.flags import Flags
from recipemgr.tasks.images.loading import open_classifier
from recipemgr.tasks.images.measuring import (
    Accuracy,
    Latencies,
    compare,
    dense_float,
    time_modules,
    time_onnx,
    untrained,
    weight_count,
)
from recipemgr.tasks.images.metadata import describe
from recipemgr.tasks.images.modifier_inputs import modifier_inputs
from recipemgr.tasks.images.normalization import check_guess, is_guessed, marked_as_guess
from recipemgr.utils.onnx_metadata import about_entry

_SAMPLING = Flags(seed=0, batch_size=32)
_CALIBRATION_BATCHES = 16


@dataclass(frozen=True)
class ExportOptions:
    """The flags of ``recipemgr export``."""

    checkpoint: Path
    output: Path
    keeps_output: bool  # whether a file of that name must not be replaced
    compact: bool
    arch_key: str | None
    data: str | Path | None
    preprocessing: Mapping[str, Any]
    class_mapping: Path | None
    one_shot: str | None
    recipe_args: str | None
    shrink: bool
    onnx_options: Mapping[str, Any]


@dataclass(frozen=True)
class ExportResult:
    """Sizes are in bytes. ``error`` is that of an ONNX file's check."""

    report: SparsityReport
    size: int
    float_size: int
    latencies: Latencies
    accuracy: Accuracy | None
    error: float | None


def deploy(options: ExportOptions) -> ExportResult:
    """Apply what the options ask for, write the file, and measure it."""
    manager = None
    if options.one_shot is not None:
        manager = ScheduledModifierManager.from_yaml(options.one_shot, None, options.recipe_args)
    classifier = open_classifier(
        options.checkpoint, options.arch_key, preprocessing=options.preprocessing
    )
    if options.output.resolve() == classifier.checkpoint.path.resolve():
        raise UserError(f"the export would replace its own source, {options.output}: give --output")
    if options.keeps_output and os.path.lexists(options.output):
        raise UserError(f"{options.output} exists: give another name as --output, or --overwrite")
    images = None if options.data is None else classifier.loader(options.data)
    about, dense = describe(classifier, manager, options.class_mapping), dense_float(classifier)
    if is_guessed(classifier, False, options.preprocessing):
        if options.data is not None:
            check_guess(classifier, *next(iter(classifier.loader(options.data, "train"))))
        before = (classifier.checkpoint.preprocessing or {}).get("assumed", {})
        calibrated = options.data is not None or before.get("calibrated", False)
        about["preprocessing"] = marked_as_guess(classifier.preprocessing, calibrated)
    model, example = _compress(classifier, manager, options), classifier.example_input
    report = sparsity_report(model, example)
    is_shrunk = weight_count(model) < weight_count(dense)

    deployed: Callable[[Tensor], Tensor]
    if options.compact:
        save_compact(model, options.output, **about)
        deployed = load_compact(untrained(classifier), options.output).eval()
        size, error = options.output.stat().st_size, None
        latencies = time_modules(dense, deployed, example)
    else:
        texts = about_entry("image-classification", about)
        done = export_onnx(model, example, options.output, metadata=texts, **options.onnx_options)
        deployed, size, error = Session(done.path, torch.get_num_threads()), done.size, done.error
        differs = report.quantized or is_shrunk
        latencies = time_onnx(done.path, dense if differs else None, example)
    accuracy = compare(model, deployed, images) if images else None
    float_size = 4 * weight_count(dense)
    return ExportResult(report, size, float_size, latencies, accuracy, error)


def _compress(
    classifier: Classifier, one_shot: ScheduledModifierManager | None, options: ExportOptions
) -> nn.Module:
    model, example = classifier.model, classifier.example_input
    builder = functools.cache(  # the data is loaded only if something needs it
        lambda: BatchBuilder(classifier.images(options.data, "train"), classifier.preprocessing)
    )

    def sample(seed: int, batch_size: int, batches: int | None) -> Loader:
        return sample_batches(builder(), example.device, seed, batch_size, batches)

    shrinks_last = one_shot is not None and any(
        m.prunes_channels for m in one_shot.iter_modifiers()
    )
    if options.shrink and not shrinks_last:
        model = shrink(model, example)
    if one_shot is not None:
        inputs = modifier_inputs(one_shot, sample, example, _SAMPLING, _CALIBRATION_BATCHES)
        one_shot.apply(model, **inputs)
    if options.shrink and shrinks_last:
        model = shrink(model, example)
    if not is_calibrated(model):
        warn("the quantizers have seen no data yet, so they are calibrated")
        calibrate(model, sample(0, _SAMPLING.batch_size, _CALIBRATION_BATCHES), None, None)
    return model.eval()
