"""What a candidate loses on each held-out sample, against the dense model's result on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from recipemgr.model.calibration import Calibration
from recipemgr.model.calling import LABELS, split_batch
from recipemgr.model.outputs import SCORE_NAMES, Metric, Reference, Rows, rows_of

_MASKED = -1e3  # a lower logit only rules its class out
_RIVALS = 3  # the classes among which a decision is taken to fall
_CHUNK = 64  # samples, after which the scoring may end
_SHARPNESSES = torch.logspace(0, 6, 61, base=2)  # factors on logits, to choose from
# On new data, a model that has learned its samples by heart has logits about twice too large.
_OVERCONFIDENCE = 2.0
_BY_LABELS = torch.logspace(-1.5, 1, 26, base=2)  # and further ones, which labels may choose
# A classifier is taken to be right so often, at least, on this share of its samples.
_SURE, _EASY = 0.995, 0.1

Function = Callable[..., Any]  # as a `Calibration` takes it


class Score(NamedTuple):
    """A task's own score.

    ``fn(batch, dense_output, output)`` gives a number for each sample of the batch, in points.
    If that rests on labels, ``smooth`` may be a less noisy score that needs none. It then steers
    the search, and the labels have a veto.
    """

    name: str
    fn: Callable[[Any, Any, Any], Tensor]
    smooth: Callable[[Any, Any, Any], Tensor] | None = None


class Losses(NamedTuple):
    """A candidate's results, with a number for each sample in each field.

    Attributes:
        smooth: The points that it is expected to lose, judged by its outputs alone.
        dense: The dense model's score.
        measured: The points of that score that it lost. Without labels these are ``smooth``.
    """

    smooth: Tensor
    dense: Tensor
    measured: Tensor

    @classmethod
    def joined(cls, parts: Sequence[Losses]) -> Losses:
        return cls(*(torch.cat(field).double() for field in zip(*parts, strict=True)))


class SampleScorer:
    """Compares models with the dense one. It runs that only on the samples that are asked for.

    Args:
        reference: The dense model's outputs on the choosing samples.
        variations: Of the confirming samples, if it was sure of all those. Each sample then loses
            the mean of what its variations lose.
        spare: More samples to confirm on, until ``before_training``.
    """

    def __init__(
        self,
        reference: Reference,
        confirming: Calibration,
        score: Score | None,
        variations: Sequence[Calibration] = (),
        spare: Calibration | None = None,
    ) -> None:
        self._reference, self._score = reference, score
        self._sharpnesses = _SHARPNESSES / (_OVERCONFIDENCE if variations else 1)
        self._chunks = list(zip(*map(_in_chunks, variations or [confirming]), strict=True))
        self._held_out = len(self._chunks)
        self._chunks += zip(_in_chunks(spare)) if spare else ()
        self._references: dict[int, list[Reference]] = {}
        self._dense_outputs: dict[int, Any] = {}

    @property
    def confirming_samples(self) -> int:
        return sum(sum(views[0].sizes) for views in self._chunks)

    def before_training(self) -> None:
        """Give up the spare samples, as the next candidates will have been trained on them."""
        del self._chunks[self._held_out :]

    @property
    def name(self) -> str:
        if self._score is not None:
            return self._score.name
        return "top-1 (%)" if self.uses_labels else SCORE_NAMES[self._reference.kind]

    @property
    def is_of_decisions(self) -> bool:
        """Whether a sample is one choice of a class, which says less than many or than a vector."""
        reference = self._reference
        rows = sum(len(own.values) for batch in reference.expected for own in batch.values())
        return reference.kind == "logits" and rows < 4 * sum(reference.calibration.sizes)

    @property
    def foresees(self) -> bool:
        """Whether the smooth drop is only a forecast of the accuracy that will be lost."""
        return self._score is None and self.is_of_decisions

    @cached_property
    def uses_labels(self) -> bool:
        """Whether the batches have class labels, and these are of the model's own classes."""
        reference = self._reference
        if self._score or reference.kind != "logits" or len(reference.metrics) != 1:
            return False
        parts = [reference.calibration, *(views[0] for views in self._chunks)]
        if any(_labels(part) is None for part in parts):
            return False
        labels, logits = _labels(reference.calibration), _only_output(reference.expected)
        if labels is None or len(labels) != len(logits) or not _are_among(labels, logits.shape[1]):
            return False
        chances = next(iter(reference.metrics.values())).logits(logits).softmax(1)
        halfway = (1 / logits.shape[1] + chances.amax(1).mean()) / 2  # from guessing to its claim
        return bool((logits.argmax(1) == labels).float().mean() >= halfway)

    @cached_property
    def _sharpness(self) -> float:
        """The factor on the logits that makes the dense model as sure as it should be.

        A model that is right more often than it claims also loses more than it would expect.
        """
        reference = self._reference
        widths = {rows.values.shape[1] for batch in reference.expected for rows in batch.values()}
        if not self.is_of_decisions or len(reference.metrics) != 1 or len(widths) != 1:
            return 1.0
        (metric,) = reference.metrics.values()
        logits = metric.logits(_only_output(reference.expected))
        for guess in self._sharpnesses.tolist():
            if (guess * logits).softmax(1).amax(1).nanquantile(1 - _EASY) >= _SURE:
                break
        if not self.uses_labels or (labels := _labels(reference.calibration)) is None:
            return float(guess)
        losses = [cross_entropy(guess * s * logits, labels.long()) for s in _BY_LABELS]
        # The second term holds the factor near the guess where the samples are few.
        costs = len(labels) * torch.stack(losses) + 2 * _BY_LABELS.log().square()
        return float(guess * _BY_LABELS[costs.argmin()])

    def of_dense(self) -> Tensor:
        """Score the dense model on each of the choosing samples."""
        reference = self._reference
        if self._score is not None:
            return self.choosing(reference.calibration.model).dense
        if not self.uses_labels:
            return torch.full([sum(reference.calibration.sizes)], 100.0)
        return _hits(reference.expected, reference.calibration)

    def choosing(self, model: nn.Module) -> Losses:
        return Losses.joined([self._losses(self._reference, model)])

    def confirming(self, model: nn.Module, function: Function | None) -> Iterator[Losses]:
        """Yield the losses on ever more of the confirming samples, which ``function`` may run."""
        parts = []
        for number, views in enumerate(self._chunks):
            if number not in self._references:
                self._references[number] = [self._reference.over(view) for view in views]
            each = [self._losses(own, model, function) for own in self._references[number]]
            parts.append(Losses(*torch.stack([torch.stack(own) for own in each]).mean(0)))
            yield Losses.joined(parts)

    def _losses(
        self, reference: Reference, model: nn.Module, function: Function | None = None
    ) -> Losses:
        data, found, points = replace(reference.calibration, model=model, function=function), [], []
        with data.inference():
            for batch in data.batches:
                rows = rows_of(data, batch, output := data.output(batch))
                found.append({name: _on_cpu(own) for name, own in rows.items()})
                if self._score is not None:
                    dense = self._dense_output(reference.calibration, batch)
                    scores = self._score.fn, self._score.smooth or self._score.fn
                    each = [fn(batch, dense, own) for fn in scores for own in (dense, output)]
                    points.append(torch.stack(each).cpu())
        if points:
            theirs, ours, smooth_theirs, smooth_ours = torch.cat(points, 1)
            return Losses(smooth_theirs - smooth_ours, theirs, theirs - ours)
        smooth = _smooth_drops(reference, found, self._sharpness)
        if not self.uses_labels:
            return Losses(smooth, torch.full_like(smooth, 100), smooth)
        theirs, ours = (_hits(outputs, data) for outputs in (reference.expected, found))
        return Losses(smooth, theirs, theirs - ours)

    def _dense_output(self, data: Calibration, batch: Any) -> Any:
        if id(batch) not in self._dense_outputs:
            with data.inference():
                self._dense_outputs[id(batch)] = data.output(batch)
        return self._dense_outputs[id(batch)]


