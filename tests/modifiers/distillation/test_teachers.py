"""What holds for both kinds of distillation."""

import copy

import pytest
import torch

from recipemgr.errors import UserError
from recipemgr.modifiers import (
    DistillationModifier,
    GMPruningModifier,
    LayerPruningModifier,
    PerLayerDistillationModifier,
    QuantizationModifier,
)
from tests.modifiers.distillation.classroom import (
    STEPS,
    assert_same_weights,
    attach,
    batch,
    distilled,
    net,
    through_disk,
    train,
)

both = pytest.mark.parametrize("kind", [DistillationModifier, PerLayerDistillationModifier])
PRUNE = GMPruningModifier(
    params=[], init_sparsity=0.2, final_sparsity=0.6, start_epoch=0, end_epoch=2, update_frequency=1
)


@both
@pytest.mark.filterwarnings("error")
def test_it_trains_without_a_teacher_only_if_that_is_asked_for(kind):
    model = net()
    with pytest.raises(UserError, match="needs a teacher"):
        attach([kind()], model, None)
    _, optimizer = attach([kind()], model, "disable")
    optimizer.step()
    loss, got, _ = distilled(model, optimizer, 0)
    assert got is loss


@both
@pytest.mark.parametrize("teacher", ["self", net(seed=1)])
def test_a_loop_that_never_asks_is_stopped_before_it_trains_undistilled(kind, teacher):
    model = net()
    _, optimizer = attach([kind(start_epoch=1 / STEPS)], model, teacher)
    model(batch(0)[0]).sum().backward()
    optimizer.step()
    before = copy.deepcopy(model)
    with pytest.raises(UserError, match="never calls loss_update"):
        optimizer.step()
    assert_same_weights(model, before)


@both
def test_a_teacher_that_is_none_of_the_three_is_refused(kind):
    model = net()
    for teacher, message in [("slef", "'slef'"), ({}, "a dict"), (model, "the student itself")]:
        with pytest.raises(UserError, match=message):
            attach([kind()], model, teacher)


@both
@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("other", [PRUNE, QuantizationModifier(start_epoch=0.25)])
def test_self_is_the_student_as_it_was_before_the_start_step(kind, start, other):
    recipe = [kind(start_epoch=start / STEPS), other]
    model = net()
    _, optimizer = attach(recipe, model, "self")
    train(model, optimizer, range(start))
    frozen = copy.deepcopy(model)
    losses = train(model, optimizer, range(start, 8))

    twin = net()
    _, optimizer = attach(recipe, twin, frozen)
    assert train(twin, optimizer, range(8))[start:] == losses


def test_self_has_the_weights_that_were_loaded_after_modify():
    model, trained = net(), net(seed=1)
    _, optimizer = attach([DistillationModifier(hardness=1)], model, "self")
    model.load_state_dict(trained.state_dict())
    assert distilled(model.eval(), optimizer, 0)[1] == 0


def outline(state):
    if isinstance(state, dict):
        return {key: outline(value) for key, value in state.items()}
    return state.shape if isinstance(state, torch.Tensor) else None


@both
@pytest.mark.parametrize("teacher", ["self", net(6, seed=5)], ids=["self", "given"])
@pytest.mark.parametrize("stop", [0, 2, 3, 5, 9])
@pytest.mark.parametrize(
    "others",
    [
        [PRUNE, LayerPruningModifier(layers=["3"], start_epoch=1)],
        [LayerPruningModifier(layers=["3"], end_epoch=1), QuantizationModifier(start_epoch=1.5)],
    ],
    ids=["pruned", "quantized"],
)
def test_a_resumed_run_is_the_unbroken_one(kind, teacher, stop, others):
    recipe = [kind(start_epoch=0.5, end_epoch=2), *others]
    model = net()
    manager, optimizer = attach(recipe, model, teacher)
    train(model, optimizer, range(stop))
    saved = through_disk([part.state_dict() for part in (model, optimizer, manager)])
    wanted = train(model, optimizer, range(stop, 11))

    fresh = net(seed=2)
    manager, optimizer = attach(recipe, fresh, teacher)
    assert outline(manager.state_dict()) == outline(saved[2])
    for part, state in zip((fresh, optimizer, manager), saved, strict=True):
        part.load_state_dict(state)
    assert train(fresh, optimizer, range(stop, 11)) == wanted
    assert_same_weights(fresh, model)


