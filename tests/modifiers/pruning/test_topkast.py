import pytest
import torch

from recipemgr import RecipeError
from tests.modifiers.pruning.common import WEIGHTS, gradients, highest, masks, method, saved
from tests.toys import MLP, Training, assert_same, backward, one_shot, snapshot, sparsity

RATE, DECAY = 0.5, 0.05


def plain(model):
    return torch.optim.SGD(model.parameters(), lr=RATE)


def balanced():
    """Its layers' weights are alike in size, so that one ranking leaves some of each."""
    model = MLP()
    model.fc2.weight.data *= model.fc1.weight.abs().max() / model.fc2.weight.abs().max()
    return model


def flat(tensors):
    return torch.cat([tensors[name].detach().flatten() for name in WEIGHTS])


def test_it_follows_the_method_step_by_step():
    run = Training(method("TopKAST", active_weight_decay=DECAY), balanced().double(), plain)
    dense = flat(snapshot(run.model))
    reached, forwards = torch.ones_like(dense, dtype=torch.bool), []
    for step in range(11):
        gradient = flat(gradients(run.model, step))
        if step < 8:
            gradient *= reached
        if step in (0, 2, 4, 6, 8):
            forward = highest(dense.abs(), 160)
            reached = highest(dense.abs(), 320) if step < 8 else forward
            forwards.append(forward)
        if step < 8:
            dense -= DECAY * RATE * dense * reached * torch.where(forward, 1.0, 4.0)
        dense -= RATE * gradient * reached
        run.step()
        torch.testing.assert_close(flat(snapshot(run.model)), dense * forward)
    assert (forwards[-1] & ~forwards[0]).any(), "unseen weights should have come back"


def test_gradients_reach_the_backward_set_and_from_the_end_the_forward_set():
    run = Training(method("TopKAST")).until(3)
    wider = saved(run)["backward"]["masks"]["fc2.weight"].bool()
    for step, keep in ((3, lambda: wider), (9, lambda: masks(run)["fc2.weight"])):
        backward(run.until(step).model)
        assert_same(run.model.fc2.weight.grad, gradients(run.model, 0)["fc2.weight"] * keep())


def test_weights_outside_the_backward_set_are_remembered_unchanged():
    model = MLP()
    before = snapshot(model)["fc1.weight"]
    state = saved(Training(method("TopKAST", update_frequency=2), model).until(7))
    outside = state["backward"]["masks"]["fc1.weight"] == 0
    assert outside.any()
    assert_same(state["dense"]["fc1.weight"][outside], before[outside])


@pytest.mark.parametrize("mask_type", ["unstructured", "block4"])
def test_among_ties_the_backward_set_holds_the_forward_set(mask_type):
    model = MLP()
    for name in WEIGHTS:
        model.get_parameter(name).detach().sign_()
    run = Training(method("TopKAST", mask_type=mask_type), model).until(1)
    assert (flat(saved(run)["backward"]["masks"]) >= flat(masks(run))).all()


def test_a_frozen_weight_does_not_decay():
    model = MLP()
    model.fc1.weight.requires_grad_(False)
    before = snapshot(model)["fc1.weight"]
    run = Training(method("TopKAST", active_weight_decay=0.5), model).until(5)
    assert_same(model.fc1.weight, before * masks(run)["fc1.weight"])


def test_a_step_that_raises_leaves_no_dense_model():
    class Failing(torch.optim.SGD):
        def step(self):
            raise MemoryError

    run = Training(method("TopKAST"), optimizer=lambda m: Failing(m.parameters(), lr=0.1))
    with pytest.raises(MemoryError):
        run.step()
    run.manager.finalize()
    assert sparsity(run.model.fc1.weight, run.model.fc2.weight) == 0.75


def test_one_shot_keeps_the_forward_set():
    model = balanced()
    before = flat(snapshot(model))
    one_shot(method("TopKAST"), model)
    assert_same(flat(snapshot(model)), before * highest(before.abs(), 160))


@pytest.mark.parametrize(("field", "value"), [("backward_sparsity", 0.8), ("forward_sparsity", 1)])
def test_impossible_sparsities_are_refused(field, value):
    with pytest.raises(RecipeError, match=f"{field}: must"):
        Training(method("TopKAST", **{field: value}))


def test_lbfgs_is_refused():
    with pytest.raises(RecipeError, match="LBFGS"):
        Training(method("TopKAST"), optimizer=lambda m: torch.optim.LBFGS(m.parameters()))
