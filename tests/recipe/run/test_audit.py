"""A run ends with what its recipe promised, or says why not."""

import warnings
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from recipemgr import ScheduledModifierManager, UserError
from recipemgr.modifiers import SetLearningRateModifier
from tests.toys import (
    MLP,
    STEPS,
    ConvNet,
    Training,
    entry,
    falling_rate,
    one_shot,
    pruning,
    sgd,
    snapshot,
    sparsity,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

load = ScheduledModifierManager.from_yaml
ALL = pruning(params="__ALL_PRUNABLE__")
QUANTIZE = entry("QuantizationModifier", start_epoch=0)


def test_a_second_recipe_on_one_optimizer_is_said_at_both_ends():
    run = Training(ALL).until(1)
    with pytest.warns(UserWarning, match="replaces another"):
        load(ALL + falling_rate()).modify(run.model, run.optimizer, STEPS)
    run.step()
    with pytest.warns(UserWarning, match=r"stopped acting at epoch 0\.25"):
        run.manager.finalize()


@pytest.mark.parametrize(("first", "second"), [(ALL, QUANTIZE), (QUANTIZE, ALL)])
def test_a_second_recipe_may_not_end_a_kind_of_compression(first, second):
    run = Training(first).until(1)
    with pytest.raises(UserError, match="would stop"):
        load(second).modify(run.model, run.optimizer, STEPS)
    run.step()
    assert run.optimizer.wrapped_steps == 2


def test_a_cell_that_runs_again_gets_no_warning():
    run = Training(ALL).until(1)
    for manager in (run.manager, load(ALL)):
        manager.modify(run.model, run.optimizer, STEPS)
        run.until(2 * STEPS)
    manager.finalize()


def test_a_manager_may_move_on_to_another_model_but_not_follow_two():
    run, other = Training(ALL), MLP()
    run.manager.modify(other, sgd(other), STEPS)
    for _ in range(2):
        with pytest.raises(UserError, match="one model at a time"):
            run.step()
    load(ALL).modify(run.model, run.optimizer, STEPS)
    run.step()


@pytest.mark.parametrize("recipe", [ALL, QUANTIZE])
def test_a_replaced_layer_is_refused_at_the_first_step(recipe):
    run = Training(recipe)
    run.model.fc2 = nn.Linear(32, 4)
    with pytest.raises(UserError, match=r"fc2\.weight was replaced"):
        run.optimizer.step()


def test_finalize_measures_the_model_and_not_its_masks():
    run = Training(ALL).until(3 * STEPS)
    run.model.fc2 = nn.Linear(32, 4)
    with pytest.warns(UserWarning, match="was replaced|to reach") as said:
        run.manager.finalize()
    assert "75.0% sparsity, but the model has 60.0%" in str(said[1].message)


def test_initialize_alone_is_not_a_run():
    manager = load(ALL)
    manager.initialize(MLP())
    with pytest.warns(UserWarning, match="0.0%, as modify was never called"):
        manager.finalize()


def test_a_state_that_is_loaded_after_finalize_needs_modify():
    run = Training(ALL).until(1)
    saved = run.save()
    run.until(2 * STEPS).manager.finalize()
    with pytest.raises(UserError, match="call modify again"):
        run.load(saved).step()
    with pytest.warns(UserWarning, match="call modify again"):
        run.manager.finalize()
    assert run.load(saved).manager.modify(run.model, run.optimizer, STEPS).wrapped_steps == 1
    run.until(2 * STEPS).manager.finalize()
    assert sparsity(run.model.fc1.weight) == 0.75


@pytest.mark.parametrize("mask_type", ["unstructured", "block4"])
def test_global_pruning_empties_no_layer_and_stays_exact(mask_type):
    model = nn.Sequential(nn.Linear(16, 400), nn.Linear(400, 4), nn.Linear(4, 4))
    model[1].weight.data *= 1e-6
    model[2].weight.data *= 1e-6
    faint = model[1].weight.detach().abs()
    one_shot(pruning(params=[], global_sparsity=True, mask_type=mask_type), model)
    kept = [int(layer.weight.count_nonzero()) for layer in model]
    assert kept[1:] == [20, 1 if mask_type == "unstructured" else 4]
    assert sum(kept) == (6400 + 1600 + 16) // 4
    if mask_type == "unstructured":
        assert torch.equal(model[1].weight != 0, faint >= faint.flatten().topk(20).values[-1])


def test_pruning_by_rows_leaves_a_weight_in_each():
    model, recipe = nn.Linear(4, 8), entry("WandaPruningModifier", sparsity=0.9, targets=["re:.*"])
    with warnings.catch_warnings(action="ignore"):  # that the outputs have moved
        load(recipe).apply(nn.Sequential(model), calibration_dataloader=[torch.randn(16, 4)])
    assert model.weight.count_nonzero(1).tolist() == [1] * 8


@pytest.mark.parametrize(("mask_type", "unit"), [("unstructured", 1), ("block4", 4)])
def test_rounding_the_count_empties_no_layer(mask_type, unit):
    model = one_shot(pruning(params=[], final_sparsity=0.9999, mask_type=mask_type), MLP())
    assert model.fc1.weight.count_nonzero() == model.fc2.weight.count_nonzero() == unit


def test_a_layer_that_is_pruned_away_as_asked_is_named():
    with pytest.warns(UserWarning, match=r"every weight of fc2\.weight, so"):
        one_shot(pruning(params=["fc2.weight"], final_sparsity=1.0), MLP())


def test_a_layer_that_starts_at_zero_was_not_pruned_away():
    model = MLP()
    model.fc2.weight.data.zero_()
    assert sparsity(one_shot(ALL, model).fc1.weight) == 0.75


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (parametrizations.weight_norm(nn.Linear(4, 4)), "parametrizations.weight.original1"),
        (parametrizations.spectral_norm(nn.Linear(4, 4)), "parametrizations.weight.original"),
        (nn.utils.spectral_norm(nn.Conv1d(4, 4, 1)), "weight_orig"),
        (nn.Bilinear(4, 4, 4), "weight"),
    ],
)
def test_weights_that_are_passed_over_are_named_and_prune_by_that_name(layer, name):
    model = nn.Sequential(layer, nn.Linear(4, 4))
    with pytest.warns(UserWarning, match=f"passes over 0.{name}, as"):
        one_shot(ALL, model)
    one_shot(pruning(params=["__ALL_PRUNABLE__", f"0.{name}"], final_sparsity=0.25), model)
    assert sparsity(layer.get_parameter(name)) == 0.25


