import math
from pathlib import Path

import pytest
import torch

from recipemgr import RecipeError, ScheduledModifierManager
from recipemgr.modifiers import GMPruningModifier, SetLearningRateModifier
from tests.toys import (
    MLP,
    STEPS,
    Training,
    assert_same,
    entry,
    falling_rate,
    one_shot,
    pruning,
    sgd,
    snapshot,
    sparsity,
)

load = ScheduledModifierManager.from_yaml


def quantization(start):
    return entry("QuantizationModifier", start_epoch=start)


def test_modifier_objects_build_a_manager():
    rate = SetLearningRateModifier(learning_rate=0.3, start_epoch=1)
    [pruner] = load(pruning()).modifiers
    assert isinstance(pruner, GMPruningModifier)
    assert pruner.final_sparsity == 0.75
    assert str(ScheduledModifierManager([pruner, rate])) == str(load(pruning(), [rate]))
    staged = ScheduledModifierManager({"one": [pruner], "two": [rate]})
    assert (staged.num_stages(), staged.modifiers) == (2, {"one": [pruner], "two": [rate]})
    assert (staged.pruning_modifiers, staged.learning_rate_modifiers) == ([pruner], [rate])
    assert staged.quantization_modifiers == staged.epoch_modifiers == []


@pytest.mark.parametrize(
    ("recipe", "phases"),
    [
        (falling_rate(), ["dense"] * 5),
        (pruning(start_epoch=1), ["dense", None, None, "pruned", "pruned"]),
        (pruning(end_epoch=1) + quantization(3), [None, None, "pruned", None, "pruned_quantized"]),
        (
            quantization(0) + pruning(start_epoch=2, end_epoch=3),
            [None, "dense_quantized", None, None, "quantized_pruned"],
        ),
    ],
)
def test_phases(recipe, phases):
    assert [load(recipe).phase(epoch) for epoch in range(5)] == phases


def test_qat_is_active_in_the_epoch_that_it_starts_in():
    assert [load(quantization(1.5)).qat_active(e) for e in range(3)] == [False, True, True]


def test_steps_per_epoch_may_come_from_the_recipe():
    recipe = "steps_per_epoch: 7\nmodifiers:\n" + pruning()
    assert Training(recipe, steps_per_epoch=None).optimizer.wrapped_steps_per_epoch == 7
    assert Training(recipe, steps_per_epoch=3).optimizer.wrapped_steps_per_epoch == 3
    with pytest.raises(ValueError, match="steps_per_epoch is needed"):
        Training(pruning(), steps_per_epoch=None)


@pytest.mark.parametrize("steps", [0, -1, math.nan, math.inf, "4", True])
def test_a_bad_steps_per_epoch_is_refused(steps):
    with pytest.raises(ValueError, match="steps_per_epoch must be a positive number"):
        Training(pruning(), steps_per_epoch=steps)


@pytest.mark.parametrize("attach", ["initialize", "apply_structure"])
def test_modify_inherits_the_epoch_of_an_earlier_attach(attach):
    model, manager = MLP(), load(pruning())
    getattr(manager, attach)(model, epoch=1.5)
    assert sparsity(model.fc1.weight) == 0
    assert manager.modify(model, sgd(model), STEPS).wrapped_epoch == 1.5


@pytest.mark.parametrize(("epoch", "expected"), [(math.inf, 0.75), (2, 0.5), (0.5, 0)])
def test_apply_prunes_as_far_as_the_epoch(epoch, expected):
    recipe = pruning(start_epoch=1, end_epoch=3, inter_func="linear", leave_enabled=False)
    model = one_shot(recipe + falling_rate(), MLP(), epoch=epoch)
    assert sparsity(model.fc1.weight) == expected


