"""What calibration keeps of an activation, and the range that it makes of it.

Everything here is a count, a sum or an extreme, so the order of the batches cannot matter.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from recipemgr.quantization import grid
from recipemgr.quantization.plan import Site
from recipemgr.quantization.policy import Format

Method = Literal["minmax", "percentile", "mse"]

_TAIL = 1e-5  # the share of the values that ``percentile`` cuts off at each end
# The most rounding noise, as a share of a token's power, for which a static range is preferred.
# It is low because a few outlier channels hold much of that power, and little of the meaning.
_HARMLESS_NOISE = 5e-4

# A value's bin is the leading bits of its float32: bins are 1.6% wide, and need no known range.
_DROPPED_BITS = 17
_BINS = 2 ** (32 - _DROPPED_BITS)


def _histogram(values: Tensor) -> Tensor:
    bins = (values.float().view(torch.int32) >> _DROPPED_BITS).add_(_BINS // 2)
    return torch.bincount(bins.flatten(), minlength=_BINS)


def _filled_bins(histogram: Tensor) -> tuple[Tensor, Tensor]:
    """The centres of the bins that hold values, in rising order, and the share of each."""
    bins = histogram.nonzero().flatten()
    bits = ((bins - _BINS // 2) << _DROPPED_BITS) + 2 ** (_DROPPED_BITS - 1)
    centres, order = bits.int().view(torch.float32).double().sort()
    return centres, histogram[bins][order].double() / histogram.sum()


@dataclass
class Statistics:
    """One site's extremes and histograms. A histogram that its range does not need stays empty."""

    low: Tensor
    high: Tensor
    values: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.long))
    # Histograms with an entry for each token: its mean square, and its noise on its own grid.
    powers: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.long))
    noises: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.long))

    @classmethod
    def of(cls, values: Tensor, site: Site, method: Method) -> Statistics | None:
        """The statistics of one batch, or None if it holds NaN or infinity."""
        low, high, _ = grid.range_of_batch(values, site.axis).cpu()
        if not (low.isfinite().all() and high.isfinite().all()):
            return None
        found = cls(low, high)
        if site.format.adaptive:
            tokens = values.float().reshape(-1, values.shape[-1])
            step = grid.grid_between(tokens.amin(1), tokens.amax(1), site.format).scale
            power = tokens.square().mean(1)
            noise = step.square() / 12 / power
            found.powers, found.noises = (_histogram(t[power > 0]).cpu() for t in (power, noise))
        elif method != "minmax" and site.axis is None:
            found.values = _histogram(values).cpu()
        return found

    def __add__(self, other: Statistics) -> Statistics:
        return Statistics(
            self.low.minimum(other.low),
            self.high.maximum(other.high),
            self.values + other.values,
            self.powers + other.powers,
            self.noises + other.noises,
        )

    def range(self, form: Format, method: Method) -> Tensor:
        """The range, as ``grid`` stores it. It is unset for a site that needs a range per token."""
        low, high = self.low, self.high
        if self.powers.any() and not self._is_static_harmless(form):
            return grid.unset_range(1, None)
        if self.values.any():
            low, high = self._percentiles() if method == "percentile" else self._least_error(form)
        return torch.stack((low, high, torch.ones_like(low))).float().view(3, -1)

    def _is_static_harmless(self, form: Format) -> bool:
        step = grid.grid_between(self.low, self.high, form).scale
        (power, share), (noise, noise_share) = _filled_bins(self.powers), _filled_bins(self.noises)
        static = (step.square() / 12 / power).clamp(max=1) @ share
        return bool(static <= max(_HARMLESS_NOISE, 2 * float(noise @ noise_share)))

    def _percentiles(self) -> tuple[Tensor, Tensor]:
        centres, share = _filled_bins(self.values)
        tails = torch.tensor([_TAIL, 1 - _TAIL], dtype=torch.float64)
        first, last = torch.searchsorted(share.cumsum(0), tails).tolist()
        low = self.low if first == 0 else centres[first, None]
        return low, self.high if last >= len(centres) - 1 else centres[last, None]

    def _least_error(self, form: Format) -> tuple[Tensor, Tensor]:
        """Narrow both ends together, then each alone, to the least squared error."""
        centres, share = _filled_bins(self.values)
        centres = centres.clamp(self.low, self.high)
        factors = torch.logspace(0, -2, 100, dtype=torch.float64)[:, None]
        low, high = self.low, self.high
        for moves_low, moves_high in ((True, True), (True, False), (False, True)):
            lows = self.low * factors if moves_low else low.expand_as(factors)
            highs = self.high * factors if moves_high else high.expand_as(factors)
            scale, zero, least, most, *_ = grid.grid_between(lows, highs, form)
            cut = centres - centres.clamp((least - zero) * scale, (most - zero) * scale)
            rounding = centres.square().minimum(scale.square() / 12)
            best = ((cut.square() + rounding) @ share).argmin()
            low, high = lows[best], highs[best]
        return low, high
