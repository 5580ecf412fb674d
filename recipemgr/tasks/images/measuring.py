"""The latency and accuracy of an exported classifier, beside those of the dense float model."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from recipemgr.export.onnx import export_onnx
from recipemgr.export.runtime import Runtime, Stopwatch
from recipemgr.model.calling import copy_model
from recipemgr.quantization import remove_quantizers
from recipemgr.tasks.images import models
from recipemgr.tasks.images.classifier import Classifier
from recipemgr.tasks.images.data.batches import Loader
from recipemgr.utils.timing import in_turns

_TIMING_SECONDS = 0.5


class Latencies(NamedTuple):
    """Seconds for one image, on one thread for an ONNX file.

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


def weight_count(model: nn.Module) -> int:
    return sum(param.numel() for param in model.parameters())


def untrained(classifier: Classifier) -> nn.Module:
    """Build the classifier's architecture anew, at its full size."""
    classes, shape = models.class_count(classifier.model), classifier.preprocessing.shape
    return models.build_model(classifier.arch_key, classes, shape=shape).eval()


def dense_float(classifier: Classifier) -> nn.Module:
    """Make the model to compare with. It may keep its zeros, as it never runs in the engine."""
    dense = untrained(classifier)
    if weight_count(dense) == weight_count(classifier.model):
        dense = copy_model(classifier.model, "timing")
        remove_quantizers(dense)
    return dense.eval()


@torch.no_grad()
def time_modules(dense: nn.Module, deployed: nn.Module, example: Tensor) -> Latencies:
    calls = [functools.partial(model, example) for model in (dense, deployed)]
    return Latencies(*in_turns(calls, _TIMING_SECONDS))


def time_onnx(path: Path, dense: nn.Module | None, example: Tensor) -> Latencies:
    """Time a file. Without ``dense``, it differs from that only by zeros, and stands for it too."""
    with tempfile.TemporaryDirectory() as folder:
        baseline = (
            export_onnx(dense, example, Path(folder, "dense.onnx")).path
            if dense is not None
            else path
        )
        stopwatch = Stopwatch(baseline, {"input": example.numpy(force=True)})
    runtimes: list[Runtime] = ["onnxruntime"]
    if stopwatch.runtime == "engine":
        runtimes.append("engine")
    speedups = stopwatch.speedups(*(stopwatch.run_of(path, runtime) for runtime in runtimes))
    seconds = stopwatch.dense_seconds
    return Latencies(seconds, *(seconds / speedup for speedup in speedups))


@torch.no_grad()
def compare(model: nn.Module, deployed: Callable[[Tensor], Tensor], images: Loader) -> Accuracy:
    rows = [torch.stack((model(x).argmax(1), deployed(x).argmax(1), y)) for x, y in images]
    ours, theirs, labels = torch.cat(rows, 1)
    hits = (ours == labels, theirs == labels, ours == theirs)
    return Accuracy(*(100 * hit.double().mean().item() for hit in hits))
