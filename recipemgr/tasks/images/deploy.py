"""From a checkpoint to the file that is deployed, with its size, latency and accuracy."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import math
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recipemgr.errors import MissingExtraError, UserError, warn
from recipemgr.export.onnx import export_onnx
from recipemgr.export.runtime import Session
from recipemgr.model.calling import copy_model
from recipemgr.quantization import remove_quantizers
from recipemgr.quantization.calibration import calibrate
from recipemgr.quantization.control import is_calibrated
from recipemgr.recipe.manager import ScheduledModifierManager
from recipemgr.report import SparsityReport, sparsity_report
from recipemgr.storage.compact import load_compact, save_compact
from recipemgr.structure.shrink import shrink
from recipemgr.tasks.images import models
from recipemgr.tasks.images.classifier import Classifier, load_classifier
from recipemgr.tasks.images.data.batches import BatchBuilder, Loader, sample_batches
from recipemgr.tasks.images.flags import Flags
from recipemgr.tasks.images.modifier_inputs import modifier_inputs
from recipemgr.utils.onnx_metadata import ABOUT
from recipemgr.utils.onnx_runtime import open_session
from recipemgr.utils.timing import in_turns

_SAMPLING = Flags(seed=0, batch_size=32)
_CALIBRATION_BATCHES = 16
_TIMING_SECONDS = 0.5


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


class Latencies(NamedTuple):
    """Seconds for one image.

    Attributes:
        dense: Of the dense float model: in ONNX Runtime, or in PyTorch beside a compact file.
        deployed: Of the file, in the same runtime.
        engine: Of an ONNX file in the sparse engine, if that is installed.
    """

    dense: float
    deployed: float
    engine: float | None = None


class Accuracy(NamedTuple):
    """In percent: top-1 in PyTorch and of the file, and how often the two agree."""

    before: float
    after: float
    agreement: float


@dataclass(frozen=True)
class ExportResult:
    """Sizes are in bytes. ``error`` is that of an ONNX file's check."""

    report: SparsityReport
    size: int
    float_size: int
    is_shrunk: bool
    latencies: Latencies
    accuracy: Accuracy | None
    error: float | None


def deploy(options: ExportOptions) -> ExportResult:
    manager = None
    if options.one_shot is not None:
        manager = ScheduledModifierManager.from_yaml(options.one_shot, None, options.recipe_args)
    classifier = _load(options)
    images = None if options.data is None else classifier.loader(options.data)
    about, dense = metadata(classifier, manager, options.class_mapping), _dense_float(classifier)
    model, example = _compress(classifier, manager, options), classifier.example_input
    report = sparsity_report(model, example)
    is_shrunk = _weight_count(model) < _weight_count(dense)

    deployed: Callable[[Tensor], Tensor]
    if options.compact:
        save_compact(model, options.output, **about)
        deployed = load_compact(_fresh(classifier), options.output).eval()
        size, error = options.output.stat().st_size, None
        with torch.no_grad():
            calls = [functools.partial(each, example) for each in (dense, deployed)]
            latencies = Latencies(*in_turns(calls, _TIMING_SECONDS))
    else:
        texts = {ABOUT: json.dumps(about)}
        done = export_onnx(model, example, options.output, metadata=texts, **options.onnx_options)
        deployed, size, error = Session(done.path, torch.get_num_threads()), done.size, done.error
        differs = report.quantized or is_shrunk
        latencies = _time_onnx(done.path, dense if differs else None, example)
    accuracy = _compare(model, deployed, images) if images else None
    float_size = 4 * _weight_count(dense)
    return ExportResult(report, size, float_size, is_shrunk, latencies, accuracy, error)


def _weight_count(model: nn.Module) -> int:
    return sum(param.numel() for param in model.parameters())


def _fresh(classifier: Classifier) -> nn.Module:
    classes, shape = models.class_count(classifier.model), classifier.preprocessing.shape
    return models.build_model(classifier.arch_key, classes, shape=shape).eval()


def _dense_float(classifier: Classifier) -> nn.Module:
    """The model to compare with. It may keep its zeros, as it is never timed in the engine."""
    dense = _fresh(classifier)
    if _weight_count(dense) == _weight_count(classifier.model):
        dense = copy_model(classifier.model, "timing")
        remove_quantizers(dense)
    return dense.eval()


def _time_onnx(path: Path, dense: nn.Module | None, example: Tensor) -> Latencies:
    """Without ``dense``, the file differs from it only by zeros, and stands for it too."""
    threads, files = torch.get_num_threads(), [path]
    with tempfile.TemporaryDirectory() as folder:
        if dense is not None:
            files.insert(0, export_onnx(dense, example, Path(folder) / "dense.onnx").path)
        runners = [open_session(file, threads, shares_cores=True) for file in files]
    with contextlib.suppress(MissingExtraError):
        from recipemgr.engine import Engine

        runners.append(Engine(path, threads))
    feed = {"input": example.numpy(force=True)}
    seconds = in_turns([functools.partial(r.run, None, feed) for r in runners], _TIMING_SECONDS)
    return Latencies(seconds[0], *seconds[len(files) - 1 :])


def _load(options: ExportOptions) -> Classifier:
    classifier = load_classifier(options.checkpoint, options.arch_key)
    if options.output.resolve() == classifier.checkpoint.path.resolve():
        raise UserError(f"the export would replace its own source, {options.output}: give --output")
    preprocessing = classifier.preprocessing.overridden(options.preprocessing)
    classifier = dataclasses.replace(classifier, preprocessing=preprocessing)
    models.check_input(classifier.model, classifier.example_input, classifier.arch_key)
    return classifier


def metadata(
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
def _compare(model: nn.Module, deployed: Callable[[Tensor], Tensor], images: Loader) -> Accuracy:
    rows = [torch.stack((model(x).argmax(1), deployed(x).argmax(1), y)) for x, y in images]
    ours, theirs, labels = torch.cat(rows, 1)
    hits = (ours == labels, theirs == labels, ours == theirs)
    return Accuracy(*(100 * hit.double().mean().item() for hit in hits))
