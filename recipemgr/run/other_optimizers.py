"""Several optimizers for one model. The first moves the clock, and the others follow."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from recipemgr.model.torch_compat import uncompiled
from recipemgr.pruning.masks import zero_moments, zero_pruned
from recipemgr.run.attachment import Run


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (param for group in optimizer.param_groups for param in group["params"])


def share_parameters(one: Optimizer, other: Optimizer) -> bool:
    return not set(parameters_of(one)).isdisjoint(parameters_of(other))


class OutsideMasks:
    """Masks the weights that the run's optimizer lacks, after the step of whichever has them.

    A run is not told of every optimizer, so this takes torch's hook on all of them. That hook
    exists only while some run has such weights, and keeps no run alive.
    """

    _open: ClassVar[weakref.WeakSet[OutsideMasks]] = weakref.WeakSet()
    _hook: ClassVar[RemovableHandle | None] = None

    def __init__(self, run: Run, optimizer: Optimizer) -> None:
        self._masks, self._optimizer = run.context.masks, optimizer
        own, pruned = set(parameters_of(optimizer)), set(run.pruned.values())
        self._names: dict[Tensor, str] = {p: n for n, p in run.pruned.items() if p not in own}
        # A notebook cell that runs again makes new optimizers, and never finalized the old run.
        for old in list(self._open):
            if share_parameters(old._optimizer, optimizer) or not pruned.isdisjoint(old._names):
                old.close()
        if self._names:
            self._open.add(self)
            if OutsideMasks._hook is None:
                OutsideMasks._hook = register_optimizer_step_post_hook(_after_any_step)

    def close(self) -> None:
        self._open.discard(self)
        if not self._open and OutsideMasks._hook is not None:
            OutsideMasks._hook.remove()
            OutsideMasks._hook = None

    def apply(self, optimizer: Optimizer) -> None:
        if optimizer is not self._optimizer:
            for param in filter(self._names.__contains__, parameters_of(optimizer)):
                for keep in self._masks.of(self._names[param]):
                    zero_pruned(param, keep)
                    zero_moments(optimizer, param, keep)


@uncompiled
def _after_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for masks in list(OutsideMasks._open):
        masks.apply(optimizer)
