"""The candidates that a search builds, and the choice among them."""

from __future__ import annotations

import math
from collections.abc import Callable

from torch import nn

from recipemgr.compression import search
from recipemgr.compression.plan import DENSE, CompressionPlan
from recipemgr.compression.profiler import Profiler
from recipemgr.compression.result import Candidate, Compressed
from recipemgr.errors import UserError, warn
from recipemgr.export.runtime import RUNTIME_NAMES
from recipemgr.model.calling import copy_model
from recipemgr.model.outputs import SCORE_NAMES

_AS_FAST = 1.02  # a smaller gain may be noise, and is not worth any accuracy
_HARMLESS = 0.02  # no layer is measured if the base is fast enough, and its distance is less


class Trials:
    """Builds, scores and times the plans that the search asks about."""

    def __init__(
        self,
        profiler: Profiler,
        evaluate: Callable[[nn.Module], float] | None,
        max_drop: float | None,
    ) -> None:
        self._profiler, self._builder = profiler, profiler.builder
        self._evaluate, self._max_drop = evaluate, max_drop
        self._score_name = "score" if evaluate else SCORE_NAMES[profiler.reference.kind]
        self._tried: dict[CompressionPlan, Candidate] = {}
        self._dense = self._candidate(DENSE)
        if not math.isfinite(self._dense.score):
            raise UserError(f"gives {self._dense.score} for the dense model", setting="evaluate")

    def meet(self, speedup: float | None) -> Compressed:
        """Search for the model that meets the goal."""
        profiler, max_drop = self._profiler, self._max_drop
        if speedup is not None:
            chosen = self._for_speedup(speedup)
            if max_drop is None or self._usage(chosen) <= 1:
                return self._result(chosen)
        first = search.Trial(profiler.table.plan_of(profiler.base.settings), 0.0)
        search.for_budget(
            profiler.table, first._replace(usage=self._usage(first.plan)), self._usage
        )
        good = {plan: each for plan, each in self._tried.items() if self._usage(plan) <= 1}
        most = max(each.speedup for each in good.values())
        if speedup is not None and most < speedup:
            raise UserError(
                f"at {speedup:g} times the speed the model loses "
                f"{self._dense.score - self._candidate(chosen).score:.3g}, more than {max_drop:g}. "
                f"The nearest within that is {search.safe_goal(most):g} times. To go further"
                ", train by the recipe of `recipemgr init --speedup`"
            )
        enough = speedup or most / _AS_FAST
        chosen = max((p for p in good if good[p].speedup >= enough), key=lambda p: good[p].score)
        if chosen == DENSE:
            warn(
                f"no faster model stays within a drop of {max_drop:g}, so the result is the model "
                f"as it was{self._nearest_faster()}"
            )
        return self._result(chosen)

    def _for_speedup(self, speedup: float) -> CompressionPlan:
        profiler = self._profiler
        if self._dense.speedup >= speedup:
            return DENSE
        if self._candidate(profiler.base).speedup >= speedup:
            distance = profiler.reference.compare(self._builder.build(profiler.base).model).distance
            if distance < _HARMLESS:
                return profiler.base
        return search.for_speedup(
            profiler.table,
            speedup,
            profiler.simulated_latency,
            lambda plan: 1 / self._candidate(plan).speedup,
        )

    def _usage(self, plan: CompressionPlan) -> float:
        return (self._dense.score - self._candidate(plan).score) / ((self._max_drop or 0) + 1e-9)

    def _nearest_faster(self) -> str:
        faster = [c for c in self._tried.values() if c.speedup > _AS_FAST * self._dense.speedup]
        if not faster:
            return ""
        best = max(faster, key=lambda each: each.score)
        return (
            f". The nearest is {best.name}, which is {best.speedup:.2f} times as fast and loses "
            f"{self._dense.score - best.score:.3g} in {self._score_name}"
        )

    def _candidate(self, plan: CompressionPlan) -> Candidate:
        if plan not in self._tried:
            profiler, name = self._profiler, self._builder.name(plan)
            profiler.reporter.say(f"Trying {name}")
            score = self._score(self._builder.build(plan).model)
            speedup = 1 / profiler.measured_latency(plan)
            profiler.reporter.say(f"{name}: {speedup:.2f} times as fast, score {score:.4g}")
            before = self._tried[DENSE].score if self._tried else score
            heading = (
                f"Written by recipemgr's search: {name}. Its score went from {before:.4g} to "
                f"{score:.4g}. Where it was measured, it was {speedup:.2f} times as fast in "
                f"{RUNTIME_NAMES[profiler.runtime]} as the dense float model in ONNX Runtime."
            )
            self._tried[plan] = Candidate(name, speedup, score, self._builder.recipe(plan, heading))
        return self._tried[plan]

    def _score(self, model: nn.Module) -> float:
        if self._evaluate is None:
            return self._profiler.reference.compare(model).score
        score = self._evaluate(copy_model(model, "compressing"))  # it may change what it gets
        try:
            return float(score)
        except (TypeError, ValueError, RuntimeError):
            problem = f"must return one number, not a {type(score).__name__}"
            raise UserError(problem, setting="evaluate") from None

    def _result(self, plan: CompressionPlan) -> Compressed:
        chosen, built = self._candidate(plan), self._builder.build(plan)
        for message in built.warnings:
            warn(message)
        candidates = sorted(self._tried.values(), key=lambda each: each.speedup)
        return Compressed(
            built.model, chosen.recipe, chosen.speedup, chosen.score, candidates, self._score_name
        )
