"""Keeping the ranks alike when parameters are unfrozen in the course of a run."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from recipemgr.model.ranks import average_, is_sharded, world_size


class GradientAverager:
    """Averages the gradients of parameters that may have been frozen when DDP wrapped the model.

    DDP never averages those. It happens as each backward pass ends, so that clipping sees the same
    norm on every rank. Averaging a gradient that DDP has averaged too changes nothing.
    """

    def __init__(self, params: Iterable[Tensor], model: nn.Module) -> None:
        self._model = model
        self._params = [param for param in params if not is_sharded(param)]  # FSDP2 needs no help
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._queued_in = -1  # the backward pass that will end with an average

    def watch_unfrozen(self) -> None:
        """Hook all trainable parameters, so that a rank that used none of ours still takes part."""
        is_needed = world_size() > 1 and any(param.requires_grad for param in self._params)
        for param in self._model.parameters() if is_needed else ():
            if param.requires_grad and param not in self._hooks:
                self._hooks[param] = param.register_post_accumulate_grad_hook(self._queue)

    def stop(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _queue(self, _: Tensor) -> None:
        if self._queued_in != (present := torch._C._current_graph_task_id()):
            self._queued_in = present
            engine = torch.autograd.Variable._execution_engine
            # Queued from a callback, it runs after the one in which DDP writes its own averages.
            engine.queue_callback(lambda: engine.queue_callback(self._average))

    def _average(self) -> None:
        if not (params := [param for param in self._params if param.requires_grad]):
            return
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in params]
        used = params[0].new_tensor([p.grad is not None for p in params], dtype=torch.float32)
        average_([*grads, used])
        for param, grad, share in zip(params, grads, used.tolist(), strict=True):
            param.grad = grad if share else None
