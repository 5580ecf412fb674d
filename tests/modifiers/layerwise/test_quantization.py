"""GPTQ and SmoothQuant as recipes use them, alone and with the pruners."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from recipemgr import RecipeError, load_compact, save_compact, sparsity_report
from recipemgr.quantization.control import is_calibrated, suspended
from recipemgr.quantization.coverage import weight_uses
from recipemgr.quantization.grid import round_weight
from tests.layerwise.common import applied, bert, error, gpt2, llama, texts, zeros
from tests.toys import MLP, ConvNet, entry

GPTQ, SMOOTH = "GPTQModifier", "SmoothQuantModifier"
FOUR_BITS = {"num_bits": 4, "group_size": 12}  # which leaves a short last group


def logits(model, batches):
    return torch.cat([model(**batch).logits for batch in batches])


def assert_on_fixed_grids(model, count):
    pinned = [use for uses in weight_uses(model).values() for use in uses if use.is_pinned]
    assert len(pinned) == count
    for use in pinned:
        assert torch.equal(round_weight(use.weight, use.grid_of(use.weight)), use.weight)


@pytest.mark.parametrize(("build", "count"), [(llama, 14), (gpt2, 8)])
def test_it_beats_rounding_and_its_result_is_stored_exactly(build, count, tmp_path):
    dense, batches = build(), texts(8)
    model = applied(copy.deepcopy(dense), batches, GPTQ, {"scheme": {"weights": FOUR_BITS}})
    scheme = {"weights": FOUR_BITS | {"symmetric": True}, "input_activations": None}
    fields = {"scheme": scheme, "ignore": ["lm_head", "Embedding"]}
    plain, wanted = (
        applied(copy.deepcopy(dense), None, "QuantizationModifier", fields),
        logits(dense, batches),
    )
    assert error(logits(model, batches), wanted) < 0.7 * error(logits(plain, batches), wanted)
    assert_on_fixed_grids(model, count)
    assert len(weight_uses(model)) == count
    save_compact(model, tmp_path / "model.safetensors")
    load_compact(fresh := build(), tmp_path / "model.safetensors")
    assert torch.equal(logits(fresh, batches), logits(model, batches))


@pytest.mark.parametrize("strategy", ["tensor", "channel", "group"])
def test_it_takes_the_recipes_formats_and_keeps_the_pruners_zeros(strategy):
    model, batches = ConvNet().eval(), [torch.randn(16, 4, 6, 6)]
    weights = {"num_bits": 4, "symmetric": True, "strategy": strategy}
    layers = {"targets": ["conv", "mix"]}
    recipe = entry("QuantizationModifier", scheme={"weights": weights}) + entry(GPTQ, **layers)
    recipe += entry("SparseGPTModifier", sparsity=0.5, mask_structure="2:4", **layers)
    applied(model, batches, recipe)
    assert_on_fixed_grids(model, 2)
    assert ((model.conv.weight == 0).sum(1) >= 2).all()
    assert is_calibrated(model) and len(weight_uses(model)) == 3


def test_its_own_static_activations_are_calibrated():
    scheme = {"weights": {}, "input_activations": {"symmetric": False}}
    model = applied(MLP(), [torch.randn(9, 16)], GPTQ, {"scheme": scheme})
    with suspended(model):
        exact = model(x := torch.randn(5, 16))
    assert is_calibrated(model) and 0 < error(model(x), exact) < 1e-2


def with_outliers(model):
    for name, param in model.named_parameters():
        if "layernorm" in name or name.endswith(("ln_1.weight", "ln_2.weight")):
            param.detach()[3] += 60
    return model


@pytest.mark.parametrize(
    "build", [llama, gpt2, lambda: llama("Gemma")], ids=["llama", "gpt2", "gemma"]
)
def test_smoothing_finds_the_norms_and_keeps_the_outputs(build):
    dense, batches = with_outliers(build()), texts()
    model = applied(copy.deepcopy(dense), batches, SMOOTH, {"smoothing_strength": 0.5})
    assert error(logits(model, batches), logits(dense, batches)) < 1e-6
    assert max(p.max() for p in model.parameters() if p.dim() == 1) < 15


def test_smoothing_helps_quantized_activations():
    dense, x = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16)), torch.randn(200, 16)
    dense[0].weight.detach()[3], dense[1].weight.detach()[:, 3] = 100, 0.002
    plain = applied(copy.deepcopy(dense), [x], GPTQ, {"scheme": "W8A8"})
    smooth = applied(copy.deepcopy(dense), [x], "llm-w8a8")
    assert error(smooth(x), dense(x)) < 0.05 * error(plain(x), dense(x))


def test_smoothing_never_changes_what_a_residual_stream_carries():
    model = bert()
    before = copy.deepcopy(model.bert.encoder.layer[0].state_dict())
    mappings = [[["re:.*intermediate.dense"], "re:.*attention.output.LayerNorm"]]
    with pytest.raises(RecipeError, match=r"mappings: dividing .* changes the model's outputs"):
        applied(model, texts(), SMOOTH, {"mappings": mappings})
    applied(model, texts(), SMOOTH, {"smoothing_strength": 0.5})
    assert_close(model.bert.encoder.layer[0].state_dict(), before, rtol=0, atol=0)


UNTAGGED = r"""
first_stage:
  run_type: oneshot
  first_modifiers:
    SparseGPTModifier:
      sparsity: 0.5
      mask_structure: "2:4"
      percdamp: 0.02
      sequential_update: true
    SmoothQuantModifier:
      mappings:
        - [["re:.*gate_proj", "re:.*up_proj"], "re:.*post_attention_layernorm"]
        - ["re:.*down_proj", "re:.*up_proj"]
    ConstantPruningModifier: {targets: ["re:.*up_proj.weight"], start: 0}
