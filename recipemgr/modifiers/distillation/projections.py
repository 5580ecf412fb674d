"""Linear maps from a student's channels to a teacher's, trained by the user's optimizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.devices import move_optimizer_state
from recipemgr.model.dtypes import accumulation_dtype
from recipemgr.model.layers import Width, width_of
from recipemgr.model.ranks import average_
from recipemgr.modifiers.action import Context


def output_width(modules: Mapping[str, nn.Module], name: str) -> Width:
    """The output width that the last layer in the block ``name``, or before it, states."""
    paths = list(modules)
    last = max(i for i, path in enumerate(paths) if f"{path}.".startswith(f"{name}."))
    stated = (width_of(modules[path], "out") for path in reversed(paths[: last + 1]))
    return next(filter(None, stated), Width(1, 1))


def channels_last(output: Tensor, width: Width) -> Tensor:
    """``output`` with its channels on the last axis."""
    output = output.reshape(-1, 1) if output.dim() < 2 else output
    # A block may permute what its last layer gives, so the other axis is tried too.
    axes = (-1, 1) if width.axis == -1 else (1, -1)
    return output.movedim(next((a for a in axes if output.shape[a] == width.channels), axes[0]), -1)


class Projections:
    """One trained matrix for each pair of layers.

    They are made on attaching, so that a fresh optimizer can load a saved one's state. They join
    its first group and follow that group's learning rate, as a new group would break a scheduler.
    Each starts as the identity, which draws no random number and is the same on every rank.
    """

    def __init__(self, context: Context, shapes: Sequence[tuple[int, int]]) -> None:
        self._context = context
        like = next(context.model.parameters(), torch.empty(0))
        dtype = accumulation_dtype(like.dtype)
        self._weights = [
            _trained(torch.eye(*shape, dtype=dtype, device=like.device)) for shape in shapes
        ]
        self.stepping = False

    def between(self, place: int, own: Tensor, taught: Tensor) -> Tensor:
        """The projection from the last axis of ``own`` to that of ``taught``, beside ``own``."""
        weight, shape = self._weights[place], (taught.shape[-1], own.shape[-1])
        with torch.inference_mode(False):  # a validation loop may be the first to ask
            if weight.shape != shape:  # a block's output is not as wide as its last layer's
                weight.data = torch.eye(*shape).to(weight)
            if (weight.device, weight.dtype) != (own.device, own.dtype):
                self._move(place, own)
        return self._weights[place]

    def _move(self, place: int, like: Tensor) -> None:
        """As a new parameter, since not every device's tensor can take the place of another's."""
        old, optimizer = self._weights[place], self._context.optimizer
        new = self._weights[place] = _trained(old.detach().to(like))
        new.grad = None if old.grad is None else old.grad.to(like)
        for group in self._context.groups[:1]:
            group["params"][:] = [new if param is old else param for param in group["params"]]
        if optimizer is not None and old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)
            move_optimizer_state(optimizer, new)

    def add_to_optimizer(self) -> None:
        self.remove_from_optimizer()
        for group in self._context.groups[:1]:
            group["params"].extend(self._weights)
            if "param_names" in group:
                group["param_names"].extend(f"projection.{i}" for i in range(len(self._weights)))

    def remove_from_optimizer(self) -> None:
        optimizer, ours = self._context.optimizer, set(self._weights)
        if optimizer is None:
            return
        group = optimizer.param_groups[0]
        theirs = [i for i, param in enumerate(group["params"]) if param not in ours]
        for key in group.keys() & {"params", "param_names"}:
            group[key][:] = [group[key][i] for i in theirs]
        for weight in self._weights:
            optimizer.state.pop(weight, None)

    # model.zero_grad() does not reach the projections, so these two methods clear their gradients.

    def drop_used_gradients(self) -> None:
        if self.stepping:
            self._drop_gradients()
        self.stepping = False

    def follow_zero_grad(self) -> None:
        if all(param.grad is None for param in self._context.model.parameters()):
            self._drop_gradients()

    def _drop_gradients(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def state_dict(self) -> dict[str, Tensor]:
        return {str(i): weight.detach().clone() for i, weight in enumerate(self._weights)}

    def check_state(self, state: Mapping[str, Tensor]) -> None:
        if len(state) != len(self._weights):
            raise UserError(
                f"the state holds {len(state)} projections, but this run has "
                f"{len(self._weights)}: resume with the same distillation_teacher"
            )

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for i, weight in enumerate(self._weights):
            weight.data = state[str(i)].to(weight, copy=True)


def _trained(values: Tensor) -> nn.Parameter:
    weight = nn.Parameter(values)
    weight.register_post_accumulate_grad_hook(_average_gradient)
    return weight


def _average_gradient(weight: Tensor) -> None:
    """Average the gradient over the ranks, as DDP does for the model's own parameters."""
    if weight.grad is not None:
        average_([weight.grad])
