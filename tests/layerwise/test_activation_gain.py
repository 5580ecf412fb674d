"""The weights go where the activation function lets an error through."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchvision.models.resnet import BasicBlock

from recipemgr.layerwise.activation_gain import squared_slopes
from recipemgr.layerwise.layers import layers_of
from recipemgr.layerwise.pruning import Reconstruction
from recipemgr.model.calibration import Calibration
from recipemgr.model.names import Targets
from recipemgr.pruning.patterns import Unstructured
from tests.layerwise.common import applied, bert, correlated, error, statistics_of


def slopes_of(model, batch):
    return squared_slopes(Calibration(model, [batch]), list(layers_of(Targets(model)).values()))


@pytest.mark.parametrize("activation", [nn.GELU(), nn.SiLU(inplace=True), nn.LeakyReLU(0.3)])
def test_they_are_the_mean_squared_derivative(activation):
    model, x = nn.Sequential(nn.Linear(8, 6), activation, nn.Linear(6, 2)), torch.randn(400, 8)
    outputs = model[0](x)
    (slopes,) = torch.autograd.grad(activation(outputs.clone()).sum(), outputs)
    wanted = {"0.weight": slopes.square().mean(0) + 400**-0.5}
    assert_close(slopes_of(model, x), wanted, rtol=0, atol=5e-3)


def test_they_are_found_behind_a_batch_norm_and_a_residual_add():
    model, x = BasicBlock(4, 4).eval(), torch.randn(4, 4, 10, 10)
    model.bn2.bias.detach().copy_(torch.arange(4.0) - 2)
    found = slopes_of(model, x)
    assert found.keys() == {"conv1.weight", "conv2.weight"}
    active = (model(x) > 0).float().mean((0, 2, 3))
    assert_close(found["conv2.weight"], active + 400**-0.5, rtol=0, atol=5e-3)


class Forked(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return torch.cat([y.relu(), y])


def test_outputs_that_are_also_read_elsewhere_all_count_alike():
    assert slopes_of(Forked(4, 4), torch.randn(9, 4)) == {}


def test_padding_is_left_out():
    model, ids = bert(), torch.randint(2, 64, (3, 12))
    padded = {"input_ids": ids, "attention_mask": (torch.arange(12) < 7).expand(3, 12).long()}
    found = slopes_of(model, padded)
    assert [name.split(".")[-3] for name in found] == ["intermediate"] * 2
    assert_close(found, slopes_of(model, ids[:, :7]), rtol=0, atol=1e-3)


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
