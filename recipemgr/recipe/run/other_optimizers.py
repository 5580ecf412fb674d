"""Several optimizers for one model. The first moves the clock, and the others follow."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from recipemgr.model.torch_compat import uncompiled
from recipemgr.pruning.masks import zero_moments, zero_pruned
from recipemgr.recipe.run.attachment import Run


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (param for group in optimizer.param_groups for param in group["params"])


def share_parameters(one: Optimizer, other: Optimizer) -> bool:
    return not set(parameters_of(one)).isdisjoint(parameters_of(other))


class OutsideMasks:
    """Masks a run's weights after the step of any other optimizer that has them.

    A run is not told of every optimizer, so this takes torch's hook on all of them. That hook
    exists only while some run prunes, and keeps no run alive.
    """

    _by_weight: ClassVar[WeakValueDictionary[int, OutsideMasks]] = WeakValueDictionary()  # by id
    _hook: ClassVar[RemovableHandle | None] = None

    def __init__(self, run: Run, optimizer: Optimizer) -> None:
        self._masks, self._optimizer = run.context.masks, optimizer
        self._names: dict[Tensor, str] = {param: name for name, param in run.pruned.items()}
        # A notebook cell that runs again makes new optimizers, and never finalized the old run.
        for old in set(self._by_weight.values()):
            if share_parameters(old._optimizer, optimizer) or self._names.keys() & old._names:
                old.close()
        self._by_weight.update(dict.fromkeys(map(id, self._names), self))
        if self._names and OutsideMasks._hook is None:
            OutsideMasks._hook = register_optimizer_step_post_hook(self._after_any_step)

    def close(self) -> None:
        for key in map(id, self._names):
            if self._by_weight.get(key) is self:
                del self._by_weight[key]
        if not self._by_weight and OutsideMasks._hook is not None:
            OutsideMasks._hook.remove()
            OutsideMasks._hook = None

    @staticmethod
    @uncompiled
    def _after_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        for param in parameters_of(optimizer):
            owner = OutsideMasks._by_weight.get(id(param))
            if owner is not None and owner._optimizer is not optimizer:
                for keep in owner._masks.of(owner._names[param]):
                    zero_pruned(param, keep)
                    zero_moments(optimizer, param, keep)