@pytest.mark.parametrize("recipe", [ALL, QUANTIZE])
def test_a_lazy_module_must_have_seen_a_batch(recipe):
    model = MLP()
    model.fc1 = nn.LazyLinear(32)
    with pytest.raises(UserError, match=r"fc1\.weight, which a lazy module"):
        Training(recipe, model)
    Training(falling_rate(), model).until(1)
    Training(recipe, model).until(1)


def test_modify_says_the_likely_mistakes():
    manager = load(falling_rate(), [SetLearningRateModifier(start_epoch=1, learning_rate=1e-6)])
    model = MLP()
    with pytest.warns(UserWarning, match="SetLearningRateModifier is hidden by the LearningRate"):
        manager.modify(model, torch.optim.SGD(model.parameters()), STEPS)


SWEEP = """
- !GMPruningModifier {params: PARAMS, init_sparsity: 0.75, final_sparsity: 0.75,
    start_epoch: 0, end_epoch: 1, update_frequency: 1}
"""


def beside_a_constant(weights):
    constant = nn.Conv2d(len(weights), 1, 1, bias=False).requires_grad_(False)
    constant.weight.copy_(weights.view_as(constant.weight))
    return nn.Sequential(nn.Conv2d(3, len(weights), 2), constant)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("params", ["__ALL_PRUNABLE__", "__ALL__", "['re:.*weight']"])
@pytest.mark.parametrize("bins", [8, 17])
def test_a_box_decoder_keeps_its_constants(params, bins):
    model = beside_a_constant(torch.arange(float(bins)))
    ScheduledModifierManager.from_yaml(SWEEP.replace("PARAMS", params)).apply(model)
    assert model[1].weight.flatten().tolist() == list(range(bins))
    assert (model[0].weight == 0).float().mean() == 0.75