second_stage:
  second_modifiers:
    LegacyQuantizationModifier:
      ignore: [lm_head, SiLU]
      post_oneshot_calibration: true
      config_groups:
        only:
          targets: [Linear]
          weights: {num_bits: 6, type: int, strategy: channel}
    GPTQModifier:
"""


def test_an_untagged_recipe_runs_with_all_four_methods_in_its_dialect():
    model = applied(llama(), texts(), UNTAGGED)
    assert_on_fixed_grids(model, 14)
    assert {use.format.bits for uses in weight_uses(model).values() for use in uses} == {6}
    assert len(zeros(model)) == 14 and min(zeros(model).values()) >= 0.5


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("type: int", "type: float", "line 23: config_groups.only.weights.type: must be 'int'"),
        ("type: int", "actorder: group", "line 23: .*actorder: .*no such field"),
        ("start: 0", "start: 0, start_epoch: 1", "line 14: .*given too"),
        ("SparseGPTModifier", "SparseGTPModifier", "line 5: .*did you mean 'SparseGPTModifier'"),
        ("re:.*down_proj", "re:.*o_proj", "o_proj does not take the 48 outputs"),
        ("post_oneshot_calibration: true", "start: 2", "needs this, config_groups, or a Quantiz"),
        ("GPTQModifier:", "GPTQModifier: {scheme: W4A61}", "did you mean 'W4A16'"),
    ],
)
def test_its_faults_are_named(old, new, message):
    with pytest.raises(RecipeError, match=message):
        applied(llama(), texts(1), UNTAGGED.replace(old, new))


@pytest.mark.parametrize("name", ["llm-2-4", "llm-w4a16", "llm-w8a8"])
def test_the_bundled_recipes_leave_embeddings_and_the_head(name):
    report = sparsity_report(applied(gpt2(), texts(), name))
    touched = [layer.name for layer in report.layers if layer.quantized or layer.sparsity >= 0.5]
    assert len(touched) == 8 and all(name.startswith("transformer.h.") for name in touched)
