"""Dynamic activations, grouped scales and pinned grids."""

import copy

import pytest
import torch
from torch import nn

from recipemgr import load_checkpoint, save_checkpoint
from recipemgr.quantization.control import mirror
from recipemgr.quantization.coverage import weight_uses
from recipemgr.quantization.install import pin
from tests.quantization.nets import Block, qat, quantized
from tests.toys import assert_same, one_shot


def rounded_inputs(x, **form):
    layer = nn.Linear(x.shape[-1], x.shape[-1], bias=False)
    nn.init.eye_(layer.weight)
    return one_shot(qat(scheme={"input_activations": form, "weights": None}), layer)(x).detach()


def test_each_token_has_a_symmetric_scale_of_its_own():
    x = torch.randn(2, 3, 8) * torch.tensor([0.0, 1, 1000]).view(3, 1)
    scale = (x.abs().amax(-1, keepdim=True) / 127.5).clamp(min=torch.finfo().eps)
    assert_same(rounded_inputs(x, strategy="token"), (x / scale).round().clamp(max=127) * scale)


def test_a_dynamic_range_spans_the_present_values_and_zero():
    x = 1 + torch.rand(5, 8)
    scale = x.max() / 255
    assert_same(rounded_inputs(x, dynamic=True), (x / scale).round() * scale)


def transposed_linear():
    from transformers.pytorch_utils import Conv1D

    return Conv1D(3, 10)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("build", [lambda: nn.Linear(10, 3), transposed_linear])
def test_a_group_is_rounded_as_a_channel_of_its_size_would_be(build, symmetric):
    def rounded(layer, **form):
        weights = {"num_bits": 3, "symmetric": symmetric, **form}
        one_shot(qat(scheme={"input_activations": None, "weights": weights}), layer)
        nn.init.zeros_(layer.bias)
        return layer(torch.eye(layer.weight.numel() // 3)).T.detach()

    layer, parts = build(), []
    matrix = layer.weight.detach() if isinstance(layer, nn.Linear) else layer.weight.detach().T
    for columns in matrix.split(4, 1):  # the last group is short
        part = nn.Linear(columns.shape[1], 3)
        part.weight.data = columns.clone()
        parts.append(rounded(part))
    assert_same(rounded(layer, group_size=4), torch.cat(parts, 1))


def test_a_pinned_grid_holds_through_every_way_of_storing_a_model(tmp_path):
    recipe = qat(scheme={"input_activations": None, "weights": {"num_bits": 4, "group_size": 4}})

    def build():
        return nn.Sequential(nn.Linear(8, 3, bias=False))

    model, x = one_shot(recipe, build()), torch.eye(8)
    ((use,),) = weight_uses(model).values()
    grid = use.grid_of(3 * use.weight)
    use.weight.data = grid.steps(use.weight.data) * grid.spread(use.weight).scale
    pin(use.quantizer, use.path, grid)
    assert_same(model(x), use.weight.T)

    save_checkpoint(tmp_path / "pinned.pth", model, None)
    load_checkpoint(tmp_path / "pinned.pth", loaded := build())
    (structured := one_shot(recipe, build())).load_state_dict(model.state_dict())
    for twin in (loaded, structured, copy.deepcopy(model)):
        assert_same(twin.state_dict(), model.state_dict())
        assert_same(twin(x), model(x))
    structured.load_state_dict(one_shot(recipe, build()).state_dict())
    assert not any(use.is_pinned for (use,) in weight_uses(structured).values())


def test_a_copy_can_be_given_the_same_quantizers():
    model, x = Block().eval(), Block.input()
    twin = copy.deepcopy(model)
    mirror(quantized(model, x), twin)
    assert_same(twin(x), model(x))
