"""``apply`` with a ``RecoveryModifier``, and what it guarantees with or without one."""

import copy
import re

import pytest
import torch
from torch import nn

from recipemgr import RecipeError, UserError, sparsity_report
from recipemgr.model.calibration import Calibration
from recipemgr.model.outputs import Reference
from tests.layerwise.common import bert
from tests.toys import (
    MLP,
    ConvNet,
    assert_same,
    entry,
    falling_rate,
    one_shot,
    pruning,
    snapshot,
    sparsity,
)

pytestmark = pytest.mark.filterwarnings("error", "ignore:the recipe changes")

RECOVERY = entry("RecoveryModifier", steps=60, learning_rate=0.03)
MAGNITUDE = entry("SparseGPTModifier", sparsity=0.5, num_calibration_steps=0)
INT8 = entry("QuantizationModifier")
RECIPES = {
    "one shot": MAGNITUDE,
    "quantized": MAGNITUDE + INT8,
    "gradual": pruning(final_sparsity=0.5) + falling_rate(),
    "quantized late": MAGNITUDE + falling_rate() + entry("QuantizationModifier", start_epoch=3),
    "quantized last": MAGNITUDE + entry("QuantizationModifier", start_epoch=1),
}


def data(model, count=8):
    random = torch.Generator().manual_seed(count)
    return list(torch.randn(count, 32, *model.input_shape, generator=random))


def applied(recipe, dense, batches=None, **options):
    batches = data(dense) if batches is None else batches
    return one_shot(recipe, copy.deepcopy(dense), calibration_dataloader=batches, **options)


@pytest.mark.parametrize("name", RECIPES)
def test_it_comes_closer_on_new_data_and_keeps_the_compression(name):
    dense, recipe = MLP(), RECIPES[name]
    reference = Reference.of(Calibration(dense, data(dense, 9)))
    plain, recovered = applied(recipe, dense), applied(recipe + RECOVERY, dense)
    assert reference.compare(recovered).distance < 0.85 * reference.compare(plain).distance
    assert sparsity(recovered.fc1.weight) == 0.5
    layers = sparsity_report(recovered).layers
    assert all(layer.quantized == ("quantized" in name) for layer in layers)
    assert recovered.training and all(p.grad is None for p in recovered.parameters())


def test_it_repeats_exactly_and_leaves_the_random_generator_alone():
    dense, recipe = ConvNet(), MAGNITUDE + entry("RecoveryModifier", steps=5)
    before = torch.get_rng_state()
    first = applied(recipe, dense)
    assert torch.equal(before, torch.get_rng_state())
    torch.manual_seed(1)
    assert_same(first.state_dict(), applied(recipe, dense, iter(data(dense))).state_dict())
    assert not torch.equal(first.fc.weight, dense.fc.weight)
    assert first.conv.weight.is_contiguous()


@pytest.mark.parametrize("name", ["one shot", "gradual"])
def test_training_that_does_harm_is_undone(name, capsys):
    dense = MLP()
    harmful = applied(RECIPES[name] + entry("RecoveryModifier", steps=5, learning_rate=50), dense)
    assert "the one-shot model is kept" in capsys.readouterr().err
    assert_same(harmful.state_dict(), applied(RECIPES[name], dense).state_dict())


def test_images_that_a_classifier_knows_by_heart_are_varied_to_judge_by(capsys):
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(32 * 32, 2)), torch.randn(64, 1, 32, 32)
    leads = 30 * torch.randn(64, 1).sign() * torch.tensor([1.0, -1.0])
    model[1].weight.data = (images.flatten(1).pinverse() @ leads).T.contiguous()
    recipe = pruning(params=["1.weight"], final_sparsity=0.5)
    recipe += entry("RecoveryModifier", steps=2, output_kind="logits")
    applied(recipe, model, images.split(16))
    before = re.search(r"the distance from (\S+)", capsys.readouterr().err)[1]
    assert float(before) > 1e-3  # on the images as they are, it is all but 0


def test_a_frozen_bfloat16_text_model_recovers_from_a_lost_block_and_heads():
    dense = bert().bfloat16().requires_grad_(False)
    mask = (torch.arange(16) < torch.arange(4, 17, 4)[:, None]).long()
    texts = [
        {"input_ids": torch.randint(2, 64, (4, 16)), "attention_mask": mask} for _ in range(48)
    ]
    recipe = entry("LayerPruningModifier", layers=["bert.encoder.layer.1"])
    recipe += entry("HeadPruningModifier", sparsity=0.5, num_calibration_steps=4)
    reference = Reference.of(Calibration(dense, texts[40:]))
    plain = applied(recipe, dense, texts[:40])
    recovered = applied(
        recipe + entry("RecoveryModifier", steps=30, learning_rate=0.02), dense, texts[:40]
    )
    assert reference.compare(recovered).distance < reference.compare(plain).distance
    assert {(p.dtype, p.requires_grad) for p in recovered.parameters()} == {(torch.bfloat16, False)}


def test_too_little_data_is_refused():
    with pytest.raises(UserError, match="needs at least 16 samples"):
        applied(MAGNITUDE + RECOVERY, MLP(), [torch.randn(8, 16)])
    with pytest.raises(RecipeError, match="pass calibration_dataloader="):
        one_shot(MAGNITUDE + RECOVERY, MLP())


@pytest.mark.parametrize("calls", [1, 4, 9, 14, 19, 24, 30])
@pytest.mark.parametrize("was_quantized", [False, True])
def test_after_an_interruption_at_any_time_the_model_is_as_it_was(calls, was_quantized):
    model, left = ConvNet().eval(), iter(range(calls))
    batches = data(model, 2)
    recipe = entry("SparseGPTModifier", sparsity=0.5) + entry("GPTQModifier", scheme="W8A8")
    recipe += RECOVERY
    if was_quantized:
        one_shot(INT8, model, calibration_dataloader=batches)
    else:
        recipe += entry("ChannelPruningModifier", sparsity=0.5)
    before, wanted, params = snapshot(model), model(batches[0]), list(model.parameters())

    def run(batch, module):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return module(batch)

    with pytest.raises(KeyboardInterrupt):
        one_shot(recipe, model, calibration_dataloader=batches, calibration_function=run)
    assert_same(model.state_dict(), before)
    assert torch.equal(model(batches[0]), wanted)
    assert all(a is b for a, b in zip(params, model.parameters(), strict=True))
    model(batches[0]).sum().backward()  # no mask is left on the gradients
    assert model.mix.out_channels == 8 and sparsity(model.conv.weight.grad) < 0.2


def test_apply_says_how_far_the_outputs_moved_and_warns_of_ruin(capsys):
    dense = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(4)))
    for layer in dense:
        nn.init.orthogonal_(layer.weight)
    x = torch.randn(16, 16)
    small = applied(entry("WandaPruningModifier", sparsity=0.1), dense, [x])
    error = (small(x) - dense(x)).norm() / (dense(x) - dense(x).mean()).norm()
    assert f"output by {error:.1%} on 16 calibration samples" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="the recipe changes the model's output"):
        applied(entry("WandaPruningModifier", sparsity=0.8), dense, [x], quiet=True)


def test_a_misspelt_keyword_is_refused():
    with pytest.raises(RecipeError, match="calibration_dataloader"):
        one_shot(INT8, MLP(), calibration_loader=data(MLP()))