def _smooth_drops(
    reference: Reference, found: Sequence[Mapping[str, Rows]], sharpness: float
) -> Tensor:
    metrics = dict(reference.metrics)
    for name, metric in reference.metrics.items():
        if metric.kind == "logits":
            pairs = [
                (metric.logits(theirs[name].values), metric.logits(ours[name].values))
                for theirs, ours in zip(reference.expected, found, strict=True)
                if name in theirs and name in ours
            ]
            metrics[name] = _Smoothed(**vars(metric), sharpness=sharpness, gain=_gain(pairs))
    return (100 - replace(reference, metrics=metrics).compare_rows(found).scores).clamp_min(0)


@dataclass(frozen=True)
class _Smoothed(Metric):
    """Scores logits by a smooth form of the expected drop in accuracy.

    Only a sample whose top class changes has an expected drop, so a few samples decide its mean.
    Let the lead of the top class over its rival be spread evenly near zero, and change by noise of
    variance v. Then the expected drop averages v / 4, and the squared change of the two classes'
    probabilities v / 3, over their sum. That one counts every close call, and needs about a
    quarter of the samples.
    """

    sharpness: float = 1.0
    gain: float = 1.0

    def scores(self, expected: Tensor, found: Tensor) -> Tensor:
        theirs, ours = (self.logits(rows) for rows in (expected.to(found), found))
        before, after = ((self.sharpness * x).softmax(1) for x in (theirs, self.gain * ours))
        # What moves among a thousand unlikely classes turns no decision.
        rivals = (before + after).topk(min(before.shape[1], _RIVALS)).indices
        mass = before.gather(1, rivals).sum(1)
        before, after = (normalize(p.gather(1, rivals), p=1) for p in (before, after))
        both = before.topk(min(before.shape[1], 2)).values.sum(1).clamp_min(0.5)
        return 100 * (1 - (0.75 * mass * (before - after).square().sum(1) / both).clamp_max(1))


