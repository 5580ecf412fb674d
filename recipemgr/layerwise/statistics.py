"""What is known of a layer's inputs, and the least-squares problem that follows from it.

A layer with the weight W is to give, on the compressed model's inputs X, what it gave on the
dense model's inputs D. So a change C of the weight should minimize

    |X (W + C)' - D W'|^2 = tr(C gram C') - 2 tr(C drift') + a constant,

with gram = X'X and drift = W (D - X)' X, both as means over the rows. Where it is known how the
rest of the model weighs the outputs' errors, that matrix G stands first in both traces. Most
tensors here start with an axis for the groups of a convolution, which are independent problems.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from recipemgr.model.precision import has_fast_bfloat16

_BAND = 256  # columns of the Gram matrix that are computed at once
_ROWS = 2048  # fewer rows than this at a time would leave a wide product waiting for memory
# Damping grows by this much times the inputs per row. Of an input that is nearly always zero it
# is at least this share of what a typical input gets.
_SCARCITY, _FLOOR = 0.3, 1.0
_RARE = 8  # times the mean squared gap of a batch's rows
_TYPICAL_OUTPUTS = 64  # so many of a layer's outputs tell its relative error
_LEAST_ROUGH = 256  # columns, below which bfloat16 saves no time worth having


def rough_dtype(matrix: Tensor) -> torch.dtype:
    """Choose the type for products that need only three digits: bfloat16 may be fastest."""
    is_worthwhile = matrix.is_cpu and matrix.shape[-1] >= _LEAST_ROUGH
    return torch.bfloat16 if is_worthwhile and has_fast_bfloat16(matrix.device) else matrix.dtype


@dataclass(frozen=True)
class Statistics:
    """Means over the rows of a layer's inputs.

    Attributes:
        rows: How many rows there were.
        mean: Of each input, [groups, inputs].
        squares: The mean square of each input.
        peaks: The largest magnitude of each input, or None if there is a ``gram``.
        gram: [groups, inputs, inputs], or None if only its diagonal was asked for.
        drift: [groups, outputs, inputs], or None if the inputs were the dense model's.
        offset: By how much the mean outputs fall short of the dense model's, [groups, outputs].
        gains: The factor that a batch norm after the layer puts on each output, if there is one.
        importance: The weight of each output's squared error, if it was measured: G's diagonal.
        correlation: G with ones on its diagonal, [outputs, outputs], or None for the identity.
    """

    rows: int
    mean: Tensor
    squares: Tensor
    peaks: Tensor | None = None
    gram: Tensor | None = None
    drift: Tensor | None = None
    offset: Tensor | None = None
    gains: Tensor | None = None
    importance: Tensor | None = None
    correlation: Tensor | None = None

    @classmethod
    def without_data(cls, weight: Tensor, groups: int = 1) -> Statistics:
        """Assume that all inputs are alike and unrelated, so that only magnitudes count."""
        ones = weight.new_ones(groups, weight[0].numel())
        return cls(0, torch.zeros_like(ones), ones)

    def centred(self) -> Statistics:
        """Remove the means, for a layer whose mean output a bias or a batch norm corrects."""
        mean, gram, drift = self.mean[:, None], self.gram, self.drift
        if gram is not None:
            gram = gram.baddbmm(mean.mT, mean, alpha=-1)
        if drift is not None and self.offset is not None:
            drift = drift.baddbmm(self.offset[..., None], mean, alpha=-1)
        return replace(self, gram=gram, drift=drift)

    def weighted(self, importance: Tensor, correlation: Tensor | None = None) -> Statistics:
        """Add what is known of how the outputs' errors count."""
        correlation = None if correlation is None else correlation.to(self.mean)
        return replace(self, importance=importance.to(self.mean), correlation=correlation)

    def bias_change(self, weight: Tensor, new: Tensor) -> Tensor:
        """Compute what to add to the bias, for ``new`` to give the dense model's mean outputs."""
        change = (self.grouped(weight - new) @ self.mean[..., None]).flatten()
        return change if self.offset is None else change + self.offset.flatten()

    def grouped(self, weight: Tensor) -> Tensor:
        """Reshape a weight [outputs, inputs, kernel...] to [groups, outputs, inputs]."""
        return weight.reshape(len(self.mean), -1, self.mean.shape[1])

    def error(self, weight: Tensor, new: Tensor) -> float:
        """Estimate the relative squared change of the outputs if ``new`` replaces ``weight``."""
        gains = 1.0 if self.gains is None else self.gains.view(len(self.mean), -1, 1)
        old, change = self.grouped(weight) * gains, self.grouped(new - weight) * gains
        some = slice(None, None, max(old.shape[1] // _TYPICAL_OUTPUTS, 1))
        gram = None if self.gram is None else self.gram.to(rough_dtype(self.gram))
        lost, whole = (
            (w * (w * self.squares[:, None] if gram is None else w.to(gram) @ gram)).sum()
            for w in (change[:, some], old[:, some])
        )
        return float(lost / whole) if whole > 0 else 0.0


def _gaps(inputs: Tensor, dense: Tensor) -> Tensor:
    """Give what each row lacks of the dense model's, but zeros for a rare gap that outweighs a row.

    A ViT makes a few of its tokens huge, and a small change picks other ones, which serve as well.
    Fitting those rows to the dense model's would blur them all, and double the model's error.
    """
    gaps = dense - inputs
    squares, usual = (rows.square().sum(1, keepdim=True) for rows in (gaps, inputs))
    return gaps.masked_fill_(squares > usual.mean().maximum(_RARE * squares.mean()), 0)


class Moments:
    """Sums over rows of inputs, from which the statistics of any weight that they feed follow.

    Args:
        groups: Into how many equal groups the columns fall.
        with_gram: Whether to sum the Gram matrix, and not only its diagonal.
        only_for: A weight [outputs, inputs, kernel...], if no other will be asked about. For a
            layer with few outputs that saves most of the work on the drift.
        rough: Whether the products may be rounded to three digits.
    """

    def __init__(
        self, groups: int, with_gram: bool, only_for: Tensor | None = None, rough: bool = False
    ) -> None:
        self.rows, self._rough = 0, rough
        self._origin: Tensor | None = None  # near the mean. The products are taken about it
        self._groups, self._with_gram, self._only_for = groups, with_gram, only_for
        self._sums: dict[str, Tensor] = {}
        self._waiting: list[tuple[Tensor, Tensor | None]] = []

    def add(self, inputs: Tensor, dense: Tensor | None = None) -> None:
        """Add rows [row, column], and the dense model's rows for the same data if they differ."""
        if len(inputs):
            self.rows += len(inputs)
            self._waiting.append((inputs, None if dense is None else _gaps(inputs, dense)))
        if sum(len(rows) for rows, _ in self._waiting) >= _ROWS:
            self._flush()

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        inputs = self._by_group([rows for rows, _ in waiting])
        sums, (groups, _, width) = self._sums, inputs.shape
        self._total("mean", inputs.sum(1))
        if not self._with_gram:
            self._total("squares", inputs.square().sum(1))
            peaks = inputs.abs().amax(1)
            sums["peaks"] = sums.get("peaks", peaks).maximum(peaks)
            return
        if self._origin is None:
            self._origin = inputs.mean(1, keepdim=True)
            sums["gram"] = inputs.new_zeros(groups, width, width)
        inputs = inputs.sub_(self._origin).to(rough_dtype(inputs) if self._rough else inputs.dtype)
        for start in range(0, width, _BAND):  # it is symmetric, so the upper half is enough
            band = inputs[..., start : start + _BAND]
            sums["gram"][:, start : start + _BAND, start:] += band.mT @ inputs[..., start:]
        if any(gap is not None for _, gap in waiting):
            gaps = self._by_group([torch.zeros_like(x) if g is None else g for x, g in waiting])
            exact, gaps = gaps.dtype, gaps.to(inputs.dtype)
            if self._only_for is not None:
                gaps = gaps @ self._only_for.reshape(groups, -1, width).mT.to(gaps.dtype)
            self._total("drift", (gaps.mT @ inputs).to(exact))
            self._total("offset", gaps.sum(1, dtype=exact)[..., None])

    def _by_group(self, parts: list[Tensor]) -> Tensor:
        rows: Tensor = torch.cat(parts).unflatten(1, (self._groups, -1))
        return rows.transpose(0, 1)

    def _total(self, key: str, term: Tensor) -> None:
        self._sums[key] = self._sums[key].add_(term) if key in self._sums else term

    def statistics(self, weight: Tensor) -> Statistics:
        self._flush()
        means = {k: v if k == "peaks" else v / self.rows for k, v in self._sums.items()}
        if (origin := self._origin) is not None:
            mean = means["mean"][:, None]
            left, right = torch.cat([origin, mean - origin], 1), torch.cat([mean, origin], 1)
            upper = means["gram"].baddbmm_(left.mT, right).triu_()
            means["squares"] = upper.diagonal(dim1=1, dim2=2).clone()
            upper += upper.triu(1).mT
        if "drift" in means and origin is not None:
            means["drift"].baddbmm_(means["offset"], origin)
            if self._only_for is None:
                grouped = weight.reshape(self._groups, -1, means["mean"].shape[1])
                means |= {key: grouped @ means[key] for key in ("drift", "offset")}
            means["offset"] = means["offset"][..., 0]
        return Statistics(self.rows, **means)


@dataclass(frozen=True)
class Problem:
    """The damped problem, with each input scaled so that ``gram`` has ones on its diagonal.

    ``weight`` is scaled to match, and is [groups, outputs, inputs], as ``drift`` is. If the
    outputs' errors can cancel, ``metric`` is G with a mean of 1 on its diagonal. Otherwise each
    output is a problem of its own.
    """

    weight: Tensor
    gram: Tensor
    drift: Tensor
    scales: Tensor  # [groups, 1, inputs]
    metric: Tensor | None = None

    @classmethod
    def of(cls, weight: Tensor, statistics: Statistics, dampening: float) -> Problem:
        """Set up the problem, with more damping the fewer rows there are per input.

        Damping pulls towards ``weight``, and stands for the inputs that calibration has missed.
        Those would be as smooth across a kernel as the ones that it saw, so a tap's
        neighbours can make up for it there too.
        """
        squares, gram = statistics.squares, statistics.gram
        if gram is None:
            gram = squares.diag_embed()
        typical = squares.mean(1, keepdim=True)
        typical = typical.where(typical > 0, 1.0)
        sizes = squares + _FLOOR * typical
        unseen = _SCARCITY * squares.shape[1] / max(statistics.rows, 1) * sizes
        scales = (gram.diagonal(dim1=1, dim2=2) + (dampening + 1e-4) * sizes + unseen).sqrt()[
            :, None
        ]
        scaled = (gram / scales).div_(scales.mT)
        if (taps := weight.shape[2:].numel()) > 1:
            shares = (unseen.sqrt() / scales[:, 0]).unflatten(1, (-1, taps))
            products = shares[..., None] * shares[..., None, :]
            _within_channels(scaled, taps).addcmul_(products, _tap_correlation(gram, typical, taps))
        scaled.diagonal(dim1=1, dim2=2).fill_(1)
        grouped = statistics.grouped(weight) * scales
        drift = torch.zeros_like(grouped) if statistics.drift is None else statistics.drift / scales
        metric = None
        if statistics.importance is not None and statistics.correlation is not None:
            sizes = (statistics.importance / statistics.importance.mean()).sqrt()
            metric = statistics.correlation * sizes * sizes[:, None]
        return cls(grouped, scaled, drift, scales, metric)

    def residual(self, candidate: Tensor) -> Tensor:
        """Compute half the negative gradient of the error at ``candidate``."""
        return self.times_metric(self.drift + self.times_gram(self.weight - candidate))

    def times_metric(self, rows: Tensor) -> Tensor:
        return rows if self.metric is None else self.metric @ rows

    def times_gram(self, rows: Tensor) -> Tensor:
        """Multiply by the Gram matrix, in the type that it is stored in."""
        return (rows.to(self.gram.dtype) @ self.gram).to(rows.dtype)


def _within_channels(gram: Tensor, taps: int) -> Tensor:
    """View the products between the taps of each channel, as [group, channel, tap, tap]."""
    blocks: Tensor = gram.unflatten(2, (-1, taps)).unflatten(1, (-1, taps))
    return blocks.diagonal(dim1=1, dim2=3).movedim(-1, 1)


def _tap_correlation(gram: Tensor, typical: Tensor, taps: int) -> Tensor:
    """Correlate the taps of the kernel over all channels, as [group, 1, tap, tap]."""
    products = _within_channels(gram, taps).mean(1)
    # Of a tap that never varies there is only rounding noise.
    deviations = (products.diagonal(dim1=1, dim2=2) + 1e-3 * typical).sqrt()
    return (products / deviations[:, None] / deviations[..., None])[:, None]
