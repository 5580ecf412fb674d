"""The candidates that a search has built, and the best of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from recipemgr.compression.budget import EvaluateJudge, Export, Judge, Verdict
from recipemgr.compression.candidates import Built
from recipemgr.compression.levers import LEVERS
from recipemgr.compression.levers.resolution import side_of
from recipemgr.compression.plan import DENSE, CompressionPlan
from recipemgr.compression.profiler import Profiler, Timing
from recipemgr.compression.progress import EXPORT, TRIAL
from recipemgr.compression.result import Candidate, Compressed
from recipemgr.errors import UserError, warn
from recipemgr.export.runtime import RUNTIME_NAMES
from recipemgr.model.calling import device_of
from recipemgr.model.precision import has_fast_bfloat16

# A step of recovery takes at most as long as running so many samples, and so many in bfloat16.
_STEP, _ROUGH_STEP = 64, 40
_LEAST_STEPS = 20
_SPARE = 0.85  # of the time that is planned for training, as its pace varies
_FIXED = 0.4  # the share of a step that smaller shapes do not shorten, such as the teacher's


class ShapeError(Exception):
    """The model does not run, or cannot be exported, with the shapes that ``levers`` gave it."""

    def __init__(self, levers: list[str]) -> None:
        super().__init__(" and ".join(levers))
        self.levers = levers


@contextmanager
def _blaming_shapes(plan: CompressionPlan) -> Iterator[None]:
    """A model's code may count on a width or a depth in ways that only show once it is changed."""
    try:
        yield
    except (UserError, RuntimeError, ValueError, LookupError, AssertionError) as error:
        if levers := [lever.name for lever in LEVERS if lever.reshapes and plan.of(lever.name)]:
            raise ShapeError(levers) from error
        raise


@dataclass
class Tried:
    """What is known of a candidate. Its model is not kept, unless it is the best."""

    plan: CompressionPlan
    verdict: Verdict
    timing: Timing | None = None
    training_seconds: float = 0.0
    seconds: float = 0.0  # all others that it took

    @property
    def latency(self) -> float:
        return self.timing.latency if self.timing else self.plan.latency


