"""What the magnitude pruners do over a run, beyond the traces."""

import pytest
import torch
from torch import nn

from recipemgr import RecipeError, ScheduledModifierManager
from tests.toys import MLP, STEPS, Training, backward, entry, one_shot, pruning, sparsity


@pytest.mark.parametrize("threads", [1, 2])
def test_a_bfloat16_run_is_exact_at_each_update(threads):
    torch.set_num_threads(threads)
    try:
        run = Training(pruning(inter_func="linear"), MLP().bfloat16())
        reached = [sparsity(run.until(step + 1).model.fc1.weight) for step in range(0, 12, 2)]
    finally:
        torch.set_num_threads(1)
    assert reached == [0.25, 0.375, 0.5, 0.625, 0.75, 0.75]


def test_weights_that_turn_nan_in_mid_run_stop_it_by_name():
    run = Training(pruning()).until(2)
    run.model.fc1.weight.detach()[0] = torch.nan
    with pytest.raises(ValueError, match=r"fc1\.weight: it has NaN"):
        run.optimizer.emulated_step()


def test_a_later_pruner_carries_on_from_an_earlier_one():
    later = pruning(init_sparsity=0.75, final_sparsity=0.875, start_epoch=2, end_epoch=3)
    run = Training(pruning() + later)
    first = run.until(2 * STEPS + 1).model.fc1.weight == 0
    assert sparsity(run.until(4 * STEPS).model.fc1.weight) == 0.875
    assert not run.model.fc1.weight[first].any()


def test_a_constant_mask_may_overlap_a_pruner():
    model = MLP()
    model.fc1.weight.detach()[:16] = 0
    run = Training(entry("ConstantPruningModifier", params=["fc1.weight"]) + pruning(), model)
    assert sparsity(run.until(1).model.fc1.weight) == 0.5
    assert sparsity(run.until(3 * STEPS).model.fc1.weight) == 0.75
    assert not model.fc1.weight[:16].any()


def test_released_weights_grow_back_with_the_whole_gradient_of_the_end_step():
    run = Training(pruning(leave_enabled=False)).until(2 * STEPS)
    backward(run.model)
    assert run.model.fc1.weight.grad[run.model.fc1.weight == 0].any()
    run.optimizer.step()
    assert sparsity(run.model.fc1.weight) < 0.25


def test_a_ramp_through_sparsities_that_two_of_four_cannot_give_is_refused():
    with pytest.raises(RecipeError, match=r"2:4 needs 0 or 0\.5"):
        Training(pruning(init_sparsity=0, final_sparsity=0.5, mask_type="2:4"))
    jump = pruning(init_sparsity=0, final_sparsity=0.5, mask_type="2:4", update_frequency=2)
    run = Training(jump)
    assert [sparsity(run.until(step).model.fc1.weight) for step in (8, 9)] == [0, 0.5]


def test_sparse_gradients_are_masked():
    table = nn.Embedding(8, 4, sparse=True)
    manager = ScheduledModifierManager.from_yaml(pruning(params=["weight"], end_epoch=0))
    optimizer = manager.modify(table, torch.optim.SparseAdam(table.parameters()), STEPS)
    for _ in range(3):
        optimizer.zero_grad()
        table(torch.tensor([1, 1, 2, 5])).sum().backward()
        optimizer.step()
    assert sparsity(table.weight) == 0.75
    assert not table.weight.grad.to_dense()[table.weight == 0].any()


def test_grouped_layers_lose_the_same_channels():
    model = nn.Sequential(nn.Linear(6, 8), nn.Linear(6, 16), nn.Linear(6, 8))
    norms = model[0].weight.norm(dim=1) + model[1].weight.norm(dim=1).view(8, 2).mean(1)
    groups = [["0.weight", "1.weight"]]
    one_shot(pruning("StructuredPruningModifier", params=[], param_groups=groups), model)
    kept = norms >= norms.topk(2).values[-1]
    assert torch.equal(model[0].weight.any(1), kept)
    assert torch.equal(model[1].weight.any(1), kept.repeat_interleave(2))
    assert sparsity(model[2].weight) == 0.75
