"""Quantization as a training loop meets it: beside pruning, in mid-run, in checkpoints."""

import io

import pytest
import torch
from torch import nn

from recipemgr import ScheduledModifierManager
from tests.toys import (
    STEPS,
    ConvNet,
    Training,
    assert_same,
    batch,
    entry,
    predict,
    pruning,
    snapshot,
    sparsity,
    through_disk,
)


class Block(nn.Module):
    input_shape = (4, 6, 6)

    def __init__(self, shares_relu):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4))
        self.second = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4))
        self.relu = nn.ReLU()
        self.shares_relu = shares_relu
        self.fc = nn.Linear(4, 4, bias=False)

    def forward(self, x):
        total = x + self.second(self.relu(self.first(x)))
        return self.fc((self.relu(total) if self.shares_relu else total.relu()).mean((2, 3)))


def quantization(start):
    fixed = start + 1
    return entry(
        "QuantizationModifier", start_epoch=start, disable_quantization_observer_epoch=fixed
    )


def is_piecewise_constant(model):
    x, _ = batch(model, 999)
    return (predict(model, x) == predict(model, x + 1e-5)).all(1).float().mean() > 0.5


def test_starting_in_mid_run_keeps_every_parameter_training_and_every_zero():
    run = Training(pruning(params=["conv.weight"], end_epoch=1) + quantization(2), ConvNet())
    assert not is_piecewise_constant(run.until(2 * STEPS - 1).model)
    before = snapshot(run.until(2 * STEPS + 2).model)
    model = run.until(4 * STEPS).model
    assert list(map(id, model.parameters())) == list(
        map(id, run.optimizer.param_groups[0]["params"])
    )
    assert not any(torch.equal(p, before[name]) for name, p in model.named_parameters())
    assert sparsity(model.conv.weight) == 0.75
    assert is_piecewise_constant(model)


@pytest.mark.parametrize("shares_relu", [False, True])
def test_a_residual_block_stays_near_float_and_reloads(shares_relu):
    model = Block(shares_relu)
    for number in range(60):  # to settle the batch norms
        model(batch(model, number)[0])
    in_float = predict(model)
    standstill = lambda model: torch.optim.SGD(model.parameters(), lr=0)  # noqa: E731
    Training(quantization(0), model, standstill).until(2 * STEPS)
    assert is_piecewise_constant(model)
    errors = (predict(model) - in_float).norm(dim=1) / in_float.norm(dim=1)
    assert errors.quantile(0.9) < 0.05  # the rest may lie beyond the observed ranges

    fresh = Block(shares_relu)
    ScheduledModifierManager.from_yaml(quantization(0)).apply_structure(fresh, epoch=2)
    fresh.load_state_dict(through_disk(model.state_dict()))
    assert_same(predict(fresh), predict(model))


def test_evaluation_moves_no_range():
    model = Training(quantization(0)).until(2).model
    before = snapshot(model)
    predict(model, 10 * batch(model, 999)[0])
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("stop", [STEPS, 4 * STEPS], ids=["pruning", "quantized"])
def test_the_whole_model_pickles(stop):
    model, file = Training(pruning() + quantization(2.5)).until(stop).model, io.BytesIO()
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same(predict(loaded), predict(model))
