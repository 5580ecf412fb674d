"""The user's batches: which of them fit the weights, and which are held out."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.calibration import Calibration, draw_batches, inputs_of, slice_batch
from recipemgr.utils.progress import Reporter

MOST_SAMPLES = 512  # the one-shot pass keeps the activations of all of them at once
_HELD_OUT = 0.25


@dataclass(frozen=True)
class Samples:
    """The first batches of a loader. The last quarter is held out, unless there is only one."""

    fitting: Calibration
    held_out: Calibration

    @classmethod
    def draw(cls, model: nn.Module, loader: Iterable[Any]) -> Samples:
        if isinstance(loader, Tensor):
            raise UserError(
                "calibration_dataloader must give batches, but is a Tensor: "
                "for one batch, pass [batch]"
            )
        batches = draw_batches(model, loader, enough_samples=MOST_SAMPLES)
        count = math.ceil(len(batches) * _HELD_OUT)
        parts = batches[:-count] or batches, batches[-count:]
        return cls(*(Calibration(model, part, reporter=Reporter(quiet=True)) for part in parts))

    def first_input(self) -> Any:
        """Return the first sample, as a batch of one."""
        model = self.fitting.model
        return inputs_of(model, slice_batch(model, self.fitting.batches[0], slice(1)))
