"""The recipe that every pairing runs, and what must hold at its end."""

import math

import torch

from recipemgr import sparsity_report
from tests.toys import STEPS, ConvNet, entry, falling_rate, pruning

EPOCHS = 4
LAST = EPOCHS * STEPS
PRUNED = ["conv.weight", "mix.weight"]
QUANTIZATION = entry("QuantizationModifier", start_epoch=2, disable_quantization_observer_epoch=3)
RECIPE = pruning(params=PRUNED) + falling_rate(EPOCHS) + QUANTIZATION
# Before quantization, just before the step that starts it, under way, and with ranges fixed.
STOPS = (STEPS, 2 * STEPS, 2 * STEPS + 2, 3 * STEPS + 1)


def network(seed=0, kind=ConvNet):
    torch.manual_seed(seed)
    return kind()


def zeros(model):
    weights = dict(model.named_parameters())
    return [int((weights[name] == 0).sum()) for name in PRUNED]


def scheduled_zeros(step):
    """What ``zeros`` is once the step of that number is done."""
    share = min(step // 2 * 2 / (2 * STEPS), 1)
    return [round((0.75 - 0.5 * (1 - share) ** 3) * size) for size in (288, 64)]


def scheduled_rate(step):
    return 0.01 + 0.09 * (1 + math.cos(math.pi * step / LAST)) / 2


def assert_on_target(model):
    assert zeros(model) == [216, 48]
    assert all(layer.quantized for layer in sparsity_report(model).layers)
    assert all(param.isfinite().all() for param in model.parameters())