@both
def test_resuming_with_another_kind_of_teacher_is_refused(kind):
    state = attach([kind()], net(), "self")[0].state_dict()
    with pytest.raises(UserError, match="another distillation_teacher"):
        attach([kind()], net(), net())[0].load_state_dict(state)
    with pytest.raises(UserError, match="another model"):
        attach([kind()], net(6), "self")[0].load_state_dict(state)


def hooks(model):
    return [hook for module in model.modules() for hook in module._forward_hooks.values()]


@both
def test_no_hook_follows_a_copy_or_outlasts_the_run(kind):
    model, teacher = net(), net(seed=1)
    users = model[0].register_forward_hook(slice)
    manager, optimizer = attach([kind()], model, teacher)
    assert hooks(copy.deepcopy(model)) == [slice]
    users.remove()
    train(model, optimizer, range(2))
    assert not hooks(through_disk(model, weights_only=False))
    assert not hooks(teacher)
    manager.finalize()
    assert not hooks(model)
    assert not vars(model[0]._forward_hooks)


@both
def test_a_second_modify_replaces_the_first(kind):
    model, twin, teacher = net(), net(), net(6, seed=1)
    _, optimizer = attach([kind()], model, teacher)
    attach([kind()], model, teacher, optimizer)
    _, once = attach([kind()], twin, teacher)
    assert len(optimizer.param_groups[0]["params"]) == len(once.param_groups[0]["params"])
    assert len(hooks(model)) == len(hooks(twin))
    assert train(model, optimizer, range(3)) == train(twin, once, range(3))


@both
@pytest.mark.parametrize("inside", [True, False])
def test_autocast(kind, inside):
    model, teacher = net(), net(6, seed=1)
    _, optimizer = attach([kind()], model, teacher)
    wanted = distilled(model, optimizer, 0)[1]
    x, y = batch(0)
    with torch.autocast("cpu"):
        outputs = model(x)
        loss = torch.nn.functional.cross_entropy(outputs, y)
    with torch.autocast("cpu", enabled=inside):
        got = optimizer.loss_update(loss, student_outputs=outputs, student_inputs=x)
    got.backward()
    torch.testing.assert_close(got, wanted, rtol=0.03, atol=0)


@both
def test_a_compiled_student_trains_alike(kind):
    model, twin = net(), net()
    compiled = torch.compile(model, backend="eager")
    for each in (compiled, twin):
        each(batch(0)[0])
    losses = train(compiled, attach([kind()], compiled, "self")[1], range(3))
    assert losses == train(twin, attach([kind()], twin, "self")[1], range(3))


@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("given", [False, True], ids=["self", "given"])
def test_a_student_may_change_its_type_and_a_given_teacher_is_not_rounded(kind, dtype, given):
    model, teacher = net(), net(seed=1)
    before = copy.deepcopy(teacher)
    _, optimizer = attach([kind()], model, teacher if given else "self")
    train(model, optimizer, range(3))
    wanted = distilled(model, optimizer, 3)[1]

    x, y = batch(3)
    outputs = model.to(dtype)(x := x.to(dtype))
    optimizer.load_state_dict(optimizer.state_dict())  # converts the moments
    loss = torch.nn.functional.cross_entropy(outputs, y)
    got = optimizer.loss_update(loss, student_outputs=outputs, student_inputs=x)
    torch.testing.assert_close(got.float(), wanted, rtol=0.05, atol=0)
    got.backward()
    optimizer.step()
    assert_same_weights(teacher, before)


def test_the_teachers_own_inputs_are_converted_too():
    model, teacher, (x, _) = net().bfloat16(), net(seed=1), batch(0)
    _, optimizer = attach([DistillationModifier()], model, teacher)
    outputs = model(x := x.bfloat16())
    shared, own = (
        optimizer.loss_update(outputs.sum(), student_outputs=outputs, **{key: x})
        for key in ("student_inputs", "teacher_inputs")
    )
    assert own == shared