class Trials:
    """Builds, judges and times the plans that a search asks about.

    Attributes:
        best: The fastest model that was accepted.
    """

    def __init__(self, profiler: Profiler, judge: Judge | EvaluateJudge) -> None:
        self.profiler, self.progress, self._builder = profiler, profiler.progress, profiler.builder
        self._judge, self.best = judge, self._builder.build(DENSE)
        self.tried = {DENSE: Tried(DENSE, judge.of_dense())}
        is_rough = has_fast_bfloat16(device_of(self._builder.model) or torch.device("cpu"))
        self._step_seconds = (_ROUGH_STEP if is_rough else _STEP) * self._builder.seconds_a_sample

    def usage(self, plan: CompressionPlan) -> float:
        """Try a plan, and return the share of the accuracy budget that it uses."""
        if plan not in self.tried:
            name, start = self._builder.name(plan), self.progress.elapsed
            is_light = plan == self.profiler.int8
            self.progress.step(f"Trying {name}", 0 if plan.steps else EXPORT if is_light else TRIAL)
            with _blaming_shapes(plan):
                built = self._builder.build(plan, self.progress.check)
                verdict = self._judge.verdict(*self._to_judge(built))
                timing = self._timing(built) if verdict.usage <= 1 else None
            besides = self.progress.elapsed - start - built.training_seconds
            self.tried[plan] = Tried(plan, verdict, timing, built.training_seconds, besides)
            outcome = "" if verdict.usage <= 1 else ", which may be too much on new data"
            self.progress.say(f"{name} loses {verdict.drop:.3g}{outcome}")
            self._consider(plan)
        return self.tried[plan].verdict.usage

    def _to_judge(self, built: Built) -> tuple[nn.Module, Export]:
        return self._builder.on_whole_images(built), partial(self.profiler.exported, built)

    def _consider(self, plan: CompressionPlan) -> None:
        """Keep the model that was just built, if it is the fastest within the budget."""
        tried, best = self.tried[plan], self.tried[self.best.plan]
        if tried.verdict.usage > 1:
            return
        # Where the clock contradicts the table, the machine's load may have changed in between.
        expected = plan.latency < best.plan.latency
        if (
            plan.latency < 1
            and best.plan.latency < 1
            and (tried.latency < best.latency) != expected
        ):
            tried.timing, best.timing = self.profiler.timings(self._built(plan), self.best)
        if tried.latency < best.latency:
            self.keep(plan)

    def keep(self, plan: CompressionPlan) -> None:
        self.best = self._built(plan)

    def recovered(self, plan: CompressionPlan, share: float) -> CompressionPlan | None:
        """Try a plan with as much training as fits in a share of the time left, if any does."""
        besides = max(each.seconds for each in self.tried.values())
        seconds = _SPARE * (share * self.progress.seconds_to_spend - besides)
        work = _FIXED + (1 - _FIXED) * plan.size
        steps = int(seconds / (work * self._step_seconds))
        if steps < _LEAST_STEPS or (share < 1 and seconds < besides):
            return None
        self._judge.scorer.before_training()
        self.usage(plan := dataclasses.replace(plan, steps=steps))
        if trained := self.tried[plan].training_seconds:
            self._step_seconds = trained / (work * steps)
        return plan

    def latency(self, plan: CompressionPlan) -> float:
        """Try a plan, and time its exported file."""
        self.usage(plan)
        if (tried := self.tried[plan]).timing is None:
            with _blaming_shapes(plan):
                tried.timing = self._timing(self._built(plan))
        return tried.latency

    def _timing(self, built: Built) -> Timing:
        profiler = self.profiler
        return profiler.base_timing if built.plan == profiler.base else profiler.timing(built)

    def _built(self, plan: CompressionPlan) -> Built:
        return self.best if plan == self.best.plan else self._builder.build(plan)

    def confirm(self, plan: CompressionPlan) -> None:
        """Score a plan on the samples that had no part in choosing it."""
        if plan != DENSE and isinstance(self._judge, Judge):
            judged = self._to_judge(self._built(plan))
            self.tried[plan].verdict = self._judge.verdict(*judged, is_final=True)

    def best_so_far(self) -> Compressed | None:
        """Return the best candidate as it stands, at once."""
        return None if self.best.plan == DENSE else self.result(self.best.plan)

    def result(self, plan: CompressionPlan) -> Compressed:
        built, tried = self._built(plan), self.tried[plan]
        for message in built.warnings:
            warn(message)
        verdict, timings = tried.verdict, [tried.timing, *(t.timing for t in self.tried.values())]
        of_int8 = next((timing.of_int8 for timing in timings if timing), None)
        candidates = {p: self._candidate(t, verdict.dense_score) for p, t in self.tried.items()}
        chosen = candidates[plan]
        return Compressed(
            built.model,
            chosen.recipe,
            chosen.speedup,
            chosen.score,
            sorted(candidates.values(), key=lambda each: each.speedup),
            self._judge.score_name,
            verdict.dense_score,
            of_int8 and of_int8 / tried.latency,
            verdict.interval,
            verdict.samples,
            side_of(plan),
        )

    def _candidate(self, tried: Tried, dense_score: float) -> Candidate:
        name, score = self._builder.name(tried.plan), dense_score - tried.verdict.drop
        is_timed, speedup = tried.timing is not None or tried.plan == DENSE, 1 / tried.latency
        heading = (
            f"Written by recipemgr's search: {name}. Its score went from {dense_score:.4g} to "
            f"{score:.4g}. Where it was measured, it was {'' if is_timed else 'about '}"
            f"{speedup:.2f} times as fast in {RUNTIME_NAMES[self.profiler.runtime]} as the dense "
            "float model in ONNX Runtime."
        )
        return Candidate(name, speedup, score, self._builder.recipe(tried.plan, heading), is_timed)
