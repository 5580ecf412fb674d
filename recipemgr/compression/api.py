"""From a goal to a compressed model and its recipe."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

import torch
from torch import nn

from recipemgr.compression.candidates import CandidateBuilder
from recipemgr.compression.profiler import Profiler
from recipemgr.compression.result import Compressed
from recipemgr.compression.trials import Trials
from recipemgr.errors import UserError
from recipemgr.export.runtime import Runtime
from recipemgr.utils.files import StrPath
from recipemgr.utils.progress import Reporter

__all__ = ["compress"]


def compress(
    model: nn.Module,
    calibration_dataloader: Iterable[Any],
    example_input: Any = None,
    evaluate: Callable[[nn.Module], float] | None = None,
    speedup: float | None = None,
    max_drop: float | None = None,
    *,
    runtime: Runtime = "engine",
    threads: int = 1,
    cache_dir: StrPath | None = None,
    quiet: bool = False,
) -> Compressed:
    """Search for the recipe that meets a goal on this machine's CPU, without training.

    It measures what each layer costs and what pruning or quantizing it does to the outputs, and
    picks the choices that change them least. Needs the ``onnx`` extra, ``engine`` for
    that runtime, and ``shrink`` to cut channels.

    Args:
        model: A trained float model. It is left unchanged.
        calibration_dataloader: Batches of inputs, or of (inputs, labels). The first 512 samples
            or so are used, and a few hundred are enough.
        example_input: The input to export and time the model on. By default, the first sample.
        evaluate: Gives a model's score, for which higher is better. By default the outputs are
            compared with the dense model's, on the last quarter of the batches.
        speedup: How many times as fast as the dense float model in ONNX Runtime it must be.
        max_drop: How much of the score it may lose. Without ``speedup``, the result is the
            fastest model within that.
        runtime: Where the file will run: ``"engine"``, which skips zeros, or ``"onnxruntime"``.
        threads: How many threads it will run on. The dense model is timed on as many.
        cache_dir: A folder in which to keep the measurements for another goal. By default they
            last as long as ``model``.
        quiet: Whether to show no progress.

    Returns:
        The model, its recipe, its measured speed-up and score, and all candidates.

    Raises:
        UserError: If there is no goal, if the model is quantized or cannot be exported, or if the
            goal cannot be met. That message names the nearest goal that can.

    Example:
        >>> result = compress(model, loader, speedup=3)  # doctest: +SKIP
        >>> export_onnx(result.model, images[:1], "model.onnx")  # doctest: +SKIP
    """
    check_goal(speedup, max_drop)
    if not isinstance(model, nn.Module):
        raise UserError(f"must be a torch.nn.Module, not a {type(model).__name__}", setting="model")
    if evaluate is not None and not callable(evaluate):
        raise UserError("must be a function from a model to its score", setting="evaluate")
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        builder = CandidateBuilder(model, calibration_dataloader, example_input)
        profiler = Profiler(
            builder, model, Reporter(quiet), runtime=runtime, threads=threads, cache_dir=cache_dir
        )
        with closing(profiler):
            return Trials(profiler, evaluate, max_drop).meet(speedup)


def check_goal(speedup: float | None, max_drop: float | None) -> None:
    if speedup is None and max_drop is None:
        raise UserError("give a goal: `speedup`, `max_drop` or both")
    if speedup is not None and not (_is_finite(speedup) and speedup >= 1):
        raise UserError(f"must be a number of at least 1, not {speedup!r}", setting="speedup")
    if max_drop is not None and not (_is_finite(max_drop) and max_drop >= 0):
        raise UserError(f"must be a number of at least 0, not {max_drop!r}", setting="max_drop")


def _is_finite(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
