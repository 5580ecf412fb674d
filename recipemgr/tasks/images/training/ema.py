"""An exponential moving average of the weights, which is zero wherever the model is pruned."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn


@dataclass
class Average:
    """It holds tensors and no model, so quantizers and layers may come and go meanwhile."""

    share: float  # of the newest weights
    updates: int = 0
    values: dict[str, Tensor] = field(default_factory=dict)

    @torch.no_grad()
    def update(self, model: nn.Module) -> None:
        # Early on it forgets faster, or a short run would keep its random start.
        share = max(self.share, 9 / (9 + self.updates))
        self.updates += 1
        for name, live in trained_tensors(model).items():
            value = self.values[name].to(live.device) if name in self.values else live.clone()
            self.values[name] = value.lerp_(live, share).mul_(live != 0)

    @contextmanager
    def applied(self, model: nn.Module) -> Iterator[None]:
        """Inside, ``model`` has the averaged weights."""
        tensors = trained_tensors(model)
        own = {name: live.clone() for name, live in tensors.items()}
        try:
            for name in tensors.keys() & self.values.keys():
                live = tensors[name]
                value = self.values[name].to(live.device)
                live.copy_(value.where((live != 0) & (value != 0), live))
            yield
        finally:
            for name, live in tensors.items():
                live.copy_(own[name])


def trained_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and batch statistics, without constants such as an attention mask."""
    statistics = ("running_mean", "running_var")
    buffers = [(name, b) for name, b in model.named_buffers() if name.endswith(statistics)]
    return {name: tensor.detach() for name, tensor in (*model.named_parameters(), *buffers)}
