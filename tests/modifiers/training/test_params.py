import pytest
import torch
from torch import nn

from recipemgr import RecipeError, ScheduledModifierManager
from recipemgr.modifiers import GradualParamModifier, SetParamModifier


def attach(modifier, **options):
    model = nn.Linear(2, 2)
    nn.init.zeros_(model.bias)
    manager = ScheduledModifierManager([modifier])
    return (
        model,
        manager,
        manager.modify(model, torch.optim.SGD(model.parameters(), 1), 4, **options),
    )


def biases(model, optimizer, steps, gradient=0.0):
    seen = []
    for _ in range(steps):
        model.bias.grad = torch.full((2,), gradient)
        optimizer.step()
        seen.append(model.bias.tolist())
    return seen


def ramp(**fields):
    span = {"start_epoch": 1, "end_epoch": 2, "update_frequency": -1}
    values = {"params": "bias", "init_val": [1, 8], "final_val": [5, 0]}
    return GradualParamModifier(**span | values | fields)


def test_a_value_is_set_once_and_then_trained():
    spec = SetParamModifier(params="bias", val=[5, 7], start_epoch=0.5, end_epoch=0.1)
    model, _, optimizer = attach(spec)
    assert biases(model, optimizer, 4, gradient=1.0) == [[-1, -1], [-2, -2], [4, 6], [3, 5]]


def test_a_matrix_survives_printing():
    spec = SetParamModifier(params="re:wei", val=torch.tensor([[1e-5, 2], [3, 4]]).double())
    printed = str(ScheduledModifierManager([spec]))
    model, _, optimizer = attach(*ScheduledModifierManager.from_yaml(printed).modifiers)
    optimizer.step()
    assert torch.equal(model.weight, torch.tensor([[1e-5, 2], [3, 4]]))


@pytest.mark.parametrize(
    ("curve", "share"),
    [
        ("linear", lambda x: x),
        ("cubic", lambda x: 1 - (1 - x) ** 3),
        ("inverse_cubic", lambda x: 1 - (1 - x) ** (1 / 3)),
    ],
)
def test_a_ramp_follows_its_curve(curve, share):
    model, _, optimizer = attach(ramp(inter_func=curve))
    shares = [share(x) for x in (0, 0.25, 0.5, 0.75, 1, 1)]
    wanted = [[0.0, 0.0]] * 4 + [[1 + 4 * g, 8 - 8 * g] for g in shares]
    torch.testing.assert_close(torch.tensor(biases(model, optimizer, 10)), torch.tensor(wanted))


def test_a_ramp_trains_between_its_updates():
    model, _, optimizer = attach(ramp(start_epoch=0, end_epoch=1, update_frequency=0.5))
    firsts = [bias[0] for bias in biases(model, optimizer, 6, gradient=1.0)]
    assert firsts == [0, -1, 2, 1, 4, 3]


@pytest.mark.parametrize(("steps", "wanted"), [(7, [3, 4]), (8, [5, 0]), (10, [3, -2])])
def test_finalize_completes_only_a_ramp_that_ends_just_there(steps, wanted):
    model, manager, optimizer = attach(ramp())
    biases(model, optimizer, steps, gradient=float(steps > 8))
    manager.finalize()
    assert model.bias.tolist() == wanted


@pytest.mark.parametrize("spec", [SetParamModifier(params="bias", val=[5, 7]), ramp()])
def test_a_run_that_starts_later_keeps_its_trained_values(spec):
    model, manager, optimizer = attach(spec, epoch=3)
    biases(model, optimizer, 2)
    manager.finalize()
    assert model.bias.tolist() == [0, 0]


def test_a_run_that_starts_inside_a_ramp_joins_it():
    model, _, optimizer = attach(ramp(), epoch=1.5)
    assert biases(model, optimizer, 1) == [[3, 4]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SetParamModifier(params="bias", val=[[1], [2, 3]]), "val: its rows"),
        (lambda: SetParamModifier(params="bias", val=[1, "a"]), "val: .*'a'"),
        (lambda: SetParamModifier(params="bias", val=[1, float("nan")]), "val: .*finite"),
        (lambda: SetParamModifier(params="__ALL__", val=[1, 2]), r"weight has \[2, 2\]"),
        (lambda: SetParamModifier(params="bais", val=[1, 2]), "did you mean 'bias'"),
        (lambda: ramp(final_val=[1]), "final_val: has shape"),
        (lambda: ramp(end_epoch=-1), "end_epoch"),
    ],
)
def test_faults_are_named(make, message):
    with pytest.raises(RecipeError, match=message):
        attach(make())


def test_names_may_match_nothing_if_not_strict():
    spec = SetParamModifier(params=["absent", "bias"], val=[1, 2], params_strict=False)
    model, _, optimizer = attach(spec)
    assert biases(model, optimizer, 1) == [[1, 2]]
