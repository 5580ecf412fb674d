"""A real run equals its plan, and the plan reads well."""

import base64
import re
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from recipemgr import ScheduledModifierManager
from recipemgr.recipe import bundled_names, load, rescale
from recipemgr.recipe.preview import overview
from recipemgr.recipe.preview.plot import figure
from recipemgr.recipe.run.forecast.timeline import timeline
from tests.modifiers.contract.examples import EXAMPLES, example
from tests.recipe.samples import CLEAN, prune, quantize, rate, span
from tests.recipe.strategies import RECIPES
from tests.toys import MLP, Training, sparsity

OWN = {"lr": 0.03, "weight_decay": 0.002}
PNG = b"\x89PNG"


def two_groups(model):
    return torch.optim.SGD([{"params": layer.parameters()} for layer in model.children()], **OWN)


def planned(courses, names, step):
    """The value of the series that has the first of ``names``. One with no name is for all."""
    for name in names:
        for series in courses:
            if name in series.names or not series.names:
                return series.at(step)
    return None


@settings(max_examples=80)
@given(RECIPES, st.sampled_from([1, 3, 4, 2.5, 7]))
def test_a_real_run_equals_its_plan(text, steps_per_epoch):
    plan = timeline(load(text), steps_per_epoch)
    run = Training(text, optimizer=two_groups, steps_per_epoch=steps_per_epoch)
    named = {i for m in plan.recipe.ordered for i in getattr(m, "param_groups", None) or ()}
    for step in range(plan.last_step + 1):
        run.step()
        for index, group in enumerate(run.optimizer.param_groups):
            name = f"group {index}" if index in named else "other groups"
            for key, courses in (("lr", plan.rates), ("weight_decay", plan.decays)):
                value = planned(courses, [name], step)
                assert group[key] == (OWN[key] if value is None else value)
        for name in ("fc1.weight", "fc2.weight"):
            weight, target = run.model.get_parameter(name), planned(plan.sparsities, [name], step)
            masks = run.manager.run.context.masks.of(name)
            pruned = sum(int((keep == 0).sum()) for keep in masks)
            assert pruned == round((target or 0) * weight.numel()) <= (weight == 0).sum()


def test_successive_pruners_of_one_tensor_make_one_curve():
    text = prune(0, 1, final_sparsity=0.5) + prune(2, 4, init_sparsity=0, inter_func="linear")
    (curve,) = timeline(load(text), 4).sparsities
    run = Training(text)
    for step in range(17):
        run.step()
        assert sparsity(run.model.fc1.weight) == pytest.approx(curve.at(step), abs=1e-3)
    assert (curve.at(12), curve.at(16)) == (0.5, 0.8)


@given(RECIPES, st.sampled_from([2, 8]))
def test_a_rescaled_recipe_takes_the_same_steps_in_other_epochs(text, epochs):
    original = timeline(load(text), 12)
    scaled = timeline(rescale(load(text), epochs), 12 * 4 / epochs)
    for kind in ("rates", "decays", "sparsities"):
        for before, after in zip(getattr(original, kind), getattr(scaled, kind), strict=True):
            values = [before.at(step) for step in range(49)]
            assert [after.at(step) for step in range(49)] == pytest.approx(values, abs=1e-6)


@pytest.mark.parametrize(
    ("text", "phases"),
    [
        (span(0, 2), [("dense", 0, 2)]),
        (
            prune(1, 2.5) + quantize(4) + span(0, 5),
            [("dense", 0, 1), ("pruning", 1, 2.5), ("pruned", 2.5, 4), ("pruned_quantized", 4, 5)],
        ),
        (
            quantize(1) + quantize(2) + span(0, 3),
            [("dense", 0, 1), ("quantizing", 1, 2), ("dense_quantized", 2, 3)],
        ),
    ],
)
def test_phases(text, phases):
    assert timeline(load(text)).phases[:-1] == phases


