"""`compress` on real files in the real runtimes. Nothing here depends on a close timing."""

import copy
import re
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from recipemgr import ScheduledModifierManager, UserError, compress, sparsity_report
from recipemgr.compression.budget import Judge
from recipemgr.compression.candidates import CandidateBuilder
from recipemgr.compression.plan import CompressionPlan
from recipemgr.compression.profiler import Profiler, Timing
from recipemgr.compression.progress import SearchProgress
from recipemgr.compression.result import Interrupted
from recipemgr.compression.scoring import SampleScorer
from recipemgr.compression.sensitivity import LayerPruning
from recipemgr.compression.trials import Trials
from recipemgr.recipe.preview.review import review
from recipemgr.utils.progress import Reporter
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
    twin = copy.deepcopy(model).eval()
    manager = ScheduledModifierManager.from_yaml(result.recipe)
    manager.apply(twin, calibration_dataloader=batches, quiet=True)
    return twin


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
        assert not torch.is_grad_enabled()
        score = -(candidate(x) - wanted).norm() / wanted.norm()
        nn.init.zeros_(candidate[0].weight)  # it gets a copy
        return score.detach()

    options = {"evaluate": evaluate, "runtime": "onnxruntime", "quiet": True}
    result = compress(model, batches, max_drop=0.05, **options)
    with torch.no_grad():
        assert result.score == evaluate(copy.deepcopy(result.model)) >= -0.05
    assert result.model[2].in_features in range(32, 256, 16)
    assert sparsity_report(result.model).sparsity < 0.05
    assert_same(reproduced(result, model, batches)(x), result.model(x))
    with pytest.raises(UserError, match="The nearest is"):
        compress(model, batches, speedup=1000, **options)


@pytest.mark.slow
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


@pytest.mark.slow
def test_zeros_that_the_model_has_count_towards_the_goal():
    model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512))
    for layer in model[::2]:
        layer.weight.data *= torch.rand(512, 512) < 0.01
    result = compress(model, torch.randn(4, 64, 512).split(1), speedup=1.2, quiet=True)
    assert "float, as sparse as it was" in result.recipe
    assert_same(result.model.state_dict(), model.state_dict())


@pytest.mark.slow
def test_a_speed_up_of_one_is_met_even_by_a_model_too_small_to_gain():
    result = compress(nn.Linear(2, 2), torch.randn(4, 64, 2).split(1), speedup=1, quiet=True)
    assert result.speedup >= 1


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
        ({"minutes": 0}, "minutes: must be a number above 0"),
        ({"output_kind": "classes"}, "kind of output"),
        ({"resolutions": [0.5]}, "resolutions"),
        ({"validation_dataloader": []}, "validation_dataloader gave no batch"),
        ({"max_drop": 1}, "cannot be judged on 16 samples: give at least 32"),
        ({"model": nn.ReLU()}, "nothing to compress"),
    ],
)
def test_bad_input(wide, options, cause):
    usual = {"model": wide[0], "calibration_dataloader": wide[1], "speedup": 2}
    with pytest.raises(UserError, match=cause):
        compress(**usual | options)