def _gain(pairs: Sequence[tuple[Tensor, Tensor]]) -> float:
    """Find the factor that gives a candidate's logits the spread of the dense model's.

    Logits that all shrink alike keep their order, so that part of the change is taken out. It is
    one factor for all batches, as one that is fitted to a small batch would hide its errors too.
    """
    squares = torch.zeros(2, dtype=torch.float64)
    for theirs, ours in pairs:
        if theirs.shape == ours.shape:
            both = torch.stack([theirs, ours.to(theirs)]).where(theirs > _MASKED, torch.nan)
            squares += (both - both.nanmean(2, keepdim=True)).square().nansum((1, 2))
    return float((squares[0] / squares[1]).sqrt().nan_to_num(1).clamp(0.5, 2))


def _on_cpu(rows: Rows) -> Rows:
    return Rows(rows.values.cpu(), None if rows.owners is None else rows.owners.cpu())


def _only_output(batches: Sequence[Mapping[str, Rows]]) -> Tensor:
    return torch.cat([next(iter(rows.values())).values for rows in batches])


def _are_among(labels: Tensor, classes: int) -> bool:
    return bool(((labels >= 0) & (labels < classes)).all())


def _hits(outputs: Sequence[Mapping[str, Rows]], data: Calibration) -> Tensor:
    labels = _labels(data)
    assert labels is not None  # `uses_labels` has checked every batch
    return 100.0 * (_only_output(outputs).argmax(1) == labels)


def _labels(data: Calibration) -> Tensor | None:
    """Return the class of each sample, if every batch has those."""
    found = []
    for batch, size in zip(data.batches, data.sizes, strict=True):
        labels = split_batch(data.model, batch)[1]
        if isinstance(batch, Mapping):
            labels = next((batch[key] for key in LABELS if key in batch), None)
        if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.shape != (size,):
            return None
        found.append(labels.cpu())
    return torch.cat(found)


def _in_chunks(data: Calibration) -> Iterator[Calibration]:
    """Keep each batch whole, as a score may compare its samples with each other."""
    total = len(data.batches)
    count = min(max(sum(data.sizes) // _CHUNK, 1), total)
    for number in range(count):
        part = slice(total * number // count, total * (number + 1) // count)
        yield replace(data, batches=data.batches[part])
