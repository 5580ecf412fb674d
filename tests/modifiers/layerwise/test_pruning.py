"""SparseGPT and Wanda as recipes use them."""

import copy
import warnings

import pytest
import torch
import torchvision
import transformers
from torch import nn

from recipemgr import RecipeError, ScheduledModifierManager, UserError
from tests.layerwise.common import applied, bert, correlated, error, gpt2, llama, texts, zeros
from tests.toys import MLP, STEPS, ConvNet, Training, assert_same, batch, entry, snapshot

SPARSE_GPT, WANDA = "SparseGPTModifier", "WandaPruningModifier"
each_tag = pytest.mark.parametrize("tag", [SPARSE_GPT, WANDA])
HALF = {"sparsity": 0.5}


@each_tag
@pytest.mark.parametrize(
    ("build", "block", "count"),
    [(llama, "model.layers.", 14), (gpt2, "transformer.h.", 8), (bert, "bert.", 13)],
)
def test_a_transformers_body_gets_2_4_along_its_inputs(tag, build, block, count):
    model = applied(build(), texts(), tag, HALF | {"mask_structure": "2:4"})
    assert len(zeros(model)) == count
    for name in zeros(model):
        weight = model.get_parameter(name)
        rows = weight.T if build is gpt2 else weight
        assert name.startswith(block) and "emb" not in name
        assert ((rows == 0).reshape(-1, 4).sum(1) == 2).all()


def separable():
    stem, depthwise = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8)
    body = (
        nn.Conv2d(8, 16, 1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.ConvTranspose2d(16, 6, 2, groups=2),
    )
    return nn.Sequential(stem, depthwise, *body, nn.Flatten(), nn.Linear(150, 4))


@pytest.mark.parametrize("structure", ["0:0", "block4"])
def test_a_cnn_keeps_its_stem_its_head_and_its_depthwise_layers(structure):
    fields = {"sparsity": 0.75, "mask_structure": structure}
    model = applied(separable(), [torch.randn(8, 3, 8, 8)], SPARSE_GPT, fields)
    assert zeros(model) == {"2.weight": 0.75, "5.weight": 0.75}
    blocks = (model[5].weight == 0).unflatten(0, (-1, 4)).sum(1)
    assert (set(blocks.unique().tolist()) == {0, 4}) == (structure == "block4")


def test_weights_that_a_parent_multiplies_by_are_found():
    model = torchvision.models.SwinTransformer([4, 4], 8, [1, 1], [1, 2], [2, 2], num_classes=3)
    applied(model, [torch.randn(2, 3, 16, 16)], SPARSE_GPT, HALF)
    assert zeros(model)["features.1.0.attn.qkv.weight"] == 0.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_it_beats_magnitude_in_any_precision(dtype):
    dense, x = MLP().to(dtype), correlated(500, 16).to(dtype)
    fitted = applied(copy.deepcopy(dense), [x], SPARSE_GPT, HALF)
    blind = applied(copy.deepcopy(dense), None, SPARSE_GPT, HALF | {"num_calibration_steps": 0})
    kept = dense.fc1.weight.abs()[blind.fc1.weight != 0]
    assert kept.min() >= dense.fc1.weight.abs().median()
    assert zeros(fitted) == zeros(blind) == {"fc1.weight": 0.5}
    assert error(fitted(x), dense(x)) < 0.3 * error(blind(x), dense(x))


def test_it_works_under_autocast_and_inference_mode():
    model = MLP()
    with torch.inference_mode(), torch.autocast("cpu"):
        applied(model, [torch.randn(9, 16).bfloat16()], SPARSE_GPT, HALF)
    assert zeros(model) == {"fc1.weight": 0.5}


@pytest.mark.parametrize("targets", [None, ["model.layers.0", r"re:.*layers\.1$"]])
def test_each_target_may_have_its_own_sparsity(targets):
    fields = {"sparsity": [0.25, 0.75], "targets": targets, "ignore": ["re:.*k_proj", "LlamaMLP"]}
    assert zeros(applied(llama(), texts(), SPARSE_GPT, fields)) == {
        f"model.layers.{block}.self_attn.{letter}_proj.weight": sparsity
        for block, sparsity in enumerate(fields["sparsity"])
        for letter in "qvo"
    }


def test_what_is_outside_the_body_is_pruned_when_named():
    fields = HALF | {"targets": ["lm_head", "model.embed_tokens.weight"]}
    pruned = zeros(applied(llama(), texts(), SPARSE_GPT, fields))
    assert pruned == {"model.embed_tokens.weight": 0.5, "lm_head.weight": 0.5}


def test_what_is_left_out_is_named():
    experts = llama("Mixtral", num_local_experts=2, num_experts_per_tok=1)
    if transformers.__version__ >= "5":  # before, each expert had Linear layers
        with pytest.warns(UserWarning, match="leaves out .*experts.gate_up_proj"):
            applied(experts, texts(), SPARSE_GPT, HALF)
    model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 2))
    model[1].spare = nn.Linear(8, 8)
    with warnings.catch_warnings(record=True, action="always") as caught:
        applied(model, [torch.randn(9, 6)], WANDA, HALF | {"mask_structure": "2:4"})
    misfit, unreached, *_ = (str(warning.message) for warning in caught)
    assert "0.weight: 2:4 does not fit" in misfit and "1.spare.weight" in unreached
    assert zeros(model) == {"1.weight": 0.5}


def test_a_target_that_is_no_layer_is_named():
    with pytest.warns(UserWarning, match="leaves out fc1.bias"):
        applied(MLP(), [torch.randn(9, 16)], WANDA, HALF | {"targets": ["fc1.weight", "fc1.bias"]})


