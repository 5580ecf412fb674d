import copy

import pytest
import torch
from torch.optim.optimizer import _global_optimizer_post_hooks

from recipemgr import ScheduledModifierManager
from tests.toys import MLP, STEPS, assert_same, backward, falling_rate, pruning, sgd, sparsity

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def trained(model, parts, recipe, attached, order=1, steps=3 * STEPS):
    manager = ScheduledModifierManager.from_yaml(recipe)
    optimizers = [torch.optim.AdamW(part.parameters(), 0.01) for part in parts]
    for optimizer in optimizers[:attached]:
        manager.modify(model, optimizer, STEPS)
    for number in range(steps):
        backward(model, number)
        for optimizer in optimizers[::order]:
            optimizer.step()
    assert manager.epoch == steps / STEPS
    return manager


@pytest.mark.parametrize(
    ("recipe", "attached", "order"),
    [
        (pruning(params=[]), 1, 1),
        (pruning(params=[]) + falling_rate(), 2, 1),
        (pruning() + falling_rate(), 2, -1),
    ],
)
def test_two_optimizers_train_to_the_same_bits_as_one(recipe, attached, order):
    whole = MLP()
    split = copy.deepcopy(whole)
    trained(whole, [whole], recipe, 1)
    manager = trained(split, [split.fc1, split.fc2], recipe, attached, order)
    assert_same(split.state_dict(), whole.state_dict())
    manager.finalize()


def test_the_masks_of_an_abandoned_run_give_way_and_finalize_leaves_no_hook():
    model, hooks = MLP(), len(_global_optimizer_post_hooks)
    fresh = copy.deepcopy(model.state_dict())
    abandoned = trained(model, [model.fc1, model.fc2], pruning(params=[]), 1)
    model.load_state_dict(fresh)
    manager = trained(model, [model.fc1, model.fc2], pruning(params=[], final_sparsity=0.5), 1)
    assert sparsity(model.fc2.weight) == 0.5
    manager.finalize()
    assert len(_global_optimizer_post_hooks) <= hooks
    assert not abandoned.run.ended


def test_the_optimizer_of_new_parameters_takes_over():
    model = MLP()
    manager = trained(model, [model], pruning(), 1, steps=0)
    model.load_state_dict(MLP().state_dict(), assign=True)
    optimizer = manager.modify(model, torch.optim.SGD(model.parameters()), STEPS)
    optimizer.step()
    assert (manager.epoch, sparsity(model.fc1.weight)) == (1 / STEPS, 0.25)


def test_masks_hold_in_a_layer_that_two_optimizers_share():
    model = MLP()
    manager = trained(model, [model, model.fc1], pruning(), 1)
    assert sparsity(model.fc1.weight) == 0.75
    manager.finalize()


def test_a_scheduler_on_the_second_optimizer_is_said():
    model, manager = MLP(), ScheduledModifierManager.from_yaml(falling_rate())
    first, second = (manager.modify(model, sgd(part), STEPS) for part in (model.fc1, model.fc2))
    torch.optim.lr_scheduler.StepLR(second, 1)
    with pytest.warns(UserWarning, match="so does an LR scheduler"):
        first.step()