def test_any_other_frozen_weight_among_those_that_train_is_named():
    model = beside_a_constant(torch.tensor([0.3, 0.6, 0.1]))
    manager = ScheduledModifierManager.from_yaml(SWEEP.replace("PARAMS", "__ALL_PRUNABLE__"))
    with pytest.warns(UserWarning, match=r"prunes 1\.weight, which is frozen"):
        manager.modify(model, torch.optim.SGD(model.parameters()), 1)


def with_dropout(model):
    model.fc2 = nn.Sequential(nn.Dropout(), nn.Linear(32, 4))


@pytest.mark.parametrize(
    ("recipe", "change", "name"),
    [
        (ALL, with_dropout, "fc2.1.weight"),
        (QUANTIZE, with_dropout, "fc2.1.weight"),
        (pruning(params=["fc2.weight"]), with_dropout, "fc2.1.weight"),
        (ALL, lambda model: model.add_module("extra", nn.Linear(4, 4)), "extra.weight"),
        (ALL, lambda model: parametrizations.spectral_norm(model.fc2), None),
        (ALL, lambda model: parametrizations.weight_norm(model.fc2), "weight.original1"),
        (pruning(params=["fc1.weight"]), with_dropout, None),
    ],
)
def test_a_weight_that_arrives_under_a_new_name_is_named(recipe, change, name):
    run = Training(recipe)
    change(run.model)
    with pytest.raises(UserError, match=f"{name} was replaced") if name else nullcontext():
        run.optimizer.step()


@pytest.mark.parametrize("managers", [1, 2])
def test_two_models_under_one_optimizer_need_one_modify(managers):
    both, manager = nn.ModuleDict({"a": MLP(), "b": MLP()}), load(ALL)
    optimizer = manager.modify(both.a, sgd(both), STEPS)
    manager = manager if managers == 1 else load(ALL)
    with pytest.raises(UserError, match="acts on another model that this optimizer trains"):
        manager.modify(both.b, optimizer, STEPS)
    manager.modify(both, optimizer, STEPS)


def test_the_optimizer_of_another_model_is_refused():
    with pytest.raises(UserError, match="none of this model's parameters"):
        load(ALL).modify(MLP(), sgd(MLP()), STEPS)


@pytest.mark.parametrize("other_zeros", [False, True])
def test_earlier_weights_that_are_loaded_before_finalize_stay_as_they_are(other_zeros):
    run = Training(ALL)
    best = snapshot(run.model)
    run.until(3 * STEPS)
    if other_zeros:  # as many as the masks have, so that no count shows it
        best = {key: value.flip(0) for key, value in snapshot(run.model).items()}
    run.model.load_state_dict(best)
    with pytest.warns(UserWarning) as said:
        run.manager.finalize()
    assert "fc2.weight got other values after the last step" in str(said[0].message)
    torch.testing.assert_close(run.model.state_dict(), best, rtol=0, atol=0)


@pytest.mark.parametrize(
    "recipe",
    [entry("ConstantPruningModifier", params=[]), entry("QuantizationModifier", start_epoch=1)],
)
def test_no_modifier_acts_without_modify(recipe):
    manager = load(recipe)
    manager.initialize(MLP())
    with pytest.warns(UserWarning, match="no effect, as modify was never called"):
        manager.finalize()


def test_a_layer_that_was_never_removed_is_said():
    run = Training(entry("LayerPruningModifier", layers=["fc2"], start_epoch=2)).until(STEPS)
    with pytest.warns(UserWarning, match="removed nothing, as the run stopped at epoch 1"):
        run.manager.finalize()


def test_a_layer_whose_filters_round_to_none_keeps_one():
    model = one_shot(pruning(params=["fc2.weight"], mask_type="filter", final_sparsity=0.9), MLP())
    assert model.fc2.weight.any(1).sum() == 1


def test_only_the_lazy_parameters_that_a_modifier_takes_are_refused():
    model = ConvNet()
    model.bn = nn.LazyBatchNorm2d()
    with pytest.raises(UserError, match=r"bn\.bias, which a lazy module"):
        Training(entry("TrainableParamsModifier", params="__ALL__", trainable=False), model)
    Training(ALL, model).until(2 * STEPS).manager.finalize()
    assert sparsity(model.conv.weight) == 0.75
