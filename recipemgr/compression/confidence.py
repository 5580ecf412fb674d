"""Correcting a classifier's probabilities, since its drop on new data is foreseen from them.

Two things would make that drop look too small. A model that is right more often than it claims
loses more by each decision that turns. And on its own training samples a model has few close calls.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_SHARPNESSES = torch.logspace(-0.5, 6, 66, base=2)
# A classifier is taken to be right so often, at least, on this share of its samples.
_SURE, _EASY = 0.995, 0.1
_LEAST_DOUBT = 0.03  # one that expects fewer errors may have been trained on the samples
_HANDICAPS = torch.linspace(0, 20, 101)


class Correction(NamedTuple):
    """A factor on all logits, and what is then taken from that of the dense model's top class."""

    sharpness: float = 1.0
    handicap: float = 0.0

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor | None, are_new: bool) -> Correction:
        """Fit it to the dense model's logits [sample, class]."""
        for sharpness in _SHARPNESSES[_SHARPNESSES > 0.99].tolist():
            if (sharpness * logits).softmax(1).amax(1).nanquantile(1 - _EASY) >= _SURE:
                break
        if not are_new and cls(sharpness).doubt(logits) < _LEAST_DOUBT:
            each = [cls(sharpness, handicap) for handicap in _HANDICAPS.tolist()]
            return next((own for own in each if own.doubt(logits) >= _LEAST_DOUBT), each[-1])
        if labels is None:
            return cls(sharpness)
        losses = torch.stack([F.cross_entropy(s * logits, labels.long()) for s in _SHARPNESSES])
        # The second term holds the factor near the first guess where the samples are few.
        costs = len(labels) * losses + 2 * (_SHARPNESSES / sharpness).log().square()
        return cls(float(_SHARPNESSES[costs.argmin()]))

    def chances(self, logits: Tensor, dense: Tensor) -> Tensor:
        """Turn a model's logits into probabilities, given the dense model's for the same rows."""
        top = dense.argmax(1, keepdim=True)
        handicaps = logits.new_full(top.shape, -self.handicap)
        return (self.sharpness * logits).scatter_add_(1, top, handicaps).softmax(1)

    def doubt(self, dense: Tensor) -> float:
        """Compute the share of errors that the dense model then expects to make."""
        return float(1 - self.chances(dense, dense).amax(1).nanmean())
