"""The masks that a run holds. They live here, so the model carries no trace of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop
from torch.utils.hooks import RemovableHandle

from recipemgr.model.ranks import local
from recipemgr.model.relative_adam import RelativeAdamW
from recipemgr.model.torch_compat import gradient_hooks, uncompiled

FIRST_MOMENTS = ("momentum_buffer", "exp_avg")
# With a gradient and a first moment of zero, these leave a weight of zero where it is.
_ELEMENTWISE = (SGD, Adam, AdamW, RMSprop, RelativeAdamW)
_LEAST_SKIPPED = 2**16  # a smaller tensor is masked sooner than it is checked
_SPOT_CHECKS = 251
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def keep_all(param: Tensor) -> Tensor:
    """A mask that prunes nothing: one byte a weight, laid out and sharded like ``param``."""
    return torch.ones_like(param, dtype=torch.uint8)


def zero_pruned(tensor: Tensor, keep: Tensor) -> None:
    """Zero ``tensor`` in place wherever ``keep`` is 0."""
    if type(tensor) not in (Tensor, nn.Parameter):
        tensor, keep = local(tensor), local(keep)
    if tensor.is_sparse:
        tensor.mul_(keep.to(tensor))
        return
    # As integers, so that a negative, infinite or NaN value becomes a plain 0 too.
    bits = tensor.detach().view(_INTEGERS[tensor.element_size()])
    if bits.is_cpu and keep.is_cpu and torch.get_num_threads() == 1:
        array = bits.numpy()  # unlike torch, numpy makes no widened copy of the mask
        np.multiply(array, keep.numpy(), out=array)
    else:
        bits.mul_(keep.to(bits.device))


def zero_moments(
    optimizer: Optimizer | None, param: Tensor, keep: Tensor, keys: Sequence[str] = FIRST_MOMENTS
) -> None:
    """Zero the momentum of pruned weights, which would decay into slow denormal numbers."""
    state = {} if optimizer is None else optimizer.state.get(param, {})
    for key in keys:
        moment = state.get(key)
        if isinstance(moment, Tensor) and moment.shape == param.shape:
            _zero_moment(local(moment), local(keep))


def _zero_moment(moment: Tensor, keep: Tensor) -> None:
    if type(moment).dequantize is Tensor.dequantize:
        zero_pruned(moment, keep)
    else:  # torchao's optimizers hold it in 8 or 4 bits
        values = moment.dequantize()
        zero_pruned(values, keep)
        moment.copy_(values)


@dataclass
class _Held:
    owner: Hashable
    param: nn.Parameter
    keep: Tensor
    gradients: Callable[[], bool] | None
    hook: RemovableHandle | None = None
    # The marks of the gradient when it was masked, and of the weight when it last had its zeros.
    masked_gradient: tuple[int, int] | None = None
    masked_weight: tuple[int, int] | None = None
    stays_zero: bool = False

    def on_device(self) -> Tensor:
        """The mask, moved to the parameter's device if the model has moved."""
        if self.keep.device != self.param.device:
            self.keep = self.keep.to(self.param.device)
        return self.keep

    @uncompiled  # a compiled function may call backward
    def mask_gradient(self, param: Tensor) -> None:
        if param.grad is not None and self.gradients is not None and self.gradients():
            zero_pruned(param.grad, self.on_device())
            self.masked_gradient = _mark(param.grad)

    def is_untouched(self) -> bool:
        """Tell whether nothing has written to the weight or its gradient since they were masked."""
        param, gradient = self.param, self.param.grad
        is_large = param.numel() >= _LEAST_SKIPPED
        if not (is_large and type(param) is nn.Parameter and param.is_cpu and gradient is not None):
            return False
        return (self.masked_weight, self.masked_gradient) == (_mark(param), _mark(gradient))

    def passes_spot_check(self) -> bool:
        """Look at a few pruned weights, as writing through ``.data`` leaves no mark."""
        if not (self.param.is_contiguous() and self.keep.is_contiguous()):
            return False
        stride = (self.param.numel() // _SPOT_CHECKS) | 1
        bits = self.param.detach().view(_INTEGERS[self.param.element_size()])
        weights, kept = (tensor.numpy().ravel()[::stride] for tensor in (bits, self.keep))
        pruned = weights[kept == 0]
        return bool(pruned.size) and not pruned.any()


def _mark(tensor: Tensor) -> tuple[int, int]:
    """Return numbers that change when the tensor is replaced or written to."""
    return id(tensor), tensor._version


def gradient_maskers(param: Tensor) -> list[Hashable]:
    """The owners, in any run, of the masks that are hooked to ``param``'s gradient."""
    bound = (getattr(hook, "__self__", None) for hook in gradient_hooks(param))
    return [held.owner for held in bound if isinstance(held, _Held)]


class Masks:
    """Masks by parameter name and owner. A weight is zero if any of its masks prunes it."""

    def __init__(self) -> None:
        self._held: dict[str, dict[Hashable, _Held]] = {}

    def hold(
        self,
        owner: Hashable,
        name: str,
        param: nn.Parameter,
        keep: Tensor,
        gradients: Callable[[], bool] | None = None,
    ) -> None:
        """Apply ``keep`` after each step, and to each gradient while ``gradients()`` says so."""
        self.release(owner, name)
        held = self._held.setdefault(name, {})[owner] = _Held(owner, param, keep, gradients)
        if gradients is not None and param.is_floating_point():  # an integer has no gradient
            # A frozen parameter refuses a new hook, but keeps one for when it thaws.
            trainable = param.requires_grad
            param.requires_grad_(True)
            held.hook = param.register_post_accumulate_grad_hook(held.mask_gradient)
            param.requires_grad_(trainable)

    def release(self, owner: Hashable, name: str) -> None:
        owners = self._held.get(name, {})
        held = owners.pop(owner, None)
        if held is not None and held.hook is not None:
            held.hook.remove()
        if not owners:
            self._held.pop(name, None)

    def unhook(self) -> None:
        """Remove the gradient hooks. The masks can still be read."""
        for owners in self._held.values():
            for held in owners.values():
                if held.hook is not None:
                    held.hook.remove()

    def get(self, owner: Hashable, name: str) -> Tensor | None:
        held = self._held.get(name, {}).get(owner)
        return None if held is None else held.on_device()

    def of(self, name: str) -> list[Tensor]:
        return [held.on_device() for held in self._held.get(name, {}).values()]

    def items(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, keep) for name in self._held for keep in self.of(name))

    def before_step(self, optimizer: Optimizer | None) -> None:
        """Note the weights whose zeros the coming step cannot move, which ``apply`` then skips."""
        is_known = type(optimizer) in _ELEMENTWISE
        for owners in self._held.values():
            for held in owners.values():
                held.stays_zero = is_known and held.is_untouched()

    def apply(self) -> None:
        for owners in self._held.values():
            for held in owners.values():
                if not (held.stays_zero and held.passes_spot_check()):
                    zero_pruned(held.param, held.on_device())
                held.stays_zero, held.masked_gradient = False, None
                held.masked_weight = _mark(held.param)
