"""From a goal to a compressed model and its recipe."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from recipemgr.compression import search as goals
from recipemgr.compression.candidates import DENSE, Workshop
from recipemgr.compression.latency import RUNTIME_NAMES, Runtime
from recipemgr.compression.plan import Allocation
from recipemgr.compression.progress import Progress
from recipemgr.compression.result import Candidate, Compressed
from recipemgr.compression.samples import Samples, agreement
from recipemgr.errors import UserError, warn
from recipemgr.model.calling import copy_model
from recipemgr.utils.files import StrPath

__all__ = ["compress"]

_AS_FAST = 1.02  # a smaller gain may be noise, and is not worth any accuracy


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
    picks the least harmful choices that are fast enough. Needs the ``onnx`` extra, ``engine`` for
    that runtime, and ``shrink`` to cut channels.

    Args:
        model: A trained float model. It is left unchanged.
        calibration_dataloader: Batches of inputs, or of (inputs, labels). The first 512 samples
            or so are used, and a few hundred are enough.
        example_input: The input to export and time the model on. By default, the first sample.
        evaluate: Gives a model's score, for which higher is better. By default the score is how
            often the top class is the dense model's, in percent, on the last quarter of the
            batches, which then stay out of calibration.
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
        samples = Samples.draw(model, calibration_dataloader)
        if evaluate is None and len(samples.batches) == 1:
            warn("with only one batch none can be held out, so the score is too high: give more")
        workshop = Workshop(
            model,
            samples,
            example_input,
            holds_out=evaluate is None,
            runtime=runtime,
            threads=threads,
            cache=cache_dir,
            progress=Progress(quiet),
        )
        return _Trials(workshop, evaluate).meet(speedup, max_drop)


def check_goal(speedup: float | None, max_drop: float | None) -> None:
    if speedup is None and max_drop is None:
        raise UserError("give a goal: `speedup`, `max_drop` or both")
    if speedup is not None and not (_is_finite(speedup) and speedup >= 1):
        raise UserError(f"must be a number of at least 1, not {speedup!r}", setting="speedup")
    if max_drop is not None and not (_is_finite(max_drop) and max_drop >= 0):
        raise UserError(f"must be a number of at least 0, not {max_drop!r}", setting="max_drop")


def _is_finite(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


class _Trials:
    """The allocations that were built, each with its measured speed-up and score."""

    def __init__(self, workshop: Workshop, evaluate: Callable[[nn.Module], float] | None) -> None:
        self._workshop, self._evaluate = workshop, evaluate
        self._score_name = "agreement (%)" if evaluate is None else "score"
        self._tried: dict[Allocation, Candidate] = {}
        self._dense = self._note(DENSE, 1 / workshop.unchanged.time)
        if not math.isfinite(self._dense.score):
            raise UserError(f"gives {self._dense.score} for the dense model", setting="evaluate")

    def meet(self, speedup: float | None, max_drop: float | None) -> Compressed:
        workshop = self._workshop
        floor = -math.inf if max_drop is None else self._dense.score - max_drop - 1e-9
        if speedup is not None:
            if self._dense.speedup >= speedup:
                return self._result(DENSE)
            chosen = goals.for_speedup(workshop, speedup, workshop.bases, self._time)
            if max_drop is None or self._candidate(chosen).score >= floor:
                return self._result(chosen)

        goals.for_budget(workshop, lambda allocation: self._candidate(allocation).score >= floor)
        good = {a: each for a, each in self._tried.items() if each.score >= floor}
        most = max(each.speedup for each in good.values())
        if speedup is not None and most < speedup:
            raise UserError(
                f"at {speedup:g} times the speed the model loses "
                f"{self._dense.score - self._candidate(chosen).score:.3g}, more than {max_drop:g}. "
                f"The nearest within that is {goals.safe_goal(most):g} times. To go further"
                ", train by the recipe of `recipemgr init --speedup`"
            )
        enough = speedup or most / _AS_FAST
        chosen = max((a for a in good if good[a].speedup >= enough), key=lambda a: good[a].score)
        if chosen == DENSE:
            warn(
                f"no faster model stays within a drop of {max_drop:g}, so the result is the model "
                f"as it was{self._nearest_faster()}"
            )
        return self._result(chosen)

    def _nearest_faster(self) -> str:
        faster = [c for c in self._tried.values() if c.speedup > _AS_FAST * self._dense.speedup]
        if not faster:
            return ""
        best = max(faster, key=lambda each: each.score)
        return (
            f". The nearest is {best.name}, which is {best.speedup:.2f} times as fast and loses "
            f"{self._dense.score - best.score:.3g} in {self._score_name}"
        )

    def _time(self, allocation: Allocation) -> float:
        return 1 / self._candidate(allocation).speedup

    def _candidate(self, allocation: Allocation) -> Candidate:
        if allocation in self._tried:
            return self._tried[allocation]
        return self._note(allocation, 1 / self._workshop.measured_time(allocation))

    def _note(self, allocation: Allocation, speedup: float) -> Candidate:
        workshop = self._workshop
        name, score = workshop.label(allocation), self._score(workshop.built(allocation)[0])
        workshop.progress.say(f"{name}: {speedup:.2f} times as fast, score {score:.4g}")
        before = self._tried[DENSE].score if self._tried else score
        heading = (
            f"Written by recipemgr's search: {name}. Its score went from {before:.4g} to "
            f"{score:.4g}. Where it was measured, it was {speedup:.2f} times as fast in "
            f"{RUNTIME_NAMES[workshop.runtime]} as the dense float model in ONNX Runtime."
        )
        candidate = Candidate(name, speedup, score, workshop.recipe(allocation, heading))
        self._tried[allocation] = candidate
        return candidate

    def _score(self, model: nn.Module) -> float:
        workshop = self._workshop
        if self._evaluate is None:
            return agreement(workshop.dense_outputs, workshop.samples.outputs(model))
        score = self._evaluate(copy_model(model, "compressing"))  # it may change what it gets
        try:
            return float(score)
        except (TypeError, ValueError, RuntimeError):
            problem = f"must return one number, not a {type(score).__name__}"
            raise UserError(problem, setting="evaluate") from None

    def _result(self, allocation: Allocation) -> Compressed:
        workshop, chosen = self._workshop, self._candidate(allocation)
        # The bases that were built on the way show what pruning adds.
        for route in workshop.bases if len(self._tried) > 1 else ():
            if workshop.has_built(route.base) and route.base not in self._tried:
                self._note(route.base, 1 / route.time)
        model, messages = workshop.built(allocation)
        for message in messages:
            warn(message)
        candidates = sorted(self._tried.values(), key=lambda each: each.speedup)
        return Compressed(
            model, chosen.recipe, chosen.speedup, chosen.score, candidates, self._score_name
        )
