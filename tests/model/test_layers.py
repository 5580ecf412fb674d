import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from recipemgr.model import layers


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(3, 5), (2, 7, 3)),
        (Conv1D(5, 3), (2, 7, 3)),
        (nn.Conv1d(3, 5, 1), (2, 3, 7)),
        (nn.Conv2d(3, 5, 1), (3, 7, 7)),
        (nn.ConvTranspose3d(3, 5, 1), (2, 3, 7, 7, 7)),
        (nn.BatchNorm2d(3), (2, 3, 7, 7)),
        (nn.GroupNorm(1, 3), (2, 3, 7)),
        (nn.LayerNorm((7, 3)), (2, 7, 3)),
        (nn.GRU(3, 4, bidirectional=True), (2, 7, 3)),
        (nn.LSTMCell(3, 5), (2, 3)),
    ],
    ids=str,
)
def test_widths_and_axes_are_those_of_the_real_tensors(layer, shape):
    output = layer(torch.randn(shape))
    output = output[0] if isinstance(output, tuple) else output
    inputs, outputs = layers.width_of(layer, "in"), layers.width_of(layer, "out")
    assert shape[inputs.axis] == inputs.channels == 3
    assert output.shape[outputs.axis] == outputs.channels
    if layers.is_prunable(layer, "weight"):
        assert layer.weight.shape[layers.input_axis(layer)] == 3
        assert layer.weight.shape[layers.output_axis(layer)] == 5


def test_layers_with_a_width_on_one_side_or_none():
    assert layers.width_of(nn.Embedding(9, 4), "out") == (-1, 4)
    assert layers.width_of(nn.Embedding(9, 4), "in") is None
    assert layers.width_of(nn.ReLU(), "out") is None


@pytest.mark.parametrize(
    ("layer", "weights"),
    [
        (nn.LayerNorm((2, 3)), []),
        (nn.LSTM(2, 3), ["weight_ih_l0", "weight_hh_l0"]),
        (nn.MultiheadAttention(4, 2, add_bias_kv=True), ["in_proj_weight"]),
        (nn.utils.spectral_norm(nn.Linear(2, 3)), ["weight_orig"]),
    ],
)
def test_which_parameters_are_weights(layer, weights):
    own = layer.named_parameters(recurse=False)
    assert [name for name, param in own if layers.is_weight(layer, name, param)] == weights


def test_what_is_depthwise():
    convs = [
        nn.Conv2d(i, o, 1, groups=g) for i, o, g in ((4, 4, 4), (4, 8, 4), (4, 4, 2), (1, 1, 1))
    ]
    assert [layers.is_depthwise(conv) for conv in convs] == [True, False, False, False]
    assert [layers.is_depthwise(c, any_multiplier=True) for c in convs] == [
        True,
        True,
        False,
        False,
    ]
