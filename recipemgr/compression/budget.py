"""Whether a candidate will stay within the accuracy budget on data that the search never saw."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor, nn

from recipemgr.compression.samples import Samples
from recipemgr.compression.scoring import Function, Losses, SampleScorer
from recipemgr.errors import UserError
from recipemgr.model.calling import copy_model
from recipemgr.utils.text import counted

_RISK = 0.1  # of accepting a candidate that is over the budget
_PLAIN = 3.0  # standard errors, from which the confirmation needs no more samples
# Of the budget, on the choosing samples. Among so few, some close calls may double the drop.
_WORTH_CONFIRMING = 3.0
_LEAST_CONFIRMING = 128  # and three times as many decisions, as few of those are close calls
_LEAST_SAMPLES, _LEAST_DECISIONS = 32, 128
_TURNED = 25
_DOUBT = 0.3  # by about this share the smooth drop may miss the true one
_MARGIN = 4 / 3  # on what a user's `evaluate` has measured
_ALIKE = 8  # candidates whose smooth drops are within this factor show the trend of `evaluate`

Evaluate = Callable[[nn.Module], float]
Export = Callable[[], Function | None]  # gives what runs a model's exported file


class Verdict(NamedTuple):
    """What a candidate loses, and whether that is little enough.

    Attributes:
        usage: The share of the budget that it may use on new data. Up to 1 it is accepted.
        worst: The points that it may lose there.
        drop: The points that it lost on the samples.
        interval: Where its true drop lies, with a confidence of 90% at each end.
    """

    usage: float
    worst: float
    drop: float
    dense_score: float
    interval: tuple[float, float] | None = None
    samples: int | None = None


class Judge:
    """Scores a candidate on the choosing samples, and if it passes there, on the confirming ones.

    Each further candidate that is confirmed is held to a wider interval, as one of several may
    pass by luck.
    """

    def __init__(
        self, scorer: SampleScorer, max_drop: float | None, preferred_drop: float | None = None
    ) -> None:
        self.scorer, self._max_drop, self._confirmed = scorer, max_drop, 0
        self._preferred_drop = preferred_drop
        self.score_name = scorer.name
        # A model that is just over its budget loses about this much on a sample that it turns.
        budget = 1 if max_drop is None else max_drop
        self._least = scorer.is_of_decisions * _TURNED * min(budget, math.sqrt(budget))

    def verdict(
        self, model: nn.Module, export: Export = lambda: None, is_final: bool = False
    ) -> Verdict:
        """Judge a model. Without a budget, only the final one needs the confirming samples."""
        verdict = self._judged(model, export, is_final)
        if self._preferred_drop is None or not self._max_drop or not verdict.worst:
            return verdict
        # The first model that loses anything is the base, which stays accepted if it was.
        lower, self._preferred_drop = max(self._preferred_drop, verdict.worst), None
        self._max_drop = min(self._max_drop, lower)
        return verdict._replace(usage=max(verdict.usage, _usage(verdict.worst, self._max_drop)))

    def _judged(self, model: nn.Module, export: Export, is_final: bool) -> Verdict:
        verdict = self._verdict(losses := self.scorer.choosing(model))
        if not is_final and (self._max_drop is None or verdict.usage > _WORTH_CONFIRMING):
            return verdict
        least = _LEAST_CONFIRMING * (3 if self.scorer.is_of_decisions else 1)
        for losses in self.scorer.confirming(model, export()):
            if self._max_drop is not None and len(losses.smooth) >= least:
                low, high = interval_of(losses.smooth, _PLAIN, least=self._least)
                if low > self._max_drop or max(high, _mean(losses.measured)) < self._max_drop:
                    break
        verdict = self._verdict(losses)
        self._confirmed += 0.5 < verdict.usage < 1.5  # a plainer case leaves nothing to luck
        if (usage := _usage(verdict.drop, self._max_drop)) > max(verdict.usage, 1):
            return verdict._replace(usage=usage, worst=verdict.drop)  # the labels have a veto
        return verdict

    def of_dense(self) -> Verdict:
        """Score the dense model itself."""
        scores = self.scorer.of_dense()
        return Verdict(0.0, 0.0, 0.0, _mean(scores), (0.0, 0.0), len(scores))

    def _verdict(self, losses: Losses) -> Verdict:
        """Work out the verdict of all confirming samples, if they are like these."""
        quantile = NormalDist().inv_cdf(1 - _RISK / (1 + self._confirmed / 2))
        smooth, drop, count = _mean(losses.smooth), _mean(losses.measured), len(losses.smooth)
        # Labels tell the truth, but only many of them are as precise as the smooth drop.
        noise = max(float(losses.measured.var(correction=0)), 100 * smooth) / count
        doubt = (_DOUBT * smooth) ** 2
        shift = (drop - smooth) * doubt / (doubt + noise) if doubt else 0.0
        bias = _DOUBT * smooth * self.scorer.foresees
        bounds = partial(interval_of, losses.smooth, quantile, least=self._least, bias=bias)
        (low, high), every = bounds(), self.scorer.confirming_samples
        # What any candidate must allow for is left out, so that usage is proportional to the drop.
        worst, fixed = bounds(every)[1] + shift, self._least / every
        usage = _usage(worst - fixed, self._max_drop and max(self._max_drop - fixed, 0))
        interval = min(low + shift, drop), max(high + shift, drop)
        return Verdict(usage, worst, drop, _mean(losses.dense), interval, count)


class EvaluateJudge:
    """Scores by the user's function, whose one number says nothing of its noise.

    A candidate that is luckier than the trend of those like it is judged by that trend, and a
    margin is kept on top.
    """

    score_name = "score"

    def __init__(
        self, scorer: SampleScorer, max_drop: float | None, evaluate: Evaluate, dense: nn.Module
    ) -> None:
        self.scorer, self._max_drop, self._evaluate = scorer, max_drop, evaluate
        self._seen: list[tuple[float, float]] = []
        self.dense_score = self._score(dense)
        if not math.isfinite(self.dense_score):
            raise UserError(f"gives {self.dense_score} for the dense model", setting="evaluate")

    def verdict(self, model: nn.Module, export: Export = lambda: None) -> Verdict:
        drop = worst = self.dense_score - self._score(model)
        if self._max_drop is not None and math.isfinite(drop):
            smooth = _mean(self.scorer.choosing(model).smooth)
            self._seen.append((smooth, drop))
            alike = [pair for pair in self._seen if smooth / _ALIKE <= pair[0] <= smooth * _ALIKE]
            expected, dropped = map(sum, zip(*alike, strict=True))
            worst = _MARGIN * max(drop, smooth * dropped / expected if expected else 0)
        return Verdict(_usage(worst, self._max_drop), worst, drop, self.dense_score)

    def of_dense(self) -> Verdict:
        return Verdict(0.0, 0.0, 0.0, self.dense_score)

    def _score(self, model: nn.Module) -> float:
        with torch.no_grad():
            score = self._evaluate(copy_model(model, "compressing"))  # it may change what it gets
        try:
            return float(score)
        except (TypeError, ValueError, RuntimeError):
            problem = f"must return one number, not a {type(score).__name__}"
            raise UserError(problem, setting="evaluate") from None


def check_enough(samples: Samples, scorer: SampleScorer) -> None:
    """Refuse samples that are too few to tell a drop from noise."""
    needed = _LEAST_DECISIONS if scorer.is_of_decisions else _LEAST_SAMPLES
    if samples.count < needed:
        raise UserError(
            f"cannot be judged on {counted(samples.count, 'sample')}: give at least "
            f"{needed}, and some hundreds to do well, or ask for a `speedup`",
            setting="max_drop",
        )


def interval_of(
    drops: Tensor, quantile: float, count: int | None = None, least: float = 0.0, bias: float = 0.0
) -> tuple[float, float]:
    """Bound the true mean of the drops, each way by ``quantile`` standard errors.

    Most samples lose nothing and a few lose much, so a mean that misses those few looks both small
    and certain. The bounds therefore allow for the skew (Johnson, JASA 73, 1978), and the upper
    one for one more such sample, which loses ``least`` or more. ``count`` asks what so many
    samples like these would give. ``bias`` is a standard error that all the drops share, and that
    more of them do not shrink.
    """
    count, mean = count or len(drops), _mean(drops)
    variance, third = (_mean((drops - mean) ** power) for power in (2, 3))
    error = quantile * math.sqrt(variance / max(count - 1, 1) + bias**2)
    skew = (2 * quantile**2 + 1) * third / (6 * variance * count) if variance else 0.0
    unseen = _mean(drops.clamp_min(0) ** 2) / _mean(drops.abs()) if variance else 0.0
    low = mean - error + min(skew, error / 2)
    return max(low, float(drops.min())), mean + error + max(skew, 0) + max(unseen, least) / count


def _mean(values: Tensor) -> float:
    return float(values.mean())


def _usage(drop: float, max_drop: float | None) -> float:
    if math.isnan(drop):
        return math.inf
    return 0.0 if max_drop is None else drop / (max_drop + 1e-9)
