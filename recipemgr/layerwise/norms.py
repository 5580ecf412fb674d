"""Correcting a batch norm for the changed layers before it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class Correction:
    """Moves a norm's running statistics, so its outputs get their dense mean and deviation back.

    Estimating the statistics afresh would instead adapt them to the few calibration batches.
    """

    def __init__(self, norm: Any) -> None:
        self._norm = norm
        self._counts: list[int] = []
        self._moments: list[Tensor] = []

    def add(self, inputs: Tensor, dense: Tensor) -> None:
        """Add rows [row, channel] that the norm gets now, and that it got in the dense model."""
        if len(inputs):
            self._counts.append(len(inputs))
            self._moments.append(torch.stack([_moments(inputs), _moments(dense)], dim=1))

    def apply(self) -> None:
        if all(moments[:, 0].equal(moments[:, 1]) for moments in self._moments):
            return
        norm, rows = self._norm, sum(self._counts)
        batch_means, batch_variances = torch.stack(self._moments, dim=1)
        shares = batch_means.new_tensor(self._counts).view(-1, 1, 1) / rows
        means = (batch_means * shares).sum(0)
        variances = ((batch_variances + (batch_means - means).square()) * shares).sum(0)
        mean, variance = norm.running_mean.to(means), norm.running_var.to(means) + norm.eps
        now, dense = variances + variances[1] / rows + norm.eps  # so that no ratio is extreme
        corrected = (variance * now / dense).clamp_min(norm.eps)
        norm.running_mean.copy_(means[0] - (means[1] - mean) * (corrected / variance).sqrt())
        norm.running_var.copy_(corrected - norm.eps)


def _moments(rows: Tensor) -> Tensor:
    mean = rows.mean(0)
    return torch.stack([mean, (rows - mean).square_().mean(0)])
