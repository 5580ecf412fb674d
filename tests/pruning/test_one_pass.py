"""Weights are masked after a step only where the optimizer or the user may have moved a zero."""

import pytest
import torch
from torch import nn

from recipemgr import ScheduledModifierManager
from recipemgr.pruning import masks

RECIPE = """- !GMPruningModifier {params: [weight], init_sparsity: 0.9, final_sparsity: 0.9,
    start_epoch: 0, end_epoch: 0, update_frequency: 1}"""


def trained(kind, meddle=lambda weight, optimizer: None, **settings):
    torch.manual_seed(0)
    model = nn.Linear(256, 256, bias=False)
    optimizer = kind(model.parameters(), lr=0.01, weight_decay=0.1, **settings)
    ScheduledModifierManager.from_yaml(RECIPE).modify(model, optimizer, 10)
    for step in range(4):
        optimizer.zero_grad()
        model(torch.randn(2, 256)).square().sum().backward()
        if step == 3:
            with torch.no_grad():
                meddle(model.weight, optimizer)
        optimizer.step()
    assert (model.weight == 0).sum() == round(0.9 * 256**2)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.AdamW, {"fused": True})],
)
def test_a_usual_step_masks_only_the_gradient(kind, settings, monkeypatch):
    calls, real = [], masks.zero_pruned
    monkeypatch.setattr(masks, "zero_pruned", lambda *args: (calls.append(args[0]), real(*args)))
    trained(kind, **settings)
    assert sum(isinstance(tensor, nn.Parameter) for tensor in calls) == 1  # at the first step


@pytest.mark.parametrize(
    "meddle",
    [
        lambda weight, optimizer: weight[0, 1:9].add_(1),
        lambda weight, optimizer: weight.grad[0, 1:9].add_(1),
        lambda weight, optimizer: weight.data.add_(1),
        lambda weight, optimizer: weight.grad.data.add_(1),
        lambda weight, optimizer: setattr(weight, "grad", torch.eye(256)),
        lambda weight, optimizer: optimizer.state[weight]["exp_avg"].fill_(1),
    ],
)
def test_zeros_hold_whatever_else_writes(meddle):
    trained(torch.optim.Adam, meddle)