def test_one_shot_runs_wherever_the_first_releases_did():
    def one_shot(model, batches=None, **variables):
        manager = ScheduledModifierManager.from_yaml(
            "one-shot", recipe_variables={"sparsity": 0.5, **variables}
        )
        manager.apply(model, calibration_dataloader=batches)
        return zeros(model)

    x, labels, half = torch.randn(9, 16), torch.randint(4, (9,)), {"fc1.weight": 0.5}
    assert one_shot(MLP(), [(x, labels)], calibration_batches=None) == half
    assert one_shot(nn.Sequential(nn.Embedding(4, 8)), [labels]) == {"0.weight": 0.5}
    with pytest.warns(UserWarning, match="activations stay in float"):
        assert one_shot(MLP(), calibration_batches=0) == half
    with pytest.raises(RecipeError, match="or go by magnitude alone"):
        one_shot(applied(MLP(), [x], "QuantizationModifier", {"start_epoch": 0}))


def test_by_default_one_shot_prunes_only_where_it_costs_little():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
    x = torch.randn(2048, 64)
    with pytest.warns(UserWarning, match="makes no zeros"):
        assert zeros(applied(copy.deepcopy(model), [x], "one-shot")) == {}
    model[0].weight.data[:, 16:] *= 0.01
    wanted = model(x)
    assert zeros(applied(model, [x], "one-shot")) == {"0.weight": pytest.approx(0.7, abs=0.01)}
    assert error(model(x), wanted) < 0.04


def test_a_second_application_changes_nothing_and_a_sparser_one_may_keep_the_zeros():
    model, x = MLP(), [correlated(200, 16)]
    once = snapshot(applied(model, x, SPARSE_GPT, HALF))
    assert_same(snapshot(applied(model, x, SPARSE_GPT, HALF)), once)
    applied(
        model, [torch.randn(99, 16)], SPARSE_GPT, {"sparsity": 0.625, "preserve_sparsity_mask": 1}
    )
    assert not model.fc1.weight[once["fc1.weight"] == 0].any()
    assert zeros(model) == {"fc1.weight": 0.625}


def test_a_calibration_function_runs_the_batches_and_a_generator_is_read_once():
    def run(batch, module):
        module(batch["pixels"] / 255)

    batches = ({"pixels": torch.rand(4, 4, 6, 6) * 255} for _ in range(3))
    model = applied(ConvNet(), batches, SPARSE_GPT, HALF, calibration_function=run)
    assert zeros(model) == {"mix.weight": 0.5}


@each_tag
def test_in_training_it_acts_at_its_start_and_holds_its_masks(tag):
    model = MLP()
    recipe = entry(tag, start_epoch=1, **HALF) + entry(tag, start_epoch=2, sparsity=0.75)
    run = Training(recipe, model, calibration_dataloader=[batch(model, 50)])
    assert zeros(run.until(STEPS).model) == {}
    first = run.until(STEPS + 1).model.fc1.weight == 0
    assert torch.equal(run.until(2 * STEPS).model.fc1.weight == 0, first)
    assert zeros(run.until(4 * STEPS).model) == {"fc1.weight": 0.75}
    assert not model.fc1.weight[first].any()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"sparsity": 0.7, "mask_structure": "2:4"}, "sparsity: mask_structure 2:4 needs 0 or 0.5"),
        ({"sparsity": [0.5, 0.6], "targets": ["fc1"]}, "2 values for 1 target"),
        ({"sparsity": [0.5, 0.6]}, "no list of 2 blocks"),
        ({"targets": ["fc11"]}, "targets: 'fc11' matches no module.*did you mean 'fc1'"),
        ({"ignore": ["Lineer"]}, "ignore: 'Lineer' matches no module.*did you mean 'Linear'"),
        ({"ignore": ["Linear"]}, "finds no layer"),
        ({"mask_structure": "3:6"}, "does not fit fc1.weight"),
        ({"sparsity_profile": "owl"}, "sparsity_profile: is not implemented"),
        ({"percdamp": 0.1, "dampening_frac": 0.2}, "another name"),
        ({"end_epoch": 3}, "acts once"),
    ],
)
def test_a_fault_is_named_before_any_change(fields, message):
    model = MLP()
    with pytest.raises(RecipeError, match=message):
        applied(model, [torch.randn(4, 16)], SPARSE_GPT, HALF | fields)
    assert not zeros(model)


def test_missing_data_and_a_missing_device_are_refused():
    manager = ScheduledModifierManager.from_yaml(entry(SPARSE_GPT, start_epoch=3, **HALF))
    with pytest.raises(RecipeError, match="pass calibration_dataloader="):
        manager.initialize(MLP())
    with pytest.raises(UserError, match="gave no batch"):
        manager.apply(MLP(), calibration_dataloader=[])
    with pytest.raises(UserError, match="device: cannot compute on 'gpu'"):
        manager.apply(MLP(), calibration_dataloader=[torch.ones(1, 16)], device="gpu")


def test_by_default_one_shot_makes_no_zeros_if_they_would_be_too_few_to_pay():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(5)))
    for layer in model:
        nn.init.orthogonal_(layer.weight)
    # Only this layer can spare weights. It keeps its rank, or the later ones could spare some too.
    model[0].weight.data.mul_(0.01).add_(torch.eye(64))
    before = snapshot(model)
    with pytest.warns(UserWarning, match="makes no zeros"):
        applied(model, [torch.randn(2048, 64)], "one-shot")
    assert_same(dict(model.named_parameters()), before)
