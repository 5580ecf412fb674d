import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from recipemgr.quantization import grid
from recipemgr.quantization.policy import Format
from tests.quantization.nets import qat, quantized
from tests.toys import Training, assert_same


def by_the_formula(values, low, high, bits, symmetric):
    least, most = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    low, high = torch.tensor(min(low, 0.0)), torch.tensor(max(high, 0.0))
    step = (2 * max(-low, high) if symmetric else high - low) / (most - least)
    step = step.clamp(min=torch.finfo().eps)
    zero = 0 if symmetric else least - (low / step).round()
    codes = (values / step).round() + zero
    return (codes.clamp(least, most) - zero) * step, (least <= codes) & (codes <= most)


ends = st.floats(-50, 50, width=32)


@given(ends, ends, st.integers(2, 8), st.booleans())
def test_activations_and_their_gradients_follow_the_formula(a, b, bits, symmetric):
    low, high = sorted((a, b))
    values = torch.linspace(-60, 60, 1001).requires_grad_()
    observed = torch.tensor([[low], [high], [1.0]])
    got = grid.round_activation(
        values, grid.activation_grid(observed, Format(bits, symmetric), None, 1)
    )
    got.sum().backward()
    wanted, inside = by_the_formula(values.detach(), low, high, bits, symmetric)
    assert_same(got, wanted)
    assert_same(values.grad, inside.float())


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("strategy", ["tensor", "channel"])
def test_weights_take_few_values_and_zeros_stay(bits, symmetric, strategy):
    layer = nn.Linear(600, 3, bias=False)
    with torch.no_grad():
        layer.weight.mul_(torch.tensor([[1.0], [2.0], [3.0]]))[:, :5] = 0
    weights = {"num_bits": bits, "symmetric": symmetric, "strategy": strategy}
    quantized(layer, torch.eye(600), scheme={"input_activations": None, "weights": weights})
    rounded = layer(torch.eye(600)).T.detach()
    assert all(len(row.unique()) <= 2**bits for row in rounded)
    assert (len(rounded.unique()) <= 2**bits) == (strategy == "tensor")
    assert not rounded[:, :5].any()
    assert (rounded - layer.weight).abs().max() <= layer.weight.abs().max() / (2**bits - 2) * 1.01


def test_the_first_batch_sets_a_range_and_later_ones_move_it_by_a_hundredth():
    layer = nn.Linear(2, 2)
    Training(qat(), layer)
    for batch in ([-1.0, 2.0], [-11.0, 102.0], [0.0, torch.inf]):
        layer(torch.tensor(batch))
    assert layer.quantizer_input0.flatten().tolist() == pytest.approx([-1.1, 3.0, 1.0])


def test_until_a_range_is_set_activations_pass_unchanged():
    model, x = nn.Sigmoid(), torch.randn(50)
    Training(qat(), nn.Sequential(model, nn.Linear(50, 1)))
    assert_same(model.eval()(x), x.sigmoid())
    assert not model.quantizer_input0.any()


def test_a_fused_weight_per_tensor_is_even_once_the_norm_is_folded():
    model = nn.Sequential(nn.Conv1d(40, 3, 1, bias=False), nn.BatchNorm1d(3, eps=1e-12))
    model[1].weight.data = torch.tensor([0.5, -2.0, 3.0])
    x = torch.eye(40).unsqueeze(2)
    weights = {"num_bits": 3, "symmetric": True, "strategy": "tensor"}
    folded = quantized(model, x, scheme={"input_activations": None, "weights": weights})(x)
    steps = folded / folded.abs().max() * 3
    torch.testing.assert_close(steps, steps.round())
