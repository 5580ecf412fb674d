"""From a goal to a compressed model and its recipe."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from recipemgr.compression.budget import EvaluateJudge, Judge, check_enough
from recipemgr.compression.candidates import CandidateBuilder
from recipemgr.compression.goals import meet
from recipemgr.compression.profiler import Profiler
from recipemgr.compression.progress import SearchProgress
from recipemgr.compression.result import Compressed, Interrupted
from recipemgr.compression.scoring import SampleScorer, Score
from recipemgr.compression.trials import Trials
from recipemgr.errors import UserError
from recipemgr.export.runtime import Runtime
from recipemgr.model.outputs import Kind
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
    minutes: float | None = None,
    preferred_drop: float | None = None,
    validation_dataloader: Iterable[Any] | None = None,
    output_kind: Kind | None = None,
    score: Score | None = None,
    timing_inputs: Sequence[Any] = (),
    resolutions: Sequence[int] = (),
    runtime: Runtime = "engine",
    threads: int = 1,
    cache_dir: StrPath | None = None,
    quiet: bool = False,
) -> Compressed:
    """Search for the recipe that meets a goal on this machine's CPU.

    It measures what each part of the model costs, and what pruning or quantizing it does to the
    outputs, and combines the choices that change them least. Needs the ``onnx`` extra, ``engine``
    for that runtime, and ``shrink`` to cut channels.

    Args:
        model: A trained float model. It is left unchanged.
        calibration_dataloader: Batches of inputs, or of (inputs, labels), in a random order. The
            first ones are fitted on, and later ones are held out to judge by. A few hundred
            samples are enough, and more let the search go further.
        example_input: The input to export and time the model on. By default, the first sample.
        evaluate: Gives a model's score, for which higher is better. By default each held-out
            sample's output is compared with the dense model's, in points out of 100.
        speedup: How many times as fast as the dense float model in ONNX Runtime it must be.
        max_drop: How much of the score it may lose on new data. Without ``speedup``, the result
            is the fastest model within that.
        minutes: How long the whole search may take. With it, candidates are also trained to give
            the dense model's outputs, which needs no labels. Without it nothing is trained.
        preferred_drop: A lower drop to stay within. If INT8 alone loses more, that is the limit.
        validation_dataloader: Batches to judge by, such as those that the model was not trained on.
        output_kind: ``"logits"``, ``"embeddings"``, ``"values"`` or ``"ranking"``, if it is not
            to be guessed.
        score: A name, and a function of (batch, dense output, output) that scores each sample.
        timing_inputs: Several inputs, such as texts of unlike lengths, to time the model on.
        resolutions: Lower sides, in pixels, at which a model of images may be run.
        runtime: Where the file will run: ``"engine"``, which skips zeros, or ``"onnxruntime"``.
        threads: How many threads it will run on. The dense model is timed on as many.
        cache_dir: A folder in which to keep the measurements for another goal. By default they
            last as long as ``model``.
        quiet: Whether to show no progress.

    Returns:
        The model, its recipe, its speed over float and dense INT8, its drop, and all candidates.

    Raises:
        UserError: If there is no goal, if the samples are too few to judge ``max_drop`` by, if the
            model is quantized or cannot be exported, or if the goal cannot be met. That message
            names the nearest goal that can.
        Interrupted: On Ctrl-C. It is a ``KeyboardInterrupt`` with the best ``result`` so far.

    Example:
        >>> result = compress(model, loader, speedup=3)  # doctest: +SKIP
        >>> export_onnx(result.model, images[:1], "model.onnx")  # doctest: +SKIP
    """
    check_goal(speedup, max_drop, minutes)
    if not isinstance(model, nn.Module):
        raise UserError(f"must be a torch.nn.Module, not a {type(model).__name__}", setting="model")
    if evaluate is not None and not callable(evaluate):
        raise UserError("must be a function from a model to its score", setting="evaluate")
    if evaluate is not None and (score, preferred_drop) != (None, None):
        raise UserError("give `evaluate` or `score` and `preferred_drop`, not both")
    for side in resolutions:
        if isinstance(side, bool) or not isinstance(side, int) or side < 1:
            raise UserError(f"must be whole numbers of pixels, not {side!r}", setting="resolutions")
    progress, trials = SearchProgress(Reporter(quiet), minutes), None
    try:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.random.fork_rng(devices=[]))
            stack.enter_context(progress.shown())
            builder = CandidateBuilder(
                model,
                calibration_dataloader,
                example_input,
                validation=validation_dataloader,
                trains=minutes is not None,
                kind=output_kind,
            )
            profiler = Profiler(
                builder,
                model,
                progress,
                runtime=runtime,
                threads=threads,
                cache_dir=cache_dir,
                timing_inputs=timing_inputs,
                resolutions=resolutions,
            )
            stack.callback(profiler.close)
            samples = builder.samples
            scorer = SampleScorer(
                builder.reference, samples.confirming, score, samples.variations, samples.spare
            )
            judge: Judge | EvaluateJudge = Judge(scorer, max_drop, preferred_drop)
            if evaluate is not None:
                judge = EvaluateJudge(scorer, max_drop, evaluate, builder.model)
            elif max_drop is not None:
                check_enough(samples, scorer)
            trials = Trials(profiler, judge)
            return meet(trials, speedup, max_drop, recovers=minutes is not None)
    except KeyboardInterrupt:
        raise Interrupted(trials.best_so_far() if trials else None) from None


def check_goal(speedup: float | None, max_drop: float | None, minutes: float | None = None) -> None:
    if minutes is not None and not (_is_finite(minutes) and minutes > 0):
        raise UserError(f"must be a number above 0, not {minutes!r}", setting="minutes")
    if speedup is None and max_drop is None:
        raise UserError("give a goal: `speedup`, `max_drop` or both")
    if speedup is not None and not (_is_finite(speedup) and speedup >= 1):
        raise UserError(f"must be a number of at least 1, not {speedup!r}", setting="speedup")
    if max_drop is not None and not (_is_finite(max_drop) and max_drop >= 0):
        raise UserError(f"must be a number of at least 0, not {max_drop!r}", setting="max_drop")


def _is_finite(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
