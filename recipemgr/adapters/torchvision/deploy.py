"""From a checkpoint to the file that is deployed, with the figures that prove it."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.adapters.torchvision import models
from recipemgr.adapters.torchvision.classifier import Classifier, load_classifier
from recipemgr.adapters.torchvision.data.batches import Loader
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

_CALIBRATION_BATCH, _CALIBRATION_BATCHES = 32, 16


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
class Figures:
    """Of one way to run the model. ``top1`` is a percentage."""

    seconds: float
    top1: float | None


@dataclass(frozen=True)
class ExportResult:
    """``error`` is ONNX Runtime's, and ``agreement`` the share of images with the same top-1."""

    report: SparsityReport
    float_size: int
    before: Figures
    after: Figures
    error: float | None
    agreement: float | None


def deploy(order: ExportOptions) -> ExportResult:
    manager = None
    if order.one_shot is not None:
        manager = ScheduledModifierManager.from_yaml(order.one_shot, None, order.recipe_args)
    classifier = _loaded(order)
    images = None if order.data is None else classifier.loader(order.data)
    float_size = sum(param.numel() * 4 for param in classifier.model.parameters())
    about = _about(classifier, manager, order.class_mapping)
    model, example = _prepared(classifier, manager, order), classifier.example_input

    deployed: Callable[[Tensor], Tensor]
    if order.compact:
        save_compact(model, order.output, **about)
        fresh = models.build_model(
            classifier.arch_key, models.class_count(model), shape=classifier.preprocessing.shape
        )
        deployed, error = load_compact(fresh, order.output).eval(), None
    else:
        metadata = {ABOUT: json.dumps(about)}
        done = export_onnx(model, example, order.output, metadata=metadata, **order.onnx_options)
        deployed, error = Session(order.output, torch.get_num_threads()), done.error
    *top1, agreement = (None, None, None) if images is None else _compared(model, deployed, images)
    before, after = map(Figures, (latency(f, example) for f in (model, deployed)), top1)
    return ExportResult(sparsity_report(model), float_size, before, after, error, agreement)


def _loaded(order: ExportOptions) -> Classifier:
    classifier = load_classifier(order.checkpoint, order.arch_key)
    if order.output.resolve() == classifier.checkpoint.path.resolve():
        raise UserError(f"the export would replace its own source, {order.output}: give --output")
    try:
        preprocessing = classifier.preprocessing.overridden(order.preprocessing)
    except UserError as error:
        raise UserError(str(error).replace("--val-", "--img-")) from error
    classifier = dataclasses.replace(classifier, preprocessing=preprocessing)
    models.check_input(classifier.model, classifier.example_input, classifier.arch_key)
    return classifier


def _about(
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
        "class_names": classifier.class_names if mapping is None else _class_names(mapping, count),
        "preprocessing": dataclasses.asdict(classifier.preprocessing),
        "recipe": recipe,
        "phase": phase,
        "epoch": None if epoch == math.inf else epoch,
    }


def _class_names(path: Path, count: int) -> list[str]:
    try:
        given = json.loads(path.read_bytes())
        names = [given[str(i) if isinstance(given, dict) else i] for i in range(len(given))]
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(
            f'--labels-to-class-mapping: {path} must hold JSON such as {{"0": "cat", "1": "dog"}}'
        ) from error
    if len(names) != count:
        raise UserError(f"--labels-to-class-mapping: {len(names)} names for {count} classes")
    return [str(name) for name in names]


def _prepared(
    classifier: Classifier, one_shot: ScheduledModifierManager | None, order: ExportOptions
) -> nn.Module:
    model, example = classifier.model, classifier.example_input
    tags = [] if one_shot is None else [modifier.tag for modifier in one_shot.iter_modifiers()]
    shrinks_last = "StructuredPruningModifier" in tags
    if order.shrink and not shrinks_last:
        model = shrink(model, example)
    if one_shot is not None:
        one_shot.apply(model, **_supplies(classifier, one_shot, order.data))
    if order.shrink and shrinks_last:
        model = shrink(model, example)
    if not is_calibrated(model):
        warn("the quantizers have seen no data yet, so they are calibrated")
        calibrate(model, _training_images(classifier, order.data), None, None)
    return model.eval()


def _training_images(
    classifier: Classifier, data: str | Path | None, batches: int = _CALIBRATION_BATCHES
) -> Loader:
    return classifier.loader(data, "train", _CALIBRATION_BATCH, batches * _CALIBRATION_BATCH)


def _supplies(
    classifier: Classifier, manager: ScheduledModifierManager, data: str | Path | None
) -> dict[str, Any]:
    def samples(settings: Mapping[str, Any] | None = None, /, **spread: Any) -> Iterator[Any]:
        batch_size = (settings or spread).get("batch_size", _CALIBRATION_BATCH)
        return (([x], {}, y) for x, y in classifier.loader(data, "train", batch_size))

    options: dict[str, Any] = {
        "example_input": classifier.example_input,
        "grad_sampler": {
            "data_loader_builder": samples,
            "loss_function": nn.functional.cross_entropy,
        },
    }
    if counts := [getattr(m, "num_calibration_steps", 0) for m in manager.quantization_modifiers]:
        batches = max(count or _CALIBRATION_BATCHES for count in counts)
        options["calibration_dataloader"] = _training_images(classifier, data, batches)
    return options


@torch.no_grad()
def _compared(
    model: nn.Module, deployed: Callable[[Tensor], Tensor], images: Loader
) -> tuple[float, ...]:
    """The percentages on which each is right, and on which they agree."""
    rows = [torch.stack((model(x).argmax(1), deployed(x).argmax(1), y)) for x, y in images]
    ours, theirs, labels = torch.cat(rows, 1)
    hits = (ours == labels, theirs == labels, ours == theirs)
    return tuple(100 * hit.double().mean().item() for hit in hits)
