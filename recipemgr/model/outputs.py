"""Comparing a model's outputs with the dense model's, each output by what kind of thing it is.

=========== ===================== =========================================================
Kind        Distance, and loss    Score of a sample, 100 if nothing has changed
=========== ===================== =========================================================
logits      KL divergence         100 less the expected drop in accuracy, which is the dense
                                  model's probability of its top class less that of the new one
embeddings  1 less the cosine     100 times the cosine
values      Squared error over    100 less the distance in percent, so the mean is R squared
            the variance
ranking     As for values         Its term of Spearman's rank correlation, times 100
=========== ===================== =========================================================

An output is compared as rows: one for each sample, token or pixel, but none for padding.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.calibration import Calibration, real_rows
from recipemgr.model.calling import LABELS, leaves_in, split_batch
from recipemgr.model.dtypes import accumulation_dtype
from recipemgr.model.names import Targets, unwrap
from recipemgr.model.roles import roles_of

Kind = Literal["logits", "embeddings", "values", "ranking"]
SCORE_NAMES: dict[Kind, str] = {
    "logits": "expected agreement",
    "embeddings": "cosine",
    "values": "explained variance",
    "ranking": "rank correlation",
}

# What a Transformers model may return beside its predictions.
INNER_STATE = re.compile(r"(hidden_states?|attentions|past_key_values|router_logits)(\.|$)")
OVER_TOKENS = ("start_logits", "end_logits")  # their classes are the positions in the text
WRECKED = 0.5  # a comparison's error, above which the user is warned
_EMBEDDING_NAMES = re.compile("embed|hidden_state|pooler|feature")
_MOST_VALUES = 2**22  # kept of one output for one batch, as a language model's logits are huge
_WIDE = 32  # an embedding has at least so many features
_ENOUGH_ROWS = 16
_MASKED = -1e4


class Rows(NamedTuple):
    """One output for one batch: [row, feature], and the sample that each row is of, if known."""

    values: Tensor
    owners: Tensor | None


def predictions(output: Any) -> dict[str, Tensor]:
    """Name the float tensors of an output, leaving out losses, and inner states if it has more."""
    found = {
        ".".join(map(str, path)): leaf
        for path, leaf in leaves_in(output)
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dim()
        if not any("loss" in str(key) for key in path)
    }
    outer = {name: tensor for name, tensor in found.items() if not INNER_STATE.search(name)}
    if outer.keys() - {"pooler_output"}:
        return outer
    return {n: t for n, t in found.items() if n in outer or n == "last_hidden_state"} or found


def rows_of(calibration: Calibration, batch: Any, output: Any) -> dict[str, Rows]:
    """Turn the model's ``output`` for ``batch`` into rows, by name. Gradients flow through."""
    masks, size = calibration.token_masks(batch), calibration.size_of(batch)
    return {name: _rows(name, t, masks, size) for name, t in predictions(output).items()}


