import copy
import io
import warnings

import pytest
import torch
import torch.nn.functional as F

from recipemgr import ScheduledModifierManager, ScheduledOptimizer
from tests.toys import (
    MLP,
    STEPS,
    Training,
    assert_same,
    backward,
    batch,
    entry,
    falling_rate,
    predict,
    pruning,
    sgd,
    snapshot,
    sparsity,
)


def test_modify_returns_the_optimizer_with_the_wrapper_attributes():
    model, manager = MLP(), ScheduledModifierManager.from_yaml(pruning())
    plain = sgd(model)
    optimizer = manager.modify(model, plain, steps_per_epoch=2.5, epoch=2)
    assert optimizer is plain is optimizer.wrapped is optimizer.wrapped_optimizer
    assert (optimizer.wrapped_module, optimizer.wrapped_manager) == (model, manager)
    assert (optimizer.wrapped_steps_per_epoch, optimizer.wrapped_steps) == (2.5, 5)
    assert optimizer.step(lambda: 7.0) == 7.0
    assert (optimizer.wrapped_steps, optimizer.wrapped_epoch) == (6, 2.4)


@pytest.mark.filterwarnings("error")
def test_a_torch_scheduler_works_beside_a_recipe_that_sets_no_rate():
    run = Training(pruning())
    scheduler = torch.optim.lr_scheduler.StepLR(run.optimizer, STEPS, gamma=0.5)
    for _ in range(3 * STEPS):
        run.step()
        scheduler.step()
    assert run.optimizer.param_groups[0]["lr"] == 0.05 / 8
    assert sparsity(run.model.fc1.weight) == 0.75


def test_steps_that_the_scaler_skips_move_the_clock_and_keep_the_masks():
    model = MLP()
    optimizer, manager = sgd(model), ScheduledModifierManager.from_yaml(pruning())
    scaler = manager.modify(model, optimizer, STEPS, wrap_optim=torch.amp.GradScaler("cpu"))
    overflows = {1, 2, 2 * STEPS}
    for step in range(2 * STEPS + 1):
        x, y = batch(model, step)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        scaler.scale(loss * torch.inf if step in overflows else loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2.0 ** (16 - len(overflows))
    assert scaler.wrapped_steps == optimizer.wrapped_steps == 2 * STEPS + 1
    assert model.fc1.weight.isfinite().all()
    assert sparsity(model.fc1.weight) == 0.75


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop])
def test_momentum_and_decay_revive_no_weight(kind):
    run = Training(pruning(), optimizer=lambda model: kind(model.parameters(), weight_decay=0.01))
    pruned = run.until(2 * STEPS + 1).model.fc1.weight == 0
    assert pruned.float().mean() == 0.75
    for _ in range(2 * STEPS):
        run.step()
        assert torch.equal(run.model.fc1.weight == 0, pruned)


def test_emulated_steps_prune_and_set_rates_without_training():
    run = Training(pruning() + falling_rate(end_epoch=2)).until(1)
    head = run.model.fc2.weight.clone()
    for _ in range(3 * STEPS - 1):
        run.optimizer.emulated_step()
    assert run.optimizer.wrapped_epoch == 3
    assert run.optimizer.param_groups[0]["lr"] == 0.01
    assert sparsity(run.model.fc1.weight) == 0.75
    assert torch.equal(run.model.fc2.weight, head)


def test_a_step_that_raises_is_not_counted_and_the_next_one_is():
    run = Training(pruning())
    with pytest.raises(ZeroDivisionError):
        run.optimizer.step(lambda: 1 / 0)
    assert run.optimizer.wrapped_steps == 0
    run.step()
    assert run.optimizer.wrapped_steps == 1


def test_clipping_sees_masked_gradients():
    run = Training(pruning()).until(STEPS + 1)
    backward(run.model)
    weight = run.model.fc1.weight
    assert weight.grad.any()
    assert not weight.grad[weight == 0].any()


def test_pruned_weights_keep_no_momentum():
    run = Training(pruning()).until(3 * STEPS)
    weight = run.model.fc1.weight
    assert not run.optimizer.state[weight]["momentum_buffer"][weight == 0].any()