@pytest.fixture(scope="module")
def digits():
    """A classifier, and batches of labelled digits that it was not trained on."""
    torch.manual_seed(0)
    data, order = load_digits(), torch.randperm(1797)
    x, y = torch.tensor(data.data).float()[order] / 16, torch.tensor(data.target)[order]
    body = [nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10)]
    optimizer = torch.optim.Adam((model := nn.Sequential(*body)).parameters(), 2e-3)
    for some in torch.randint(600, (100, 64)):
        nn.functional.cross_entropy(model(x[some]), y[some]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval(), list(zip(x[600:].split(63), y[600:].split(63), strict=True))


def test_ctrl_c_gives_the_best_so_far(digits):
    model, batches = digits
    calls = []

    def evaluate(candidate):
        if len(calls) == 2:
            raise KeyboardInterrupt
        calls.append(candidate)
        return 1.0

    with pytest.raises(Interrupted) as stop:
        compress(model, batches, batches[0][0], evaluate, max_drop=1, quiet=True)
    result = stop.value.result
    assert sparsity_report(result.model).quantized
    assert_same(reproduced(result, model, batches).state_dict(), result.model.state_dict())


@pytest.mark.slow
def test_a_search_that_is_out_of_minutes_returns_what_it_has(digits):
    model, batches = digits
    result = compress(model, batches, batches[0][0], max_drop=1, minutes=1e-4, quiet=True)
    assert {each.name for each in result.candidates} == {"dense float", "dense INT8"}
    assert result.score_name == "top-1 (%)"
    assert result.interval[0] <= result.drop <= result.interval[1] <= 1
    assert f"{result.speedup_over_int8:.2f} times as fast as dense INT8" in str(result)


def test_recovery_wins_accuracy_back_and_its_recipe_repeats_it(digits):
    model, batches = digits
    builder = CandidateBuilder(model, batches, trains=True)
    settings = {"zeros": {"2.weight": LayerPruning("block4", 0.97)}}
    before, after = (builder.build(CompressionPlan(settings, steps=n)) for n in (0, 100))
    distances = [builder.reference.compare(each.model).distance for each in (before, after)]
    assert distances[1] < 0.7 * distances[0]
    result = SimpleNamespace(recipe=builder.recipe(after.plan))
    assert_same(reproduced(result, model, batches).state_dict(), after.model.state_dict())


@pytest.mark.slow
def test_a_trained_candidate_is_not_confirmed_on_its_training_samples():
    model, batches = nn.Sequential(nn.Linear(8, 2)), torch.randn(1800, 8).split(16)
    builder = CandidateBuilder(model, batches, trains=True)
    samples, progress = builder.samples, SearchProgress(Reporter(quiet=True), minutes=10)
    scorer = SampleScorer(builder.reference, samples.confirming, None, spare=samples.spare)
    assert scorer.confirming_samples > sum(samples.confirming.sizes)
    builder.seconds_a_sample = 0.2  # for few steps
    with closing(Profiler(builder, model, progress)) as profiler:
        settings = {"zeros": {"0.weight": LayerPruning("unstructured", 0.9)}}
        trained = Trials(profiler, Judge(scorer, 1)).recovered(CompressionPlan(settings), 1)
    assert trained.steps
    assert scorer.confirming_samples == sum(samples.confirming.sizes)


@pytest.mark.slow
def test_a_timing_that_contradicts_the_table_is_repeated_beside_its_rival(wide):
    builder = CandidateBuilder(*wide)
    scorer = SampleScorer(builder.reference, builder.samples.confirming, None)
    slower, faster = (
        CompressionPlan({"zeros": {"2.weight": LayerPruning("block4", zeros)}}, 1 - zeros)
        for zeros in (0.5, 0.95)
    )
    with closing(Profiler(builder, wide[0], SearchProgress(Reporter(quiet=True)))) as profiler:
        trials = Trials(profiler, Judge(scorer, None))
        trials.usage(slower)
        trials.keep(slower)
        trials.tried[slower].timing = Timing(1e-6)  # as if the machine had been idle only then
        trials.usage(faster)
    assert trials.tried[slower].latency > 1e-3


def test_recovery_teaches_small_images_from_whole_ones():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)
    noise = torch.randn(96, 3, 16, 16) * torch.rand(96, 1, 1, 1)  # shrinking smooths it away
    builder = CandidateBuilder(nn.Sequential(*layers), noise.split(8), trains=True)
    built = (
        builder.build(CompressionPlan({"resolution": {"images": 8}}, steps=n)) for n in (0, 60)
    )
    before, after = (builder.reference.compare(builder.on_whole_images(b)).distance for b in built)
    assert after < 0.8 * before


@pytest.mark.slow
def test_shapes_that_the_model_does_not_bear_are_given_up(wide):
    def evaluate(candidate):
        assert candidate[2].weight.shape == (256, 256), "my code needs its 256 features"
        return 0.0

    with pytest.warns(UserWarning, match="without changing the channels: my code needs"):
        result = compress(*wide, None, evaluate, max_drop=1, quiet=True)
    assert sparsity_report(result.model).sparsity > 0.5


@pytest.mark.slow
def test_a_lower_resolution_is_taken_where_it_costs_nothing():
    torch.manual_seed(0)
    convs = nn.Conv2d(3, 64, 1), nn.ReLU(), nn.Conv2d(64, 64, 1), nn.AdaptiveAvgPool2d(1)
    model = nn.Sequential(*convs, nn.Flatten(), nn.Linear(64, 3))
    plain = torch.randn(96, 3, 1, 1).expand(-1, -1, 64, 64).split(8)
    result = compress(model, plain, max_drop=1, resolutions=[48, 16], quiet=True)
    assert result.resolution == 16
    assert "shrunk to 16 px" in result.recipe.replace("\n# ", " ")
    small = plain[0][..., :16, :16]
    assert torch.allclose(result.model(small), model(plain[0]), atol=0.05)
