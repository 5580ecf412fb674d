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


def importance(model, batch):
    return importance_of(Calibration(model, [batch]), list(layers_of(Targets(model)).values()))


def test_it_is_the_distance_that_a_unit_of_squared_error_causes():
    model, x = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 40, bias=False)), torch.randn(128, 8)
    model[1].weight.data *= torch.tensor([1.0, 3, 1, 3])
    wanted = model[1].weight.square().mean(0) / model(x[:32]).var(0).mean()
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
