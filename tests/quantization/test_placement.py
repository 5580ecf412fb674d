import copy

import pytest
import torch
from torch import nn

from recipemgr import RecipeError, ScheduledModifierManager, sparsity_report
from recipemgr.quantization import suspended
from tests.quantization.nets import (
    FAMILIES,
    HAND_WRITTEN,
    Block,
    Gated,
    LanguageModel,
    Siamese,
    bert,
    call,
    distance,
    llama,
    qat,
    quantized,
    sentences,
    settled,
    sites,
    torchvision_model,
)
from tests.toys import Training, assert_same, one_shot

BLOCK_SITES = {"stem:input0", "conv:input0", "fc:input0", ":add0_norm", ":add1_pool", ":pool0_relu"}


def bits(model):
    return {
        layer.name.removesuffix(".weight"): layer.bits for layer in sparsity_report(model).layers
    }


def block(**fields):
    return quantized(Block(), Block.input(), **fields)


def test_nothing_sits_inside_a_fused_unit_and_adds_and_pools_are_covered():
    assert sites(block()) == BLOCK_SITES


@pytest.mark.parametrize("fields", [{"model_fuse_fn_name": "no_fuse"}, {"scheme": "tensorrt"}])
def test_without_fusing_each_call_of_a_shared_relu_has_its_own_range(fields):
    unfused = {"stem_norm:input0", "norm:input0", "relu:input0", "relu:input0_call2"}
    assert sites(block(**fields)) == BLOCK_SITES | unfused


def test_an_identity_does_not_part_a_norm_from_its_relu():
    unit = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Identity(), nn.ReLU()
    model = quantized(nn.Sequential(*unit, nn.Conv2d(4, 4, 1)), torch.randn(4, 3, 5, 5))
    assert sites(model) == {"0:input0", "4:input0"}


def test_a_shared_encoder_keeps_a_range_for_each_of_its_calls():
    model, x = Siamese(), Siamese.input()
    wanted = model(*x)
    assert max(map(distance, wanted, quantized(model, x)(*x))) < 0.03


def test_legacy_fields_quantize_outputs_too():
    assert sites(block(weight_bits=8)) == BLOCK_SITES | {"fc:output"}
    assert sites(block(quantize_linear_activations=False)) == BLOCK_SITES
    assert bits(block(weight_bits=5, reduce_range=True)) == {"stem": 4, "conv": 4, "fc": 4}
    assert bits(block(exclude_module_types=["Linear"])) == {"stem": 8, "conv": 8, "fc": None}


def test_a_transformers_small_tables_stay_in_float_unless_they_are_named():
    def types(**fields):
        return bits(one_shot(qat(**fields), bert()))["bert.embeddings.token_type_embeddings"]

    assert (types(), types(scheme_overrides={"Embedding": "default"})) == (None, 8)


@pytest.mark.parametrize(("fields", "wanted"), [({}, 8), ({"quantize_embeddings": False}, None)])
def test_embeddings(fields, wanted):
    assert bits(quantized(LanguageModel(), LanguageModel.input(), **fields))["tokens"] == wanted


def test_names_match_by_whole_parts():
    model = nn.Sequential(*[nn.Linear(2, 2) for _ in range(11)])
    on = bits(quantized(model, torch.randn(4, 2), submodules=["1"]))
    assert [name for name in on if on[name]] == ["1"]


def test_ignore_beats_the_longest_name_which_beats_the_class():
    def weights(count):
        return {"weights": {"num_bits": count, "symmetric": True}}

    model = nn.Sequential(nn.Sequential(*[nn.Linear(2, 2) for _ in range(3)]), nn.Linear(2, 2))
    overrides = {"Linear": weights(3), "0": weights(4), "0.1": weights(5), "0.2": weights(6)}
    quantized(model, torch.randn(4, 2), scheme_overrides=overrides, ignore=["0.2"])
    assert bits(model) == {"0.0": 4, "0.1": 5, "0.2": None, "1": 3}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ignore": ["stme"]}, "'stme' matches no module.*'stem'"),
        ({"ignore": ["re:.*proj"]}, "matches no module.*strict: false"),
        ({"ignore": ["re:("]}, "not a regular expression"),
        ({"scheme": {"weights": {"strategy": "token"}}}, "only activations can be dynamic"),
        ({"scheme": {"input_activations": {"group_size": 8}}}, "only weights can have"),
        (
            {"scheme": {"weights": {"strategy": "tensor", "group_size": 8}}},
            "needs the strategy group",
        ),
        ({"submodules": ["nothing"]}, "submodules: 'nothing'"),
        ({"scheme_overrides": {"LSTM": None}}, "scheme_overrides: 'LSTM'"),
        ({"ignore": ["fc"], "weight_bits": 8}, "weight_bits: .*cannot be mixed"),
        ({"activation_bits": 9}, "activation_bits"),
        ({"scheme": {"weights": {"num_bits": 1}}}, "scheme.weights.num_bits"),
        ({"scheme": "tensorRT2"}, "did you mean 'tensorrt'"),
        ({"end_epoch": 3}, "end_epoch: must be -1"),
        ({"start_epoch": 2, "freeze_bn_stats_epoch": 1}, "freeze_bn_stats_epoch: 1 is before"),
        ({"model_fuse_fn_name": "double"}, "defines no method 'double'"),
        ({"num_calibration_steps": 3}, "pass calibration_dataloader="),
    ],
)
def test_faults_are_named_before_the_model_changes(fields, message):
    model = Block()
    with pytest.raises(RecipeError, match=message):
        ScheduledModifierManager.from_yaml(qat(**fields)).initialize(model)
    assert model.state_dict().keys() == Block().state_dict().keys()


