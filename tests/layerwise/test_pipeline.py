"""The statistics are those of what each layer is really multiplied by, in any kind of model."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

from recipemgr import UserError
from recipemgr.layerwise.layers import layers_of
from recipemgr.model.names import Targets
from tests.layerwise.common import applied, bert, correlated, error, llama, statistics_of, texts


def halve(layer):
    layer.weight.detach()[:, ::2] = 0


class ByMatmul(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (nn.Linear(6, 4, bias=False), (3, 5, 6)),
        (ByMatmul(6, 4, bias=False), (9, 6)),
        (Conv1D(4, 6), (3, 5, 6)),
        (nn.Conv1d(4, 6, 4, padding="same", dilation=3, bias=False), (2, 4, 15)),
        (nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2, bias=False), (2, 4, 7, 6)),
        (nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect", bias=False), (4, 5, 5)),
        (nn.Conv3d(2, 3, 2, padding="valid", bias=False), (2, 2, 3, 4, 5)),
        (nn.ConvTranspose2d(4, 6, (3, 2), 2, (1, 2), 1, 2, False, (2, 1)), (2, 4, 5, 5)),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_gram_matrix_predicts_the_error_of_any_weight(module, shape):
    x = torch.randn(shape) * torch.rand(shape[-1])
    if isinstance(module, Conv1D):
        module.bias = nn.Parameter(torch.zeros(4))
        x -= x.mean((0, 1))  # as the statistics of a layer with a bias are centred
    (layer,) = layers_of(Targets(module)).values()
    (statistics,) = statistics_of(module, [x]).values()
    weight, before = layer.read(), module(x)
    layer.write(new := torch.randn_like(weight))
    assert statistics.error(weight, new) == pytest.approx(error(module(x), before), rel=1e-3)


@pytest.mark.parametrize("outputs", [2, 12], ids=["narrow", "wide"])
def test_a_layer_sees_the_compressed_inputs_and_the_dense_outputs(outputs):
    model = nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, outputs, bias=False))
    dense, x = copy.deepcopy(model), correlated(3000, 8)
    found = statistics_of(model, list(x.split(700)), lambda own: own.write(own.read() + 0.03))
    found = found["2.weight"]
    inputs, gaps = model[:2](x), dense(x) - dense[2](model[:2](x))
    assert_close(found.gram[0], inputs.T @ inputs / len(x))
    assert_close(found.drift[0], gaps.T @ inputs / len(x))
    assert_close(found.offset[0], gaps.mean(0))


def test_attention_shows_the_inputs_of_both_of_its_weights():
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x, padding = torch.randn(5, 5, 8), torch.arange(5) >= torch.tensor([5, 2, 3, 4, 1])[:, None]
    found = statistics_of(model, [{"src": x, "src_key_padding_mask": padding}])
    assert_close(found["self_attn.in_proj_weight"].mean[0], x[~padding].mean(0))
    attended = model.self_attn(x, x, x, padding)[0][~padding].mean(0)
    assert_close(model.self_attn.out_proj(found["self_attn.out_proj.weight"].mean[0]), attended)
    assert found["linear2.weight"].rows == 15


def test_padding_is_left_out():
    model, ids = bert(), torch.randint(2, 64, (3, 7))
    mask = F.pad(torch.ones_like(ids), (0, 5))
    plain = statistics_of(model, [{"input_ids": ids}])
    for batch in ({"input_ids": F.pad(ids, (0, 5)), "attention_mask": mask},
                  ((F.pad(ids, (0, 5)), mask), None)):  # fmt: skip
        for name, found in statistics_of(model, [batch]).items():
            assert_close(found.gram, plain[name].gram, rtol=1e-3, atol=1e-5)


def test_the_model_runs_twice_for_each_batch_and_is_left_as_it_was():
    model, calls, threads = llama().train(), [], threading.active_count()
    model.model.layers[0].register_forward_hook(lambda *args: calls.append(model.config.use_cache))
    found = statistics_of(model, texts(3))
    assert calls == [False] * (1 + 2 * 3)
    assert model.training and model.config.use_cache and threading.active_count() == threads
    assert [name.split(".")[-2] for name in found][1:4] == ["q_proj", "k_proj", "v_proj"]


class Unusual(nn.Module):
    """It is declared out of order, routes by value, repeats a layer and keeps a value on itself."""

    def __init__(self):
        super().__init__()
        self.last, self.unused, self.twice = (nn.Linear(4, 4, bias=False) for _ in range(3))
        self.experts = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(2))

    def forward(self, x):
        self.skip = x
        x = self.twice(self.twice(self.experts[int(x[0, 0] > 0)](x)))
        return self.last(x * 0 + self.skip)


def test_any_forward_is_followed():
    batches = [torch.rand(3, 4), -torch.rand(5, 4), torch.rand(7, 4)]
    found = statistics_of(Unusual(), batches, halve)
    assert {name: own.rows for name, own in found.items()} == {
        "experts.0.weight": 5,
        "experts.1.weight": 10,
        "twice.weight": 30,
        "last.weight": 15,
    }
    assert_close(found["last.weight"].mean[0], torch.cat(batches).mean(0))


class Reordering(nn.Sequential):
    def forward(self, x):
        return self[1](x[self[0](x)[:, 0].argsort()])


def test_rows_that_compression_has_reordered_are_not_fitted_to_each_other():
    model = Reordering(nn.Linear(16, 1), nn.Linear(16, 16))
    assert statistics_of(model, [torch.randn(500, 16)], halve)["1.weight"].drift is None


class WithASink(nn.Sequential):
    """Like a ViT, it makes one token of each sample huge, and any token would do."""

    def forward(self, x):
        scores = self[0](x)
        return self[1](x + 10 * (scores == scores.amax(1, keepdim=True)))


def test_a_huge_token_that_moves_elsewhere_is_not_blurred():
    model, x = WithASink(nn.Linear(16, 1), nn.Linear(16, 16)), torch.randn(20, 200, 16)
    found = statistics_of(model, [x], halve)["1.weight"]
    assert not found.drift.any()


def test_batch_norms_get_their_dense_mean_and_deviation_back():
    model = nn.Sequential(
        nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 6, 1), nn.BatchNorm2d(6)
    ).eval()
    x = torch.randn(60, 4, 8, 8) + 1
    wanted = torch.std_mean(model(x), (0, 2, 3))
    statistics_of(model, list(x.split(25)), halve)
    assert_close(torch.std_mean(model(x), (0, 2, 3)), wanted, rtol=0.02, atol=1e-4)


@pytest.mark.parametrize(
    ("batch", "kind"), [(torch.ones(2, 5), RuntimeError), (torch.ones(2, 4) / 0, UserError)]
)
def test_a_bad_batch_raises_before_any_change_and_leaves_no_thread(batch, kind):
    model, threads = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), threading.active_count()
    with pytest.raises(kind):
        statistics_of(model, [torch.ones(2, 4), batch], halve)
    assert model[0].weight.all() and threading.active_count() == threads


def test_rough_statistics_have_three_digits_even_far_from_zero():
    model, x = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)), torch.randn(512, 256) + 30
    exact, rough = (
        statistics_of(
            copy.deepcopy(model), [x], lambda layer: layer.write(layer.read() / 2), rough=r
        )
        for r in (False, True)
    )
    ours, theirs = rough["1.weight"].centred(), exact["1.weight"].centred()
    assert error(ours.gram, theirs.gram) < 1e-4


def test_a_large_model_is_pruned_as_well_in_bfloat16(monkeypatch):
    dense = nn.Sequential(nn.Conv2d(128, 512, 3), nn.ReLU(), nn.Conv2d(512, 1024, 1))
    x, fields = torch.randn(16, 128, 8, 8), {"sparsity": 0.8, "targets": ["0", "2"]}
    rough = applied(copy.deepcopy(dense), [x], "SparseGPTModifier", fields)
    monkeypatch.setattr("recipemgr.model.precision.cpu_has_bfloat16", lambda: False)
    exact = applied(copy.deepcopy(dense), [x], "SparseGPTModifier", fields)
    assert error(rough(x), dense(x)) == pytest.approx(error(exact(x), dense(x)), rel=0.03)
