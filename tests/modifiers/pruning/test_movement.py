import math

import pytest
import torch

from tests.modifiers.pruning.common import gradients, highest, masks, method, saved, still
from tests.toys import MLP, Training, assert_same, backward, batch, one_shot, snapshot, sparsity

NAME = "fc2.weight"
AT_ONCE = {"init_sparsity": 0.75, "start_epoch": 1, "end_epoch": 1}


def test_the_score_is_the_signed_sum_since_attach_with_the_present_step():
    run, total = Training(method("Movement", **AT_ONCE), MLP().double()), 0
    for step in range(5):
        total -= 0.01 * gradients(run.model, step)[NAME] * run.model.fc2.weight.detach()
        run.step()
    torch.testing.assert_close(saved(run)["movement"][NAME], total)
    assert torch.equal(masks(run)[NAME], highest(total, 32))
    assert not torch.equal(masks(run)[NAME], highest(total.abs(), 32))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_is_skipped(bad):
    run = Training(method("Movement", **AT_ONCE)).until(2)
    before = saved(run)["movement"]
    backward(run.model)
    run.model.fc2.weight.grad[0, 0] = bad
    run.optimizer.step()
    assert_same(saved(run)["movement"][NAME], before[NAME])
    assert not torch.equal(saved(run)["movement"]["fc1.weight"], before["fc1.weight"])


def test_an_emulated_step_does_not_count_the_last_gradient_again():
    run = Training(method("Movement", **AT_ONCE)).until(2)
    before = saved(run)["movement"]
    run.optimizer.emulated_step()
    assert_same(saved(run)["movement"], before)


def test_a_closure_counts_once_however_often_it_is_called():
    run = Training(method("Movement", **AT_ONCE), None, lambda m: torch.optim.LBFGS(m.parameters()))
    wanted = -0.01 * gradients(run.model, 0)[NAME] * run.model.fc2.weight.detach()

    def closure():
        backward(run.model)
        x, y = batch(run.model, 0)
        return torch.nn.functional.cross_entropy(run.model(x), y)

    run.optimizer.step(closure)
    torch.testing.assert_close(saved(run)["movement"][NAME], wanted)


def test_before_any_gradient_it_ranks_by_magnitude():
    run = Training(method("Movement", init_sparsity=0.5), optimizer=still)
    before = snapshot(run.model)[NAME]
    run.optimizer.step(lambda: backward(run.model))
    assert torch.equal(masks(run)[NAME], highest(before.abs(), 64))


def test_one_shot_warns_that_it_ranks_by_magnitude():
    with pytest.warns(UserWarning, match="prunes by magnitude"):
        assert sparsity(one_shot(method("Movement"), MLP()).fc2.weight) == 0.75


@pytest.mark.parametrize("epoch", [1.5, 3])
def test_a_late_start_keeps_the_zeros_that_the_weights_have(epoch):
    model = Training(method("Movement")).until(int(epoch * 4)).model
    twin = MLP()
    twin.load_state_dict(model.state_dict())
    Training(method("Movement"), twin, epoch=epoch).until(14)
    assert sparsity(twin.fc2.weight) == 0.75
    assert not twin.fc2.weight[model.fc2.weight == 0].any()
