"""AdamW with a learning rate that is relative to the size of each tensor.

Pretrained weights differ tenfold in size, between layers and between training procedures, and a
normalization layer hides that size from the loss. So no absolute rate suits them all. Adafactor
(Shazeer and Stern, arXiv:1804.04235) scales its steps in the same way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

# The least size of a matrix, and of a bias or a norm's scale. Without it, zeros would never move.
_LEAST_MATRIX, _LEAST_VECTOR = 0.003, 0.03


class RelativeAdamW(Optimizer):
    """AdamW in which ``lr`` is the share of its size by which a step may move a weight.

    A tensor's size is the root mean square of its non-zero entries, at its first step. Each step
    also shrinks the weights by ``lr * weight_decay``, as AdamW does. ``factors`` multiplies the
    rate of the tensors that it lists.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.01,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        factors: Mapping[Any, float] | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})
        self._factors = dict(factors or {})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self._update(param, param.grad, group)
        return loss

    def _update(self, param: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[param]
        if not state:
            state["size"] = _size(param) * self._factors.get(param, 1.0)
            state["step"] = torch.zeros((), dtype=torch.float32)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(param), torch.zeros_like(param)
        state["step"] = state["step"].to(param.device)  # a loaded state has it on the CPU
        adamw(
            [param],
            [gradient.to_dense()],
            [state["exp_avg"]],
            [state["exp_avg_sq"]],
            [],
            [state["step"]],
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"] * state["size"],
            weight_decay=group["weight_decay"] / state["size"],
            eps=1e-8,
            maximize=False,
        )


def _size(param: Tensor) -> float:
    size = float(param.float().norm() / param.count_nonzero().clamp_min(1).sqrt())
    return max(size, _LEAST_MATRIX if param.dim() > 1 else _LEAST_VECTOR)
