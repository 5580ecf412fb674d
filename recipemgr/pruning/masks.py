"""The masks that a run holds. They live here, so the model carries no trace of them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from recipemgr.distributed import local

_FIRST_MOMENTS = ("momentum_buffer", "exp_avg")


def keep_all(param: Tensor) -> Tensor:
    """A mask that prunes nothing: one byte a weight, laid out and sharded like ``param``."""
    return torch.ones_like(param, dtype=torch.uint8)


def zero_pruned(tensor: Tensor, keep: Tensor) -> None:
    """Zero ``tensor`` in place wherever ``keep`` is 0."""
    if type(tensor) not in (Tensor, nn.Parameter):
        tensor, keep = local(tensor), local(keep)
    tensor.detach().mul_(keep.to(tensor.device))


def zero_first_moments(optimizer: Optimizer | None, param: Tensor, keep: Tensor) -> None:
    """Left alone, a pruned weight's momentum decays into denormals, which are slow."""
    state = {} if optimizer is None else optimizer.state.get(param, {})
    for key in _FIRST_MOMENTS:
        moment = state.get(key)
        if isinstance(moment, Tensor) and moment.shape == param.shape:
            zero_pruned(moment, keep)


@dataclass
class _Held:
    param: nn.Parameter
    keep: Tensor
    hook: RemovableHandle | None = None

    def mask_gradient(self, param: Tensor) -> None:
        if param.grad is not None:
            zero_pruned(param.grad, self.keep)


class Masks:
    """Masks by parameter name and owner. A weight is zero if any of its masks prunes it."""

    def __init__(self) -> None:
        self._held: dict[str, dict[Hashable, _Held]] = {}

    def hold(
        self, owner: Hashable, name: str, param: nn.Parameter, keep: Tensor, *, gradients: bool
    ) -> None:
        """Apply ``keep`` after each step from now on, and with ``gradients`` to those too."""
        self.release(owner, name)
        held = self._held.setdefault(name, {})[owner] = _Held(param, keep)
        if gradients:
            # A frozen parameter refuses a new hook, but keeps one for when it thaws.
            trainable = param.requires_grad
            param.requires_grad_(True)
            held.hook = param.register_post_accumulate_grad_hook(held.mask_gradient)
            param.requires_grad_(trainable)

    def release(self, owner: Hashable, name: str) -> None:
        held = self._held.get(name, {}).pop(owner, None)
        if held is not None and held.hook is not None:
            held.hook.remove()

    def release_all(self) -> None:
        for name, owners in self._held.items():
            for owner in list(owners):
                self.release(owner, name)
        self._held.clear()

    def of(self, name: str) -> list[Tensor]:
        return [held.keep for held in self._held.get(name, {}).values()]

    def items(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, keep) for name in self._held for keep in self.of(name))

    def apply(self) -> None:
        for owners in self._held.values():
            for held in owners.values():
                if held.keep.device != held.param.device:  # the model has been moved
                    held.keep = held.keep.to(held.param.device)
                zero_pruned(held.param, held.keep)