def test_the_table(cli, saved):
    lines = cli("plan", saved(CLEAN + "lr_modifiers:\n" + rate(0.1, 2.5))).out.splitlines()
    rows = [re.split(r"\s{2,}", line) for line in lines[2:]]
    assert rows[0] == ["epoch", "phase", "learning rate", "sparsity", "events"]
    assert rows[2] == ["1", "pruning", "5.0%", "GMPruning starts"]
    assert rows[4] == ["2.5", "pruning", "0.1", "48.8%", "SetLearningRate"]
    assert rows[12] == ["10", "pruned", "0.1", "90.0%"]
    assert lines[-1] == "sparsity: fc.weight"


def test_json_follows_the_options(cli, saved):
    options = ["--recipe-args", "sparsity=0.5", "--rescale-epochs", 5, "--steps-per-epoch", 4]
    data = cli("plan", saved(CLEAN), "--json", *options).data
    (curve,) = data["sparsity"]
    assert (data["epochs"], curve["of"], curve["values"][-1]) == (5, ["fc.weight"], 0.5)
    assert curve["steps"] == [0, *range(2, 17)]
    assert data["rows"][-1]["sparsity"] == [0.5]


def test_a_sparsity_that_needs_the_model_is_marked(cli, saved):
    path = saved(prune(0, 2, init_sparsity="__FROM_PARAM__"))
    assert "depends on the model" in cli("plan", path).out
    assert cli("plan", path, "--json").data["sparsity"][0]["values"] == ["unknown", 0.8]


@pytest.mark.parametrize(
    "source", [*bundled_names(), *map(example, EXAMPLES)], ids=lambda s: s[:25]
)
def test_every_tag_and_bundled_recipe_has_a_plan(source):
    plan = timeline(load(source), 2)
    assert overview.table(plan).rows[-1][0] == str(plan.epochs)


def test_a_long_or_wide_recipe_has_a_short_table():
    layers = "".join(prune(0, 5e8, params=f"w{i}", final_sparsity=i / 200) for i in range(100))
    table = overview.table(timeline(load(span(0, 10**9) + layers)))
    assert len(table.rows) <= 32
    assert "0.0% to 49.5%" in table.rows[-1]


@pytest.mark.parametrize(
    ("name", "start"), [("p.png", PNG), ("a/p.SVG", b"<?xml"), ("p.pdf", b"%PDF")]
)
def test_the_plot_is_written(cli, tmp_path, name, start):
    cli("plan", "prune-quantize", "--plot", name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_the_plot_draws_the_plan():
    above, below = figure(timeline(load(CLEAN + "lr_modifiers:\n" + rate(0.1)))).axes
    assert above.patches[-1].get_data().values.tolist() == [0.1]
    values, edges, _ = below.patches[-1].get_data()
    assert (values[1], edges[1], values[-1], edges[-2], edges[-1]) == (0.05, 1, 0.9, 8, 10)


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--plot", "plan.txt", ".png"),
        ("--steps-per-epoch", "0", "positive"),
        ("--steps-per-epoch", "1e12", "too many"),
        ("--rescale-epochs", "nan", "positive"),
        ("--recipe-args", "sparsty=1", "'sparsity'"),
    ],
)
def test_bad_options(cli, tmp_path, option, value, cause):
    assert cause in cli("plan", "prune-quantize", option, value, status=2).err
    assert not list(tmp_path.iterdir())


def test_names_stay_text(cli, saved):
    text = prune(0, 1, params=r'"<b>\e[2J$\\x$"') + prune(0, 2, params="__ALL__")
    assert r"<b>\x1b[2J$\x$" in cli("plan", saved(text), "--plot", "plan.png").out
    page = ScheduledModifierManager.from_yaml(text)._repr_html_()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page


def test_a_notebook_shows_the_table_and_the_plot_without_touching_the_run():
    run = Training("prune-quantize", MLP()).until(3)
    page = run.manager._repr_html_()
    assert "90.0%</td>" in page
    assert base64.b64decode(re.search(r'base64,([^"]+)', page)[1]).startswith(PNG)
    assert run.optimizer.wrapped_steps == 3


def test_without_matplotlib_the_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert '".[plot]"' in cli("plan", "prune-quantize", "--plot", "plan.png", status=2).err
    page = ScheduledModifierManager.from_yaml("prune-quantize")._repr_html_()
    assert "<table>" in page
    assert "[plot]" in page
