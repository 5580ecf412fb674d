"""The weights go where an error would move the model's outputs most."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from recipemgr.layerwise.importance import importance_of
from recipemgr.layerwise.layers import layers_of
from recipemgr.layerwise.pruning import Reconstruction
from recipemgr.model.calibration import Calibration
from recipemgr.model.names import Targets
from recipemgr.pruning.patterns import Unstructured
from tests.layerwise.common import applied, bert, correlated, error, statistics_of
from tests.toys import entry


def importance(model, batch):
    return importance_of(Calibration(model, [batch]), list(layers_of(Targets(model)).values()))


def test_it_is_the_distance_that_a_unit_of_squared_error_causes():
    model = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 40, bias=False))
    x = torch.randn(128, 6, 8)
    model[1].weight.data *= torch.tensor([1.0, 3, 1, 3])
    wanted = model[1].weight.square().mean(0) / model(x[:32]).var((0, 1)).mean()
    assert_close(importance(model, x)["0.weight"].outputs, wanted.detach(), rtol=0.6, atol=0)


def test_the_last_block_of_a_classifier_matters_only_at_the_first_token():
    found = importance(bert(), torch.randint(2, 64, (8, 12)))
    assert found["bert.encoder.layer.1.output.dense.weight"].first_token == pytest.approx(1)
    assert found["bert.encoder.layer.1.attention.self.value.weight"].first_token < 0.5


def test_a_model_without_gradients_has_none():
    class Detached(nn.Linear):
        def forward(self, x):
            return super().forward(x).detach()

    assert importance(Detached(4, 4), torch.randn(9, 4)) == {}


def test_a_quiet_channel_gives_its_weights_to_the_busy_ones():
    dense, x = nn.Sequential(nn.Linear(32, 16), nn.ReLU()), correlated(4000, 32)
    deviation, mean = torch.std_mean(dense[0](x).detach(), 0)
    dense[0].bias.detach().sub_(mean + deviation * torch.tensor([2.0, -1.0]).repeat(8))
    ours = applied(copy.deepcopy(dense), [x], "SparseGPTModifier", {"sparsity": 0.8})

    weight, statistics = dense[0].weight.detach(), statistics_of(dense, [x])["0.weight"]
    even, _ = Reconstruction(weight, statistics).prune(Unstructured(), 0.8)
    theirs = (x @ even.T + dense[0].bias + statistics.bias_change(weight, even)).relu()
    kept = (ours[0].weight != 0).sum(1)
    assert kept[1::2].sum() > 2 * kept[::2].sum()
    assert error(ours(x), dense(x)) < 0.7 * error(theirs, dense(x))


def funnel(outputs):
    """The head reads only so many mixes of the 48 outputs of the layer before it."""
    return nn.Sequential(nn.Linear(64, 48), nn.Linear(48, outputs))


def test_outputs_that_are_read_together_are_correlated():
    model = funnel(1)
    model[1].weight.data = torch.tensor([[1.0, -1.0] * 24])
    found = importance(model, torch.randn(128, 64))["0.weight"].correlation
    assert found[0, 0] == 1 and found[0, 1] < -0.8 and found[0, 2] > 0.8


def test_the_noise_of_a_few_samples_is_not_taken_for_a_correlation():
    found = importance(nn.Linear(8, 200), torch.randn(128, 8))["weight"].correlation
    assert (found - torch.eye(200)).abs().max() < 0.05


def test_outputs_that_are_read_together_make_up_for_each_others_zeros():
    dense, x = funnel(2), correlated(4000, 64)
    fields = {"sparsity": 0.8, "targets": ["0"]}
    ours = applied(copy.deepcopy(dense), [x], "SparseGPTModifier", fields)

    weight, statistics = dense[0].weight.detach(), statistics_of(dense, [x])["0.weight"]
    apart, _ = Reconstruction(weight, statistics).prune(Unstructured(), 0.8)
    theirs = dense[1](x @ apart.T + dense[0].bias + statistics.bias_change(weight, apart))
    assert error(ours(x), dense(x)) < 0.5 * error(theirs, dense(x))

    recipe = entry("SparseGPTModifier", **fields) + entry("GPTQModifier", scheme="W8A16")
    rounded = applied(copy.deepcopy(dense), [x], recipe)
    assert error(rounded(x), dense(x)) < 0.5 * error(theirs, dense(x))


def test_a_channel_whose_effects_cancel_later_is_the_first_to_go():
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 2), nn.Linear(2, 1))
    model[0].weight.data, model[0].bias.data = torch.eye(3), torch.zeros(3)
    model[2].weight.data = torch.tensor([[1.0, 2, 1], [1, -2, 1]])
    model[3].weight.data = torch.ones(1, 2)
    applied(model, [torch.randn(512, 3)], "ChannelPruningModifier", {"keep": {"0": 2}})
    assert_close(model[0].weight, torch.eye(3)[[0, 2]], atol=1e-4, rtol=0)