def _rows(name: str, tensor: Tensor, masks: Sequence[Tensor], size: int) -> Rows:
    if tensor.dim() != 2 and tensor.dim() != 3:  # an image has its features on the second axis
        tensor = tensor[:, None] if tensor.dim() == 1 else tensor.movedim(1, -1)
    if name in OVER_TOKENS and (real := real_rows(tensor[..., None], masks)) is not None:
        tensor = tensor.masked_fill(~real.view(tensor.shape), _MASKED)
    values = tensor.flatten(0, -2)
    kept = torch.arange(len(values), device=values.device)
    if tensor.dim() == 3 and (real := real_rows(tensor, masks)) is not None:
        kept = kept[real]
    if len(values) > size:
        kept = kept[:: 1 + len(kept) * values.shape[1] // _MOST_VALUES]
    owners = kept // max(len(values) // size, 1) if len(tensor) == size else None
    values = values if len(kept) == len(values) else values[kept]
    return Rows(
        values.to(accumulation_dtype(values.dtype)).nan_to_num(torch.nan, 0, _MASKED), owners
    )


def divergence(expected: Tensor, found: Tensor, temperature: float = 1.0) -> Tensor:
    """Compute KL(expected ‖ found) for logits, summed over the last axis."""
    dtype = accumulation_dtype(found.dtype)
    log_q = (found.to(dtype) / temperature).log_softmax(-1)
    log_p = (expected.to(found.device, dtype) / temperature).log_softmax(-1)
    # A class that is masked with -inf counts for nothing, not NaN.
    gaps = (log_p - log_q).masked_fill(log_p.isneginf(), 0.0)
    return (log_p.exp() * gaps).sum(-1)


@dataclass(frozen=True)
class Metric:
    """How one output is compared. Its methods take rows, and give a number for each row.

    Attributes:
        variances: Of each feature, over the dense model's rows.
        are_probabilities: Whether the model has applied the softmax to its logits.
    """

    kind: Kind
    variances: Tensor
    are_probabilities: bool = False

    def distances(self, expected: Tensor, found: Tensor, temperature: float = 1.0) -> Tensor:
        """Measure how far each row has moved. This is also the loss to distil with."""
        expected = expected.to(found)
        if self.kind == "logits":
            theirs, ours = self.logits(expected), self.logits(found)
            return temperature**2 * divergence(theirs, ours, temperature)
        if self.kind == "embeddings":
            gaps = F.normalize(found, dim=-1) - F.normalize(expected, dim=-1)
            return gaps.square().sum(-1) / 2
        return ((found - expected).square() / self.variances.to(found)).mean(-1)

    def scores(self, expected: Tensor, found: Tensor) -> Tensor:
        """Score each row, with 100 for one that is as good as the dense model's."""
        if self.kind == "logits":
            chances = self.logits(expected.to(found)).softmax(-1)
            chosen = chances.gather(1, found.argmax(1, keepdim=True))[:, 0]
            scores = 100 * (1 - chances.amax(1) + chosen)
            return scores.where(~found.isnan().any(1), 0.0)
        return 100 * (1 - self.distances(expected, found))

    def whitened(self, rows: Tensor, temperature: float = 1.0) -> Tensor:
        """Map rows so that the squared norm of a small change in one of them is its distance."""
        if self.kind == "logits":
            logits = self.logits(rows)
            chances = (logits.detach() / temperature).softmax(-1)
            return (logits - (chances * logits).sum(-1, keepdim=True)) * (chances / 2).sqrt()
        if self.kind == "embeddings":
            return F.normalize(rows, dim=-1) * math.sqrt(0.5)
        return rows / (self.variances.to(rows) * rows.shape[1]).sqrt()

    def powers(self, expected: Tensor, found: Tensor) -> Tensor:
        """Sum the squares of the change and of the dense rows, without any common offset.

        An offset that all logits share changes no prediction, and would hide the change.
        """
        known = ~expected.isnan().any(1)
        expected, found = expected[known].float(), found[known].float()
        if self.kind == "logits":
            expected, found = (rows - rows.mean(1, keepdim=True) for rows in (expected, found))
        offset = expected.mean() if self.kind == "values" and expected.shape[1] > 1 else 0.0
        return torch.stack([(found - expected).square().sum(), (expected - offset).square().sum()])

    def logits(self, rows: Tensor) -> Tensor:
        """Return a classifier's rows as logits, also if it gives probabilities."""
        return rows.clamp_min(1e-12).log() if self.are_probabilities else rows


class Comparison(NamedTuple):
    """For each sample, the mean distance of its outputs and the score of the worst of them.

    ``error`` is the size of the change over that of the output, for the output that moved most.
    ``shapes_match`` is false if some output changed its shape, as a list of detections may. Such
    an output has a distance of 1 and a score of 0.
    """

    distances: Tensor
    scores: Tensor
    error: float = 0.0
    shapes_match: bool = True

    @property
    def distance(self) -> float:
        return float(self.distances.mean())

    @property
    def score(self) -> float:
        return float(self.scores.mean())


@dataclass(frozen=True)
class Reference:
    """The dense model's outputs on some batches, to compare other models with.

    Attributes:
        expected: For each batch, the rows of each output, on the CPU.
        metrics: For each output that can be compared, how.
    """

    calibration: Calibration
    expected: Sequence[Mapping[str, Rows]]
    metrics: Mapping[str, Metric]

    @classmethod
    def of(cls, calibration: Calibration, kind: Kind | None = None) -> Reference:
        """Run the calibration's model. ``kind`` is that of its outputs, and is guessed if None."""
        if kind is not None and kind not in get_args(Kind):
            raise UserError(f"the kind of output must be one of {get_args(Kind)}, not {kind!r}")
        expected = _run(calibration)
        metrics = {}
        for name in dict.fromkeys(name for outputs in expected for name in outputs):
            parts = [outputs[name].values for outputs in expected if name in outputs]
            if (metric := _metric(calibration, name, parts, kind)) is not None:
                metrics[name] = metric
        return cls(calibration, expected, metrics)

    @property
    def kind(self) -> Kind:
        """The kind of the first output."""
        return next((metric.kind for metric in self.metrics.values()), "values")

    def over(self, calibration: Calibration) -> Reference:
        """Run the dense model on other batches, and compare those by the same metrics."""
        return replace(self, calibration=calibration, expected=_run(calibration))

    def compare(self, model: nn.Module) -> Comparison:
        """Run ``model`` on the batches, and compare its outputs with the dense model's."""
        return self.compare_rows(_run(self.calibration.on(model)))

    def compare_rows(self, found: Iterable[Mapping[str, Rows]]) -> Comparison:
        """Compare what ``rows_of`` made of each batch's output."""
        distances, scores, shapes_match = [], [], True
        found, powers = list(found), {name: torch.zeros(2) for name in self.metrics}
        for expected, own, size in zip(self.expected, found, self.calibration.sizes, strict=True):
            of_outputs = []
            for name in (name for name in self.metrics if name in expected):
                (theirs, owners), metric = expected[name], self.metrics[name]
                if name not in own or (ours := own[name].values.cpu()).shape != theirs.shape:
                    of_outputs.append(torch.tensor([[1.0], [0.0]]).expand(2, size))
                    shapes_match = False
                elif len(ours):
                    rows = [metric.distances(theirs, ours), metric.scores(theirs, ours)]
                    of_outputs.append(_by_sample(torch.stack(rows).float(), owners, size))
                    powers[name] += metric.powers(theirs, ours)
            unchanged = torch.tensor([[0.0], [100.0]]).expand(2, size)
            stacked = torch.stack(of_outputs or [unchanged])
            distances.append(stacked[:, 0].mean(0).nan_to_num(torch.inf, torch.inf))
            scores.append(stacked[:, 1].amin(0).nan_to_num(0, 0, 0))
        if self.kind == "ranking" and shapes_match:
            name = next(iter(self.metrics))
            both = (torch.cat([b[name].values[:, -1] for b in x]) for x in (self.expected, found))
            scores = [rank_scores(*both)]
        errors = [(lost / whole).nan_to_num(torch.inf) for lost, whole in powers.values() if whole]
        error = float(max(errors, default=0.0)) ** 0.5
        return Comparison(torch.cat(distances), torch.cat(scores), error, shapes_match)


def _run(calibration: Calibration) -> list[dict[str, Rows]]:
    with calibration.inference():
        outputs = (rows_of(calibration, b, calibration.output(b)) for b in calibration.batches)
        return [
            {
                name: Rows(values.cpu(), None if owners is None else owners.cpu())
                for name, (values, owners) in rows.items()
            }
            for rows in outputs
        ]


def _by_sample(rows: Tensor, owners: Tensor | None, size: int) -> Tensor:
    """Average [measure, row] over each sample's rows. One with no rows gets the batch's mean."""
    overall = rows.mean(1, keepdim=True).expand(-1, size)
    if owners is None:
        return overall
    counts = owners.bincount(minlength=size)
    sums = rows.new_zeros(len(rows), size).index_add_(1, owners, rows)
    return (sums / counts).where(counts > 0, overall)


def rank_scores(expected: Tensor, found: Tensor) -> Tensor:
    """Give each value its term of Spearman's rank correlation, times 100."""
    theirs, ours = (values.cpu().argsort(stable=True).argsort() for values in (expected, found))
    scores: Tensor = 100 * (1 - 6 * (theirs - ours).square() / max(len(ours) ** 2 - 1, 1))
    return scores


def _metric(
    calibration: Calibration, name: str, parts: Sequence[Tensor], kind: Kind | None
) -> Metric | None:
    """Choose the metric for an output. One that is empty, all zero or all NaN gets none."""
    same_width = len({part.shape[1] for part in parts}) == 1
    rows = torch.cat([part if same_width else part.reshape(-1, 1) for part in parts]).cpu()
    if not (rows := rows[~rows.isnan().any(1)]).any():
        return None
    variances = _variances(rows)
    are_probabilities = rows.shape[1] > 1 and rows.min() >= 0 and _is_near(rows.sum(1), 1)
    if kind is None:
        kind = "logits" if are_probabilities else _guess_kind(calibration, name, rows)
    return Metric(kind, variances, bool(are_probabilities))


def _variances(rows: Tensor) -> Tensor:
    """Estimate the variance of each feature. Where the rows are too few, the features share one."""
    own, squares = rows.var(0, correction=0), rows.square().mean(0)
    shared = rows.var(correction=0) or squares.mean()
    if len(rows) < _ENOUGH_ROWS:
        return shared.expand_as(own)
    if rows.shape[1] >= _WIDE:
        own = own.mean().expand_as(own)
    return own.where(own > 1e-10 * squares, shared)


def _is_near(values: Tensor, target: float) -> bool:
    return bool((values - target).abs().max() < 0.01)


def _guess_kind(calibration: Calibration, name: str, rows: Tensor) -> Kind:
    """Go by the output's name, then by the labels, then by the numbers. In doubt, they are values,
    which is the strictest kind."""
    model, width = unwrap(calibration.model), rows.shape[1]
    problem = getattr(getattr(model, "config", None), "problem_type", None)
    if name in OVER_TOKENS:
        return "logits"
    if width == 1 or problem in ("regression", "multi_label_classification"):
        return "values"
    if "logits" in name or _is_near(rows.exp().sum(1), 1):
        return "logits"
    if _EMBEDDING_NAMES.search(name) or (width >= _WIDE and _is_near(rows.norm(dim=1), 1)):
        return "embeddings"
    targets = Targets(model)
    heads = [targets.parameters[head] for head in roles_of(targets).head]
    if width >= _WIDE and (not heads or getattr(model, "num_classes", None) == 0):
        return "embeddings"
    labels = _labels(calibration)
    if labels is not None and labels.is_floating_point() and labels.shape[-1:] == (width,):
        return "logits" if labels.min() >= 0 and _is_near(labels.sum(-1), 1) else "values"
    is_class = labels is not None and not labels.is_floating_point() and labels.dim() != 2
    if is_class and name in ("", "0", "out") and any(width in head.shape[:2] for head in heads):
        return "logits"
    return "logits" if _is_decisive(rows) else "values"


def _labels(calibration: Calibration) -> Tensor | None:
    batch = calibration.batches[0]
    if isinstance(batch, Mapping):
        labels = next((batch[key] for key in LABELS if key in batch), None)
    else:
        labels = split_batch(calibration.model, batch)[1]
    return labels if isinstance(labels, Tensor) and labels.numel() else None


def _is_decisive(rows: Tensor) -> bool:
    """Tell whether the rows look like a trained classifier's: one feature wins clearly, and not
    always the same one."""
    best = rows.topk(2, dim=1)
    margin = (best.values[:, 0] - best.values[:, 1]).median()
    winners = best.indices[:, 0].bincount()
    if not 1 <= margin <= 30 or winners.max() > 0.95 * len(rows):
        return False
    if rows.shape[1] >= _WIDE:  # among so many, noise alone gives a narrower lead
        return bool(margin > 0.6 * rows.std(1).median())
    # The softmax ignores a row's mean, so training leaves it nearly constant. That of independent
    # quantities varies by their variance over their number.
    return bool(rows.mean(1).var() * rows.shape[1] < 0.3 * rows.var(0).mean())
