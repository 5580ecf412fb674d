"""Reporting sparsities through Python's ``logging``."""

from __future__ import annotations

import logging
from typing import Any

from recipemgr.model.names import Targets
from recipemgr.model.ranks import count_zeros
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Modifier, register
from recipemgr.modifiers.fields import Epoch, Frequency

_LOG = logging.getLogger("recipemgr.sparsity")


@register
class SparsificationLoggingModifier(Modifier):
    """Logs the sparsity of each prunable weight, and of all, to `recipemgr.sparsity` at INFO.

    Raises:
        RecipeError: If a field is missing, unknown or out of range.

    Example:
        >>> modifier = SparsificationLoggingModifier(start_epoch=0, update_frequency=0.5)
    """

    start_epoch: Epoch
    """When it starts. -1 is from the beginning."""
    update_frequency: Frequency = 1.0
    """Epochs between reports. -1 is every step."""

    def attach(self, context: Context) -> Action[Any]:
        return _Logging(self, context)


class _Logging(Action[SparsificationLoggingModifier]):
    _due: float | None = None

    def next_update(self) -> int | None:
        return self.every(self.spec.update_frequency)

    def update(self, epoch: float) -> None:
        self._due = epoch

    def after_step(self) -> None:
        # Only now has every pruner acted, whatever their order.
        if self._due is not None:
            self._log(self._due)
            self._due = None

    def finalize(self) -> None:
        if self.last_update is not None and self.next_update() == self.context.clock.step:
            self._log(self.context.clock.epoch)

    def _log(self, epoch: float) -> None:
        # Counted even if this rank logs nothing, since the ranks of a sharded model must all ask.
        counts = {
            name: (count_zeros(weight), weight.numel())
            for name, weight in Targets(self.context.model).prunable.items()
        }
        zeros, size = (sum(count[i] for count in counts.values()) for i in (0, 1))
        for name, (part, whole) in {**counts, "total": (zeros, size)}.items():
            sparsity = part / max(whole, 1)
            facts = {"epoch": epoch, "parameter": name, "sparsity": sparsity}
            _LOG.info("epoch %g: %s sparsity %.4f", epoch, name, sparsity, extra=facts)
