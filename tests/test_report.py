import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, MixtralConfig, MixtralForCausalLM

from recipemgr import ScheduledModifierManager, UserError, sparsity_report
from tests.toys import assert_same


def counts(model, inputs):
    return {row.name: row.multiplications for row in sparsity_report(model, inputs).layers}


def cnn():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 2))


def mixtral(**options):
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 10}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    return MixtralForCausalLM(MixtralConfig(**sizes, **heads, **options))


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.unused = nn.Linear(4, 2), nn.Linear(4, 6), nn.Linear(4, 4)
        self.places = nn.Embedding(3, 4)

    def forward(self, x):
        x = x + self.places.weight
        return F.linear(x, torch.cat([self.a.weight, self.b.weight])) + (x @ x.T).sum()


def test_sparsity_is_weighted_by_multiplications():
    model = cnn()
    nn.init.zeros_(model[0].weight)
    report = sparsity_report(model, torch.randn(2, 3, 8, 8))
    assert [row.multiplications for row in report.layers] == [2 * 36 * 108, 2 * 288]
    assert report.sparsity == 108 / 396
    assert report.weighted_sparsity == report.to_dict()["weighted_sparsity"] == 7776 / 8352
    for text in (str(report), report._repr_html_()):
        assert "8,352" in text
        assert "weighted by multiplications: 93.10%" in text


def test_without_an_input_nothing_is_said_of_multiplications():
    report = sparsity_report(cnn())
    assert report.weighted_sparsity is report.multiplications is None
    assert "multiplications" not in f"{report} {report.to_dict()}"


@pytest.mark.parametrize(
    ("layer", "shapes", "uses"),
    [
        (nn.Conv1d(4, 6, 3, stride=2, groups=2), [(2, 4, 9)], 8),
        (nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2), [(1, 4, 5, 5)], 25),
        (nn.Linear(4, 6, bias=False), [(4,)], 1),
        (nn.LSTM(4, 6, 2, bidirectional=True), [(5, 2, 4)], 10),
        (nn.GRU(4, 6), [(5, 2, 4)], 10),
        (nn.Bilinear(3, 4, 5), [(2, 3), (2, 4)], 2),
        (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), [(2, 5, 8)], 10),
        (nn.MultiheadAttention(8, 2), [(5, 2, 8)] * 3, 10),
        (nn.utils.parametrizations.spectral_norm(nn.Linear(4, 6)), [(3, 4)], 3),
        (nn.Sequential(*[nn.Linear(4, 4)] * 2), [(3, 4)], 6),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_each_kind_of_layer(layer, shapes, uses, mode):
    with mode():
        report = sparsity_report(layer, tuple(map(torch.randn, shapes)))
    assert {row.multiplications / row.total for row in report.layers} == {uses}


def test_weights_that_a_parent_reads():
    expected = {"a.weight": 24, "b.weight": 72, "unused.weight": 0, "places.weight": 0}
    assert counts(Joined(), torch.randn(3, 4)) == expected


def test_a_tied_embedding_counts_as_the_head_and_not_as_a_lookup():
    model = GPT2LMHeadModel(GPT2Config(vocab_size=10, n_embd=8, n_layer=1, n_head=2))
    found = counts(model, {"input_ids": torch.randint(10, (1, 5))})
    assert (found["transformer.wte.weight"], found["transformer.wpe.weight"]) == (5 * 80, 0)
    assert found["transformer.h.0.attn.c_attn.weight"] == 5 * 8 * 24


def test_fused_experts_and_their_router_are_in_the_total():
    model = mixtral()
    assert sparsity_report(model).total == sum(p.numel() for p in model.parameters() if p.dim() > 1)


@pytest.mark.skipif(transformers.__version__ < "5", reason="each expert is a module of its own")
@pytest.mark.parametrize("kernel", ["eager", "batched_mm", "grouped_mm"])
def test_only_the_chosen_experts_multiply(kernel):
    found = counts(mixtral(experts_implementation=kernel), torch.randint(10, (1, 5)))
    assert found["model.layers.0.mlp.experts.down_proj"] == 5 * 2 * 8 * 16


@pytest.mark.parametrize("wrap", [lambda m: m, nn.DataParallel], ids=["plain", "parallel"])
def test_a_quantized_model_counts_the_same_and_is_left_as_it_was(wrap):
    model, images = cnn(), torch.randn(2, 3, 8, 8)
    expected = counts(model, images)
    manager = ScheduledModifierManager.from_yaml("- !QuantizationModifier {}\n")
    manager.apply(model, calibration_dataloader=[images])
    before = copy.deepcopy(model.train().state_dict())
    assert counts(wrap(model), 9 * images) == expected
    assert_same(model.state_dict(), before)
    assert all(module.training for module in model.modules())


def test_an_input_that_does_not_fit():
    with pytest.raises(UserError, match="does not run on example_input"):
        sparsity_report(cnn(), torch.randn(2, 5, 8, 8))
