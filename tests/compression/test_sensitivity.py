"""The harm that is expected of a change, against the error that it really causes."""

import copy

import pytest
import torch
from torch import nn

from recipemgr import ScheduledModifierManager
from recipemgr.compression import sensitivity as harm
from recipemgr.compression.plan import BLOCK4, UNSTRUCTURED, Allocation, Cut
from recipemgr.compression.recipe_text import one_shot_draft
from recipemgr.compression.samples import Samples, agreement, squared_error, variances
from recipemgr.model.names import Targets
from tests.toys import assert_same, snapshot


def applied(model, allocation, samples):
    recipe = one_shot_draft(Targets(model), allocation, len(samples.fitting))
    twin = copy.deepcopy(model)
    ScheduledModifierManager.from_yaml(recipe).apply(twin, calibration_dataloader=samples.batches)
    return twin


@pytest.mark.parametrize("pattern", [UNSTRUCTURED, BLOCK4])
def test_pruning_does_the_harm_that_is_expected(pattern):
    body = [nn.Conv2d(16, 96, 3, bias=False), nn.BatchNorm2d(96), nn.Tanh(), nn.Flatten()]
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), *body, nn.Linear(384, 20)).eval()
    samples = Samples.draw(model, torch.randn(256, 3, 4, 4).split(32))
    before, dense = snapshot(model), samples.outputs(model)
    expected = harm.pruning_harms(model, samples, variances(dense), {"2.weight": [pattern]})
    assert_same(model.state_dict(), before)
    pruned = applied(model, Allocation(cuts={"2.weight": Cut(pattern, 0.75)}), samples)
    error = squared_error(dense, samples.outputs(pruned))
    assert 0.5 < expected["2.weight"][pattern][1] / error < 2


def test_the_layer_that_int8_harms_stands_out():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))).eval()
    with torch.no_grad():  # one huge input, which the last layer does not read
        model[1].bias[0], model[2].weight[:, 0] = 50, 0
    model.insert(2, nn.LeakyReLU())
    samples = Samples.draw(model, torch.randn(128, 16).split(32))
    dense, quantized = samples.outputs(model), applied(model, Allocation(True), samples)
    harms = harm.rounding_harms(quantized, samples, variances(dense))
    assert max(harms["1"], harms["3"]) > 30 * harms["0"]
    assert 0.3 < sum(harms.values()) / squared_error(dense, samples.outputs(quantized)) < 3


def test_agreement_suits_classes_pixels_and_single_values():
    logits = torch.eye(4)
    assert agreement([[logits]], [[logits[[0, 1, 2, 2]]]]) == 75
    pixels = logits.view(1, 4, 2, 2)
    assert agreement([[pixels]], [[pixels[:, [1, 0, 2, 3]]]]) == 50
    values = torch.randn(50, 1)
    assert agreement([[values]], [[values + 0.1 * values.std()]]) == pytest.approx(90)


def test_batches_of_any_kind_are_split_and_lose_their_labels():
    class Text(nn.Module):
        def forward(self, ids, mask=None, labels=None): ...

    batch = {"ids": torch.ones(6, 5), "mask": torch.ones(6, 5), "labels": torch.ones(6)}
    samples = Samples.draw(Text(), (batch for _ in range(1000)))
    assert (len(samples.fitting), len(samples.held_out)) == (64, 22)
    assert {k: v.shape for k, v in samples.first_input().items()} == {"ids": (1, 5), "mask": (1, 5)}
