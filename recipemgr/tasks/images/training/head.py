"""Fits a new head to the frozen features before fine-tuning begins.

A random head sends noise back into good features, and says nothing about which layers matter to
the task. Kumar et al., arXiv:2202.10054.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from recipemgr.model.calling import evaluating
from recipemgr.model.torch_compat import BatchNorm
from recipemgr.tasks.images import models

BATCH_SIZE = 32
_LEAST_BATCHES, _MOST_BATCHES = 16, 128
_PENALTY = 0.05  # on the squared weights, for features of variance 1


def batches_for_head(classes: int) -> int:
    """Say how many batches of ``BATCH_SIZE`` are enough to fit a head on."""
    return min(max(classes, _LEAST_BATCHES), _MOST_BATCHES)


def fit_head(model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Set the weights of the model's head by logistic regression on its inputs.

    Batch norms run as they will in training, and so also adapt their statistics to the images.
    """
    _, head = models.head(model)
    inputs: list[Tensor] = []
    features, labels = [], []
    with evaluating(model), head.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        for norm in (module for module in model.modules() if isinstance(module, BatchNorm)):
            norm.train()
        for images, classes in (batch for batch in batches if len(batch[0]) > 1):
            model(images)
            found = inputs[-1] if isinstance(head, nn.Conv2d) else inputs[-1].movedim(-1, 1)
            inputs.clear()
            if len(found) != len(images) or found.shape[1] != head.weight[0].numel():
                return  # the head is no linear function of one vector an image
            features.append(found.reshape(*found.shape[:2], -1).float().mean(2))
            labels.append(classes)
    if not features:
        return
    with torch.autocast(head.weight.device.type, enabled=False):
        weight, bias = _regress(torch.cat(features), torch.cat(labels), len(head.weight))
    if head.bias is not None and weight.isfinite().all() and weight.any():
        # A trace of the random weights stays, or a recipe would keep the zeros of idle features.
        head.weight.detach().mul_(0.01).add_(weight.view_as(head.weight))
        head.bias.detach().copy_(bias)


def _regress(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    mean = features.mean(0)
    deviation = (features - mean).square().mean().sqrt().clamp_min(1e-6)
    rows = (features - mean) / deviation
    weight = rows.new_zeros(classes, rows.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weight], max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = nn.functional.cross_entropy(rows @ weight.T, labels)
        value = value + _PENALTY * weight.square().sum() / classes
        value.backward()
        return value

    optimizer.step(loss)
    fitted = weight.detach() / deviation
    return fitted, -fitted @ mean