def test_a_model_in_mid_pruning_is_an_ordinary_one():
    run = Training(pruning()).until(STEPS)
    dense, file = MLP(), io.BytesIO()
    dense.load_state_dict(run.model.state_dict())
    assert_same(predict(dense), predict(run.model))
    torch.save(run.model, file)
    assert b"recipemgr" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same(predict(loaded), predict(run.model))


def test_a_deep_copy_is_independent_and_can_be_given_the_masks():
    run = Training(pruning()).until(STEPS)
    average = copy.deepcopy(run.model)
    copied = snapshot(average)
    run.until(3 * STEPS)
    assert_same(average.state_dict(), copied)

    other = snapshot(MLP())
    average.load_state_dict(other)
    backward(average)
    assert_same(average.state_dict(), other)
    assert average.fc1.weight.grad[run.model.fc1.weight == 0].any()

    run.manager.apply_masks(average)
    assert torch.equal(average.fc1.weight == 0, run.model.fc1.weight == 0)


def test_finalize_completes_a_ramp_that_ends_with_the_run():
    run = Training(pruning(inter_func="linear")).until(2 * STEPS)
    assert sparsity(run.model.fc1.weight) < 0.75
    with warnings.catch_warnings(action="error"):
        run.manager.finalize(run.model)
    assert sparsity(run.model.fc1.weight) == 0.75


def test_finalize_warns_of_a_missed_target():
    run = Training(pruning(inter_func="linear")).until(STEPS + 1)
    with pytest.warns(UserWarning, match=r"reach 75\.0%.*epoch 1\.25 with 50\.0%"):
        run.manager.finalize(run.model)


def test_after_finalize_the_zeros_stay_until_training_revives_them():
    run = Training(pruning()).until(3 * STEPS)
    run.manager.finalize()
    run.manager.finalize()
    assert sparsity(run.model.fc1.weight) == 0.75
    run.step()
    assert sparsity(run.model.fc1.weight) < 0.75
    with pytest.raises(ValueError, match="finalized"):
        run.optimizer.emulated_step()


def test_a_run_that_was_never_finalized_has_no_hold_on_the_next():
    model = Training(pruning()).until(3 * STEPS).model
    Training(pruning(final_sparsity=0.25), model).until(STEPS)
    assert sparsity(model.fc1.weight) < 0.5


def test_a_frozen_layer_is_pruned_and_masks_its_gradient_once_thawed():
    freeze = entry("TrainableParamsModifier", params="re:fc1", trainable=False, end_epoch=3)
    run = Training(pruning() + freeze).until(3 * STEPS + 1)
    backward(run.model)
    weight = run.model.fc1.weight
    assert sparsity(weight) == 0.75
    assert weight.grad.any()
    assert not weight.grad[weight == 0].any()


def test_a_tensor_rate_is_written_in_place():
    rate = torch.tensor(1.0)
    Training(falling_rate(), optimizer=lambda m: torch.optim.Adam(m.parameters(), rate)).until(1)
    assert rate == torch.tensor(0.1)


def test_scheduled_optimizer():
    def wrap(model):
        manager = ScheduledModifierManager.from_yaml(pruning() + falling_rate())
        return manager, ScheduledOptimizer(sgd(model), model, manager, STEPS)

    model = MLP()
    manager, optimizer = wrap(model)
    assert isinstance(optimizer, ScheduledOptimizer)
    assert isinstance(optimizer, torch.optim.SGD)
    assert optimizer.manager is manager
    for step in range(4 * STEPS + 1):
        backward(model, step)
        optimizer.step()
    assert optimizer.learning_rate == 0.01
    assert sparsity(model.fc1.weight) == 0.75
    assert type(copy.deepcopy(optimizer)) is torch.optim.SGD

    _, resumed = wrap(MLP())
    resumed.load_manager_state_dict(optimizer.manager_state_dict())
    assert (resumed.wrapped_steps, resumed.learning_rate) == (4 * STEPS + 1, 0.01)
