import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recipemgr import RecipeError, ScheduledModifierManager
from tests.toys import (
    MLP,
    STEPS,
    ConvNet,
    Training,
    assert_same,
    entry,
    falling_rate,
    pruning,
    sgd,
    sparsity,
)

QUANTIZATION = entry(
    "QuantizationModifier",
    start_epoch=2,
    disable_quantization_observer_epoch=3,
    freeze_bn_stats_epoch=3,
)
DECAY = entry(
    "LearningRateModifier",
    start_epoch=0,
    init_lr=0.1,
    lr_class="ExponentialLR",
    lr_kwargs={"gamma": 0.5},
)


def convnet(seed):
    torch.manual_seed(seed)
    return ConvNet()


@pytest.mark.parametrize("stop", range(0, 4 * STEPS, 2))
def test_pruning_a_rate_and_quantization_resume_together(stop):
    recipe = pruning(params=["conv.weight"], end_epoch=1.5) + falling_rate() + QUANTIZATION
    run = Training(recipe, convnet(0)).until(stop)
    resumed = Training(recipe, convnet(1)).load(run.save())
    assert resumed.optimizer.wrapped_epoch == stop / STEPS
    assert resumed.until(4 * STEPS).losses == run.until(4 * STEPS).losses[stop:]
    assert_same(resumed.model.state_dict(), run.model.state_dict())


def test_stages_resume():
    second = pruning(params=["fc2.weight"], start_epoch=0, end_epoch=1)
    recipe = str(ScheduledModifierManager.compose_staged(pruning(), second))
    run = Training(recipe).until(2 * STEPS + 1)
    resumed = Training(recipe).load(run.save()).until(4 * STEPS)
    assert_same(resumed.model.state_dict(), run.until(4 * STEPS).model.state_dict())
    assert sparsity(resumed.model.fc1.weight) == sparsity(resumed.model.fc2.weight) == 0.75


def test_the_state_may_be_loaded_before_modify():
    recipe = pruning() + DECAY
    run = Training(recipe).until(5)
    weights, moments, state = run.save()
    resumed = Training(recipe)
    resumed.model, resumed.manager = MLP(), ScheduledModifierManager.from_yaml(recipe)
    optimizer = sgd(resumed.model)
    resumed.model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    resumed.manager.load_state_dict(state)
    resumed.optimizer = resumed.manager.modify(resumed.model, optimizer, STEPS)
    assert resumed.until(12).losses == run.until(12).losses[5:]


def test_a_saved_state_does_not_follow_the_run():
    run = Training(pruning()).until(1)
    state = run.manager.state_dict()
    run.until(3 * STEPS)
    resumed = Training(pruning())
    resumed.manager.load_state_dict(state)
    resumed.optimizer.emulated_step()
    assert sparsity(resumed.model.fc1.weight) == 0.25


@pytest.mark.parametrize("steps_per_epoch", [2, 8, 12])
def test_another_batch_size_carries_on_from_the_same_epoch(steps_per_epoch):
    recipe = pruning(end_epoch=3) + DECAY
    run = Training(recipe).until(6)
    resumed = Training(recipe, steps_per_epoch=steps_per_epoch).load(run.save())
    assert resumed.optimizer.wrapped_epoch == 1.5
    resumed.until(3 * steps_per_epoch + 1)
    assert resumed.rates == [0.05] * (steps_per_epoch // 2) + [0.025] * steps_per_epoch + [0.0125]
    assert sparsity(resumed.model.fc1.weight) == 0.75


def test_another_recipe_is_refused_unless_not_strict():
    state = Training(pruning() + DECAY).until(6).manager.state_dict()
    other = Training(pruning(final_sparsity=0.5) + DECAY)
    with pytest.raises(RecipeError, match=r"final_sparsity 0\.75, not 0\.5"):
        other.manager.load_state_dict(state)
    assert other.optimizer.wrapped_steps == 0
    other.manager.load_state_dict(state, strict=False)
    assert other.until(9).rates == [0.05, 0.05, 0.025]
    assert sparsity(other.model.fc1.weight) == 0.5


def test_another_models_state_is_refused_before_anything_changes():
    recipe = pruning(params="__ALL_PRUNABLE__")
    state = Training(recipe).until(6).manager.state_dict()
    other = Training(recipe, ConvNet())
    with pytest.raises(ValueError, match=r"another model.*conv\.weight"):
        other.manager.load_state_dict(state)
    assert other.optimizer.wrapped_steps == 0


def test_what_is_no_state_or_a_newer_one_is_refused():
    run = Training(pruning())
    with pytest.raises(ValueError, match="not the state_dict of a recipemgr manager"):
        run.manager.load_state_dict(run.model.state_dict())
    with pytest.raises(ValueError, match="format version 99"):
        run.manager.load_state_dict(run.manager.state_dict() | {"format_version": 99})


def test_without_state_masks_come_from_weights_loaded_after_modify():
    trained = Training(pruning()).until(3 * STEPS).model
    late = Training(pruning(), epoch=3)
    late.model.load_state_dict(trained.state_dict())
    late.step()
    assert torch.equal(late.model.fc1.weight == 0, trained.fc1.weight == 0)


_quarters = st.integers(0, 12).map(lambda n: n / 4)
_schedulers = st.sampled_from(
    [
        ("StepLR", {"step_size": 0.6, "gamma": 0.5}),
        ("MultiStepLR", {"milestones": [1, 1.1, 2.5], "gamma": 0.1}),
        ("CosineAnnealingWarmRestarts", {"lr_min": 0.001, "cycle_epochs": 0.7}),
    ]
)


@st.composite
def rate_modifiers(draw):
    start, rate = draw(_quarters), draw(st.sampled_from([0.01, 0.02, 0.03]))
    span = {"start_epoch": start, "end_epoch": start + 0.1 + draw(_quarters)}
    function = draw(st.sampled_from(["linear", "cosine", "cyclic_linear"]))
    lr_class, kwargs = draw(_schedulers)
    entries = [
        entry("SetLearningRateModifier", start_epoch=start, learning_rate=rate),
        entry("LearningRateFunctionModifier", **span, lr_func=function, init_lr=rate, final_lr=0),
        entry("LearningRateModifier", **span, lr_class=lr_class, lr_kwargs=kwargs, init_lr=rate),
    ]
    return draw(st.sampled_from(entries))


@given(st.lists(rate_modifiers(), min_size=1, max_size=4), st.sampled_from([3, 4, 2.5]), st.data())
@pytest.mark.filterwarnings("ignore:.*is hidden by")
def test_without_state_a_late_start_has_the_rates_of_an_unbroken_run(entries, steps, data):
    recipe, start = "".join(entries), data.draw(st.integers(0, 19))
    unbroken = Training(recipe, steps_per_epoch=steps).until(20)
    late = Training(recipe, steps_per_epoch=steps, epoch=start / steps).until(20)
    assert late.rates == unbroken.rates[start:]