def test_a_misspelt_keyword_is_refused_and_another_gets_a_warning():
    with pytest.raises(RecipeError, match="did you mean 'distillation_teacher'"):
        Training(pruning(), distilation_teacher="self")
    with pytest.warns(UserWarning, match="no modifier uses wandb="):
        Training(pruning(), wandb=None)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (pruning(params=["re:fc1.weight", "re:decoder.*"]), r"line 2: params: 're:decoder\.\*'"),
        (pruning(params=["fc1.wieght"]), "did you mean 'fc1.weight'"),
        (pruning(mask_typ="block4"), "line 8: mask_typ: .*did you mean 'mask_type'"),
        (pruning("GMPrunningModifier"), "GMPrunningModifier.*did you mean '!?GMPruningModifier'"),
        (pruning(final_sparsity=90), "final_sparsity: .*write 0.9"),
        (pruning(start_epoch=3, end_epoch=1), "end_epoch: 1 is before start_epoch"),
        (pruning(end_epoch="eval(9**9**9)"), "end_epoch"),
        (pruning() + pruning(params=["re:fc.*weight"], start_epoch=1), "both prune fc1.weight"),
        (pruning(mask_type=[3, 3]), "fc1.weight.*3 does not divide"),
        (entry("SetLearningRateModifier", learning_rate=1, param_groups=[1]), "no group 1"),
        ("recipes/absent.yaml", "recipes/absent.yaml"),
    ],
)
def test_a_fault_is_named_and_changes_nothing(recipe, message):
    model = MLP()
    before, optimizer = snapshot(model), sgd(model)
    if "\n" in recipe:
        recipe += quantization(0) + entry("TrainableParamsModifier", params="__ALL__", trainable=0)
    with pytest.raises(RecipeError, match=message):
        load(recipe).modify(model, optimizer, STEPS)
    assert_same(model.state_dict(), before)
    assert all(param.requires_grad for param in model.parameters())
    assert not hasattr(optimizer, "emulated_step")


def test_a_faulty_second_modify_leaves_the_first_going():
    run = Training(pruning()).until(1)
    with pytest.raises(RecipeError):
        load(pruning(params=["absent"])).modify(run.model, run.optimizer, STEPS)
    assert sparsity(run.until(3 * STEPS).model.fc1.weight) == 0.75


@pytest.mark.parametrize(
    ("name", "template", "encoding"),
    [
        ("r.yml", "{}", "utf-8"),
        ("r.yaml", "{}", "utf-8-sig"),
        ("r.md", "---\n{}---\n", "utf-8-sig"),
    ],
)
@pytest.mark.parametrize("kind", [str, Path])
def test_files_saved_on_windows_load(name, template, encoding, kind, tmp_path):
    (tmp_path / name).write_text(template.format(pruning()), encoding, newline="\r\n")
    assert sparsity(one_shot(kind(tmp_path / name), MLP()).fc1.weight) == 0.75


@pytest.mark.parametrize("rate", ["1e-3", "eval(2 * half)"])
def test_scientific_notation_reaches_the_optimizer_as_a_number(rate):
    recipe = f"half: 5e-4\nmodifiers:\n- !SetLearningRateModifier\n  learning_rate: {rate}\n"
    assert Training(recipe).until(1).rates == [1e-3]


def test_a_saved_recipe_trains_to_the_same_bits(tmp_path):
    recipe = "last: 2\nmodifiers:\n" + (
        pruning(params=[r"re:fc\d\.weight"], end_epoch="eval(last)", mask_type="block4")
        + entry("SetLearningRateModifier", start_epoch=3, learning_rate=0.00001)
        + entry("QuantizationModifier", start_epoch=3, ignore=["fc2"])
    )
    load(recipe).save(tmp_path / "saved.yaml")
    assert str(load(tmp_path / "saved.yaml")) == str(load(recipe))
    weights = []
    for source in (recipe, tmp_path / "saved.yaml"):
        torch.manual_seed(0)
        weights.append(Training(source).until(4 * STEPS).model.state_dict())
    assert_same(*weights)
