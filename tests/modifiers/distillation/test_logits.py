import copy
from collections import namedtuple

import pytest
import torch
from torch import nn

from recipemgr import RecipeError, ScheduledModifierManager
from recipemgr.errors import UserError
from recipemgr.modifiers import DistillationModifier
from tests.modifiers.distillation.classroom import STEPS, attach, batch, distilled, net, train


def divergence(student, teacher, temperature=2.0):
    p, q = (teacher / temperature).softmax(-1), (student / temperature).softmax(-1)
    return temperature**2 * (p * (p / q).log()).sum(-1).mean()


class Gives(nn.Module):
    """A teacher with fixed outputs, which notes what it was given."""

    def __init__(self, outputs):
        super().__init__()
        self.outputs = outputs

    def forward(self, *args, **kwargs):
        self.given = args, kwargs
        return self.outputs


def soft_loss(student_outputs, teacher, inputs=(), **fields):
    _, optimizer = attach([DistillationModifier(hardness=1, **fields)], net(), teacher)
    return optimizer.loss_update(
        torch.tensor(7.0), student_outputs=student_outputs, student_inputs=inputs, other=1
    )


@pytest.mark.parametrize(("hardness", "temperature"), [(0.5, 2.0), (1.0, 5.5), (0.2, 1.0)])
def test_the_loss_and_its_gradient_follow_the_formula(hardness, temperature):
    student, teacher = net(), net(8, seed=1)
    before = copy.deepcopy(teacher)
    spec = DistillationModifier(hardness=hardness, temperature=temperature)
    loss, got, outputs = distilled(student, attach([spec], student, teacher)[1], 0)

    taught = copy.deepcopy(before).eval()(batch(0)[0])
    wanted = (1 - hardness) * loss + hardness * divergence(outputs, taught, temperature)
    torch.testing.assert_close(got, wanted)
    gradients = [torch.autograd.grad(v, outputs, retain_graph=True) for v in (got, wanted)]
    torch.testing.assert_close(*gradients)
    got.backward()
    assert all(param.grad is None for param in teacher.parameters())
    assert all(module.training for module in teacher.modules())
    torch.testing.assert_close(teacher.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_it_acts_from_its_start_until_before_its_end():
    student = net()
    spec = DistillationModifier(start_epoch=0.5, end_epoch=1)
    _, optimizer = attach([spec], student, net(seed=1))
    changed = []
    for step in range(STEPS + 1):
        loss, got, _ = distilled(student, optimizer, step)
        changed.append(got is not loss)
        optimizer.emulated_step()
    assert changed == [False, False, True, True, False]


@pytest.mark.parametrize(
    ("wrap", "keys", "used"),
    [
        (lambda a, b: {"loss": a.sum(), "a": a, "b": b, "cache": None}, None, (0, 1)),
        (lambda a, b: {"a": a, "b": b}, ["b"], (1,)),
        (lambda a, b: (a, b), None, (0, 1)),
        (lambda a, b: [a, b], 0, (0,)),
        (namedtuple("Outputs", "a b"), ["b", "a"], (0, 1)),
    ],
)
def test_several_outputs_are_averaged(wrap, keys, used):
    own, taught = torch.randn(2, 2, 5, 7, 3)
    got = soft_loss(wrap(*own), Gives(wrap(*taught)), distill_output_keys=keys)
    torch.testing.assert_close(got, sum(divergence(own[i], taught[i]) for i in used) / len(used))


def test_bare_logits_meet_the_teachers_named_ones():
    own, taught = torch.randn(2, 5, 3)
    got = soft_loss(own, Gives({"loss": torch.tensor(1.0), "logits": taught}))
    torch.testing.assert_close(got, divergence(own, taught))


def test_masked_classes_and_half_precision_stay_exact():
    own, taught = torch.randn(2, 5, 4).bfloat16()
    own[:, 3] = taught[:, 3] = -torch.inf
    got = soft_loss(own.requires_grad_(), Gives(taught))
    torch.testing.assert_close(got, divergence(own[:, :3].float(), taught[:, :3].float()))
    assert torch.autograd.grad(got, own)[0].isfinite().all()


@pytest.mark.parametrize(
    ("inputs", "keys", "given"),
    [
        ({"a": 1, "b": 2}, None, ((), {"a": 1, "b": 2})),
        ({"a": 1, "b": 2}, ["b"], ((), {"b": 2})),
        ([1, 2], None, ((1, 2), {})),
        ((1, 2), [0], ((1,), {})),
    ],
)
def test_inputs_are_spread(inputs, keys, given):
    teacher = Gives(torch.ones(1, 2))
    soft_loss(torch.ones(1, 2), teacher, inputs, teacher_input_keys=keys)
    assert teacher.given == given


def test_the_teacher_may_have_inputs_of_its_own():
    model, teacher = net(), Gives(torch.ones(1, 2))
    manager, optimizer = attach([DistillationModifier()], model, teacher)
    inputs = {"student_outputs": torch.ones(1, 2), "student_inputs": [1], "teacher_inputs": [2]}
    manager.loss_update(torch.tensor(1.0), model, optimizer, 0.0, STEPS, **inputs)
    assert teacher.given == ((2,), {})


@pytest.mark.parametrize(
    ("own", "fields", "message"),
    [
        (None, {}, "student_outputs"),
        ({"logits": torch.ones(2, 4)}, {}, r"shape \[2, 4\].*\[2, 3\]"),
        ({"logits": torch.ones(2, 3)}, {"distill_output_keys": "logit"}, "did you mean 'logits'"),
        ({"other": torch.ones(2, 3)}, {}, "teacher's outputs have no 'other'"),
        ({"loss": torch.tensor(1.0)}, {}, "no logits"),
        (torch.ones(2, 3), {"teacher_input_keys": ["ids"]}, "inputs have no 'ids'"),
    ],
)
def test_outputs_that_do_not_fit_are_named(own, fields, message):
    with pytest.raises(UserError, match=message):
        soft_loss(own, Gives({"logits": torch.ones(2, 3)}), {"x": 1}, **fields)


@pytest.mark.parametrize(
    "field", [{"hardness": 50}, {"temperature": 0}, {"teacher_input_keys": 1.5}]
)
def test_a_field_out_of_range_is_refused(field):
    with pytest.raises(RecipeError, match=next(iter(field))):
        DistillationModifier(**field)


def test_one_shot_needs_no_teacher(recwarn):
    model = net()
    before = copy.deepcopy(model.state_dict())
    ScheduledModifierManager([DistillationModifier()]).apply(model)
    torch.testing.assert_close(model.state_dict(), before)
    assert not recwarn


def test_the_student_approaches_the_teacher():
    student = net()
    _, optimizer = attach([DistillationModifier(hardness=1)], student, net(8, seed=1))
    losses = train(student, optimizer, [0] * 30)
    assert losses[-1] < losses[0] / 10
