"""AC/DC: training that alternates between dense and sparse phases."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import register
from recipemgr.modifiers.fields import Fraction, Positive
from recipemgr.modifiers.pruning.pruner import Pruner, PruningModifier
from recipemgr.pruning.masks import FIRST_MOMENTS
from recipemgr.utils.clock import Clock, reached, whole_periods


@register
class ACDCPruningModifier(PruningModifier):
    """Dense and sparse phases of `update_frequency` epochs each, ending sparse.

    A sparse phase prunes by magnitude. AC/DC: Peste et al., arXiv:2106.12379.

    Raises:
        RecipeError: If a field is missing, unknown or out of range.

    Example:
        >>> modifier = ACDCPruningModifier(
        ...     params=[], start_epoch=0, end_epoch=10, update_frequency=1,
        ...     compression_sparsity=0.9,
        ... )
    """

    compression_sparsity: Fraction
    """The fraction pruned in the sparse phases."""
    update_frequency: Positive
    """The length of a phase, in epochs."""
    global_sparsity: bool = True
    """Whether all tensors are ranked together, or each alone."""
    momentum_buffer_reset: bool = True
    """Whether momentum (SGD's, or Adam's first moment) is zeroed as a dense phase begins."""

    def is_dense(self, epoch: float) -> bool:
        window, length = self.window, self.update_frequency
        if reached(epoch, window.end - length):
            return False
        return whole_periods(epoch - window.start, length) % 2 == 0

    def sparsity_at(self, epoch: float) -> float:
        return 0.0 if self.is_dense(epoch) else self.compression_sparsity

    def next_phase(self, clock: Clock, epoch: float) -> int:
        """The first step of the phase after the one that holds ``epoch``."""
        phase = whole_periods(epoch - self.window.start, self.update_frequency) + 1
        return clock.first_step(self.window.start + phase * self.update_frequency)

    def next_update(self, clock: Clock, last: float | None) -> int | None:
        due = super().next_update(clock, last)
        if due is None or last is None:
            return due
        following = max(self.next_phase(clock, last), clock.first_step(last) + 1, clock.step)
        return self.window.capped(clock, following)

    def attach(self, context: Context) -> Action[Any]:
        return _Alternate(self, context)


class _Alternate(Pruner[ACDCPruningModifier]):
    """Prunes as a sparse phase begins, and releases the masks as a dense one does."""

    pruned_at = 0.0  # the epoch of the masks that are held

    def release_step(self) -> float:
        clock = self.context.clock
        following = self.spec.next_phase(clock, self.pruned_at)
        turns_dense = self.spec.is_dense(clock.epoch_of(following))
        return following if turns_dense else super().release_step()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.pruned_at = self.last_update or 0.0
        super().load_state_dict(state)

    def update(self, epoch: float) -> None:
        if not self.spec.is_dense(epoch):
            self.pruned_at = epoch
            super().update(epoch)
            return
        was_sparse = any(self.mask(name) is not None for name in self.params)
        self.release()
        if was_sparse and self.spec.momentum_buffer_reset:
            self.context.deferred.append(self._reset_momentum)

    def _reset_momentum(self) -> None:
        optimizer = self.context.optimizer
        for state in optimizer.state.values() if optimizer else ():
            for moment in map(state.get, FIRST_MOMENTS):
                if isinstance(moment, Tensor):
                    moment.zero_()
