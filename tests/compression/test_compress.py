"""`compress` on real files in the real runtimes. Nothing here depends on a close timing."""

import copy
import re

import pytest
import torch
from torch import nn

from recipemgr import ScheduledModifierManager, UserError, compress, shrink, sparsity_report
from recipemgr.recipe.preview.review import review
from tests.toys import assert_same, snapshot


@pytest.fixture(scope="module")
def wide():
    """Nearly all of its time goes to one layer, most of whose weights and inputs are idle."""
    torch.manual_seed(0)
    body = [nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 4)]
    model = nn.Sequential(*body)
    with torch.no_grad():
        model[2].weight[:, 64:] *= 0.01
    return model, list(torch.randn(16, 256, 8).split(2))


def reproduced(result, model, batches):
    twin, example = copy.deepcopy(model).eval(), batches[0][:1]
    cuts_channels = "shrink(" in result.recipe
    inputs = {"example_input": example} if cuts_channels else {}
    manager = ScheduledModifierManager.from_yaml(result.recipe)
    manager.apply(twin, calibration_dataloader=batches, **inputs)
    return shrink(twin, example) if cuts_channels else twin


@pytest.mark.slow
def test_a_speedup_is_met_and_a_second_goal_reuses_the_measurements(capsys, tmp_path):
    model, batches = nn.Sequential(nn.Linear(256, 512)), torch.randn(8, 256, 256).split(2)
    before, random = snapshot(model), torch.get_rng_state()
    with pytest.raises(UserError, match=r"cannot be made 1000 times .* nearest is") as refusal:
        compress(model, batches, speedup=1000)
    assert "sensitivity to pruning" in capsys.readouterr().err

    goal = 0.6 * float(re.search(r"nearest is ([\d.]+)", str(refusal.value))[1])
    result = compress(model, batches, speedup=goal)
    assert not re.search("each layer", capsys.readouterr().err)
    assert result.speedup >= goal > 1
    assert model.training
    assert_same((model.state_dict(), torch.get_rng_state()), (before, random))
    assert_same(reproduced(result, model, batches)(batches[0]), result.model(batches[0]))
    assert review(result.recipe).warnings == []

    assert ("dense float", 1, 100) in [(c.name, c.speedup, c.score) for c in result.candidates]
    assert str(result).count("chosen") == result._repr_html_().count("chosen") == 1
    assert len(result.plot(tmp_path / "plot.svg").axes[0].collections) == len(result.candidates)


@pytest.mark.slow
def test_a_budget_in_onnx_runtime_is_spent_on_channels(wide):
    model, batches = wide
    x = torch.randn(512, 8)
    wanted = model(x).detach()

    def evaluate(candidate):
        score = -(candidate(x) - wanted).norm() / wanted.norm()
        nn.init.zeros_(candidate[0].weight)  # it gets a copy
        return score.detach()

    options = {"evaluate": evaluate, "runtime": "onnxruntime", "quiet": True}
    result = compress(model, batches, max_drop=0.05, **options)
    assert result.score == evaluate(copy.deepcopy(result.model)) >= -0.05
    assert result.model[2].in_features in range(64, 256, 16)
    assert sparsity_report(result.model).sparsity < 0.05
    assert all(c.speedup <= 1.02 * result.speedup for c in result.candidates if c.score >= -0.05)
    assert_same(reproduced(result, model, batches)(x), result.model(x))
    with pytest.raises(UserError, match="The nearest is"):
        compress(model, batches, speedup=1000, **options)


def test_a_budget_that_nothing_meets_leaves_the_model_and_names_the_nearest():
    model, batches = nn.Sequential(nn.Linear(512, 512)), torch.randn(4, 64, 512).split(1)

    def evaluate(candidate):
        return -float((candidate(batches[0]) - model(batches[0])).detach().norm())

    with pytest.warns(UserWarning, match="the model as it was") as caught:
        result = compress(model, batches, None, evaluate, max_drop=0, runtime="onnxruntime")
    has_faster = result.candidates[-1].speedup > 1.02
    assert any("The nearest is dense INT8" in str(w.message) for w in caught) == has_faster
    assert_same(result.model.state_dict(), model.state_dict())
    assert_same(reproduced(result, model, batches).state_dict(), model.state_dict())


def test_zeros_that_the_model_has_count_towards_the_goal():
    model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512))
    for layer in model[::2]:
        layer.weight.data *= torch.rand(512, 512) < 0.01
    result = compress(model, torch.randn(4, 64, 512).split(1), speedup=1.2, quiet=True)
    assert [(c.name, c.score) for c in result.candidates] == [("float, as sparse as it was", 100)]
    assert_same(result.model.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"speedup": None}, "give a goal"),
        ({"speedup": 0.5}, "speedup: must be a number of at least 1"),
        ({"speedup": float("nan")}, "speedup"),
        ({"max_drop": -1}, "max_drop"),
        ({"runtime": "onnx"}, "onnxruntime"),
        ({"threads": 0}, "threads"),
        ({"evaluate": 0.9}, "must be a function"),
        ({"evaluate": lambda model: {"top1": 1}}, "one number"),
        ({"evaluate": lambda model: float("nan")}, "for the dense model"),
        ({"calibration_dataloader": []}, "no batch"),
        ({"calibration_dataloader": torch.ones(4, 8)}, r"\[batch\]"),
        ({"example_input": torch.ones(1, 3)}, "does not run on example_input"),
        ({"model": nn.ReLU()}, "nothing to compress"),
    ],
)
def test_bad_input(wide, options, cause):
    usual = {"model": wide[0], "calibration_dataloader": wide[1], "speedup": 2}
    with pytest.raises(UserError, match=cause):
        compress(**usual | options)