def test_patterns_name_modules_and_the_innermost_match_wins():
    overrides = {
        "model.layers.0": {"weights": {"num_bits": 6}},
        "re:.*up_proj": {"weights": {"num_bits": 4}},
    }
    on = bits(quantized(llama(), sentences(), ignore=["re:.*attn$"], scheme_overrides=overrides))
    first = {name.rpartition(".")[2]: count for name, count in on.items() if ".0." in name}
    assert [first[f"{name}_proj"] for name in ("q", "gate", "up")] == [None, 6, 4]


def test_a_transformer_rounds_only_around_its_products():
    assert {
        site.rpartition(".")[2] for site in sites(quantized(LanguageModel(), LanguageModel.input()))
    } == {
        *(f"self_attn:input{place}" for place in ("0", "1", "2", "_of_out_proj")),
        *("linear1:input0", "linear2:input0"),
    }
    convnext = quantized(torchvision_model("convnext"), torch.randn(2, 3, 32, 32))
    block = {
        site.removeprefix("features.1.0") for site in sites(convnext) if "features.1.0" in site
    }
    assert block == {".block.0:input0", ".block.0:output", ".block.3:input0", ".block.5:input0"}


def test_gates_are_rounded_and_what_only_feeds_the_output_is_not():
    assert sites(quantized(Gated(), torch.randn(4, 2, 3), ignore=["head"])) >= {"gate:output"}
    se = quantized(torchvision_model("efficientnet"), torch.randn(2, 3, 32, 32))
    assert {"mul0_scale_activation", "mul1_input"} <= {
        site.rpartition(":")[2] for site in sites(se)
    }

    class Decoding(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.sigmoid = nn.Conv1d(2, 5, 1), nn.Sigmoid()

        def forward(self, x):
            rows = self.sigmoid(self.conv(x))
            level = torch.cat([rows[:, :4] * 640, rows[:, 4:]], 1)
            return torch.cat([level, level], 2)

    assert sites(quantized(Decoding(), torch.randn(4, 2, 3))) == {"conv:input0"}


def test_an_activation_that_blocks_share_is_rounded_by_each_block():
    class Split(nn.Module):
        def __init__(self):
            super().__init__()
            act = nn.SiLU()
            self.a, self.b = (
                nn.Sequential(nn.Conv1d(n, 4, 1), FrozenBatchNorm1d(4), act) for n in (2, 4)
            )
            self.head = nn.Conv1d(4, 1, 1)

        def forward(self, x):
            parts = list(self.a(x).chunk(2, 1))
            return self.head(self.b(torch.cat(parts[::-1], 1)))

    class FrozenBatchNorm1d(nn.Module):
        def __init__(self, channels):
            super().__init__()
            self.register_buffer("running_var", torch.rand(channels, 1) + 1)

        def forward(self, x):
            return x * self.running_var.rsqrt()

    inputs = {"a.0:input0", "b.0:input0", "head:input0", ":cat0_a", ":cat1_a"}
    outputs = {"a.1:output", "a:output", "b.1:output"}
    assert sites(quantized(Split(), torch.randn(4, 2, 3))) == inputs | outputs


def test_a_sequential_that_is_only_a_list_adds_no_data_flow():
    class Concat(nn.Module):
        def forward(self, parts):
            return torch.cat(parts, 1)

    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = nn.Sequential(nn.Conv1d(2, 2, 1), Concat(), nn.Conv1d(4, 1, 1))

        def forward(self, x):
            first, join, last = self.steps
            return last(join([x, first(x)]))

    join = quantized(Routed(), torch.randn(4, 2, 3)).steps[1]
    assert join.quantizer_cat0_input[2] == join.quantizer_cat1_input[2] == 1


def test_without_strict_a_name_may_match_nothing():
    assert sites(block(ignore=["nothing"], strict=False)) == BLOCK_SITES


@pytest.mark.parametrize("net", HAND_WRITTEN)
def test_hand_written_models_stay_near_float_and_are_exact_when_suspended(net):
    x = net.input()
    model = settled(net(), x)
    wanted = call(model, x)
    got = call(quantized(model, x), x)
    pairs = zip(*map(torch.utils._pytree.tree_leaves, (wanted, got)), strict=True)
    assert all(0 < distance(*pair) < 0.08 for pair in pairs)
    assert set(bits(model).values()) == {8}
    with suspended(model):
        assert_same(call(model, x), wanted)


@pytest.mark.parametrize("fields", [{}, {"activation_bits": 8}], ids=["scheme", "legacy"])
@pytest.mark.parametrize("family", FAMILIES)
def test_torchvision_trains_unmodified(family, fields):
    model, x = torchvision_model(family), torch.randn(4, 3, 32, 32)
    optimizer = Training(qat(**fields), model).optimizer
    for _ in range(2):
        model(x).square().mean().backward()
        optimizer.step()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())
    assert set(bits(model).values()) == {8}
    twin = copy.deepcopy(settled(model, x))
    assert_same(twin(x), model(x))
    with suspended(twin):
        assert not torch.equal(twin(x), model(x))


def test_bert_keeps_its_mask_exact():
    model, x = bert().eval(), sentences()
    wanted = model(**x).logits
    got = quantized(model, x)(**x).logits
    assert 0 < distance(wanted, got) < 0.1
    assert {n for name, n in bits(model).items() if "token_type" not in name} == {8}
    padded = x | {"input_ids": x["input_ids"] * x["attention_mask"]}
    assert_same(model(**padded).logits, got)


def test_what_a_layer_stores_on_itself_is_kept():
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    layer = quantized(nn.Sequential(Counting(2, 2)), torch.randn(4, 2))[0]
    calls = layer.calls
    layer(torch.randn(2))
    assert layer.calls == calls + 1
