"""Models and recipes that several benchmarks use."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from recipemgr import ScheduledModifierManager
from recipemgr.modifiers import GMPruningModifier


def layers_of(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, (nn.Linear, nn.Conv2d))]


def pruning(sparsity: float, **changes: Any) -> str:
    """A recipe that, unless changed, updates the mask of each `weight` at every step."""
    fields = {
        "params": ["re:.*weight"],
        "init_sparsity": sparsity,
        "final_sparsity": sparsity,
        "start_epoch": 0,
        "end_epoch": 10**6,
        "update_frequency": -1,
    }
    return str(ScheduledModifierManager([GMPruningModifier(**fields | changes)]))


def managed(model: nn.Module, recipe: str, optimizer: Any = None) -> Any:
    optimizer = optimizer or torch.optim.SGD(model.parameters())
    return ScheduledModifierManager.from_yaml(recipe).modify(model, optimizer, steps_per_epoch=100)


def as_if_trained(model: nn.Module) -> nn.Module:
    """Give the batch norms shifts and statistics, without which a masking fault would not show."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.bias, -0.2, 0.4)
            layer.momentum = None
    with torch.no_grad():
        model(torch.randn(4, 3, 224, 224))
    return model.eval()
