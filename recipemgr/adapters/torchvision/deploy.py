"""From a checkpoint to the file that is deployed, with its size, latency and accuracy."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.adapters.torchvision import models
from recipemgr.adapters.torchvision.classifier import Classifier, load_classifier
from recipemgr.adapters.torchvision.data.batches import BatchBuilder, Loader, sample_batches
from recipemgr.adapters.torchvision.flags import Flags
from recipemgr.adapters.torchvision.modifier_inputs import modifier_inputs
from recipemgr.errors import UserError, warn
from recipemgr.export.onnx import export_onnx
from recipemgr.export.runtime import Session, latency
from recipemgr.manager import ScheduledModifierManager
from recipemgr.quantization.calibration import calibrate
from recipemgr.quantization.control import is_calibrated
from recipemgr.report import SparsityReport, sparsity_report
from recipemgr.storage.compact import load_compact, save_compact
from recipemgr.structure.shrink import shrink
from recipemgr.utils.onnx_metadata import ABOUT

_SAMPLING = Flags(seed=0, batch_size=32)
_CALIBRATION_BATCHES = 16


@dataclass(frozen=True)
class ExportOptions:
    """The flags of ``recipemgr export``."""

    checkpoint: Path
    output: Path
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
class Measurement:
    """The latency of one image, and top-1 accuracy in percent if there is a dataset."""

    seconds: float
    top1: float | None


@dataclass(frozen=True)
class ExportResult:
    """``error`` is ONNX Runtime's, and ``agreement`` the share of images with the same top-1."""

    report: SparsityReport
    float_size: int
    before: Measurement
    after: Measurement
    error: float | None
    agreement: float | None


def deploy(options: ExportOptions) -> ExportResult:
    manager = None
    if options.one_shot is not None:
        manager = ScheduledModifierManager.from_yaml(options.one_shot, None, options.recipe_args)
    classifier = _load(options)
    images = None if options.data is None else classifier.loader(options.data)
    float_size = sum(param.numel() * 4 for param in classifier.model.parameters())
    about = _metadata(classifier, manager, options.class_mapping)
    model, example = _compress(classifier, manager, options), classifier.example_input

    deployed: Callable[[Tensor], Tensor]
    if options.compact:
        save_compact(model, options.output, **about)
        fresh = models.build_model(
            classifier.arch_key, models.class_count(model), shape=classifier.preprocessing.shape
        )
        deployed, error = load_compact(fresh, options.output).eval(), None
    else:
        metadata = {ABOUT: json.dumps(about)}
        done = export_onnx(
            model, example, options.output, metadata=metadata, **options.onnx_options
        )
        deployed, error = Session(options.output, torch.get_num_threads()), done.error
    ours, theirs, agreement = _compare(model, deployed, images) if images else (None, None, None)
    before = Measurement(latency(model, example), ours)
    after = Measurement(latency(deployed, example), theirs)
    return ExportResult(sparsity_report(model), float_size, before, after, error, agreement)


def _load(options: ExportOptions) -> Classifier:
    classifier = load_classifier(options.checkpoint, options.arch_key)
    if options.output.resolve() == classifier.checkpoint.path.resolve():
        raise UserError(f"the export would replace its own source, {options.output}: give --output")
    preprocessing = classifier.preprocessing.overridden(options.preprocessing)
    classifier = dataclasses.replace(classifier, preprocessing=preprocessing)
    models.check_input(classifier.model, classifier.example_input, classifier.arch_key)
    return classifier


def _metadata(
    classifier: Classifier, one_shot: ScheduledModifierManager | None, mapping: Path | None
) -> dict[str, Any]:
    saved = classifier.checkpoint
    recipe, phase, epoch = saved.recipe, saved.phase, saved.epoch
    if one_shot is not None:
        whole = one_shot if recipe is None else one_shot.compose_staged(recipe, one_shot)
        recipe, phase, epoch = str(whole), whole.phase(math.inf), None
    count = models.class_count(classifier.model)
    return {
        "arch_key": classifier.arch_key,
        "class_names": classifier.class_names
        if mapping is None
        else _read_class_names(mapping, count),
        "preprocessing": dataclasses.asdict(classifier.preprocessing),
        "recipe": recipe,
        "phase": phase,
        "epoch": None if epoch == math.inf else epoch,
    }


def _read_class_names(path: Path, count: int) -> list[str]:
    try:
        given = json.loads(path.read_bytes())
        names = [given[str(i) if isinstance(given, dict) else i] for i in range(len(given))]
    except (ValueError, LookupError, TypeError) as error:
        problem = f'{path} must hold JSON such as {{"0": "cat", "1": "dog"}}'
        raise UserError(problem, setting="labels_to_class_mapping") from error
    if len(names) != count:
        raise UserError(
            f"{len(names)} names for {count} classes", setting="labels_to_class_mapping"
        )
    return [str(name) for name in names]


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


@torch.no_grad()
def _compare(
    model: nn.Module, deployed: Callable[[Tensor], Tensor], images: Loader
) -> tuple[float, ...]:
    """The top-1 accuracy of each, and how often they agree, in percent."""
    rows = [torch.stack((model(x).argmax(1), deployed(x).argmax(1), y)) for x, y in images]
    ours, theirs, labels = torch.cat(rows, 1)
    hits = (ours == labels, theirs == labels, ours == theirs)
    return tuple(100 * hit.double().mean().item() for hit in hits)
