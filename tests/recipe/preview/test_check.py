"""check finds every fault at once, doubts what is likely a mistake, and foretells the sparsity."""

import sys
from contextlib import nullcontext

import pytest
from hypothesis import given, settings

from recipemgr import sparsity_report
from recipemgr.recipe import bundled_names
from recipemgr.recipe.preview.review import review
from tests.modifiers.contract.examples import EXAMPLES, example
from tests.recipe.samples import CLEAN, modifier, prune, quantize, rate, span
from tests.recipe.strategies import RECIPES
from tests.toys import MLP, ConvNet, Training, one_shot

RUN = span(0, 10)


def curve(start, end, init=0.1, final=0, **fields):
    fields = {"lr_func": "linear", "init_lr": init, "final_lr": final} | fields
    return modifier("LearningRateFunction", start_epoch=start, end_epoch=end, **fields)


def decay(value, start=0):
    return modifier("SetWeightDecay", weight_decay=value, start_epoch=start)


def held(start, end=-1):
    return modifier("ConstantPruning", params="__ALL_PRUNABLE__", start_epoch=start, end_epoch=end)


def test_faults_of_the_text_and_of_the_model_come_together(cli, saved):
    path = saved(prune(0, 1, params="conv2.wieght") + rate("0.1x") + "- !EpochRangModifier {}\n")
    outcome = cli("check", path, "--arch-key", "small_cnn", status=2)
    assert [line.split(": ")[1] for line in outcome.err.splitlines()] == [
        f"{path}:{line}" for line in (1, 2, 3)
    ]
    assert outcome.out == "3 faults\n"
    data = cli("check", path, "--arch-key", "small_cnn", "--json", status=2).data
    assert not data["ok"]
    assert [(f["line"], f["field"], f["suggestion"]) for f in data["faults"]] == [
        (1, "params", "conv2.weight"),
        (2, "learning_rate", None),
        (3, None, "EpochRangeModifier"),
    ]


def test_a_missing_file_is_a_fault_in_json_too(cli):
    assert cli("check", "none.yaml", "--json", status=2).data["faults"][0]["file"] == "none.yaml"


@pytest.mark.parametrize("model", [None, MLP()])
def test_pruners_that_would_fight_are_a_fault_with_or_without_a_model(model):
    (fault,) = review(prune(0, 2) + prune(1, 3), model=model).faults
    assert (fault.line, "at the same time" in fault.problem) == (2, True)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (prune(0, 6) + quantize(5), 1, "after quantization starts"),
        (prune(0, 6) + rate(0), 1, "rate is zero from epoch 0 to 10"),
        (prune(0, 6) + curve(0, 4), 1, "rate is zero from epoch 4 to 10"),
        (rate(0.1, 2) + curve(0, 5), 1, "hidden by the LearningRateFunctionModifier of line 2"),
        (curve(0, 9) + curve(2, 5), 2, "at every step from epoch 2 to 5"),
        (rate(0.1, 1) + rate(0.2, 1), 1, "hidden by the SetLearningRateModifier of line 2"),
        (decay(0.1) + decay(0), 1, "same epoch"),
        (prune(0, 2) + prune(3, 4, final_sparsity=0.5), 2, "higher sparsity, 0.8"),
        (prune(0, 12), 1, "ends at 12, after the run"),
        (rate(0.1, 11), 1, "starts after the run"),
        (quantize(10), 1, "no step trains"),
        (quantize(8, freeze_bn_stats_epoch=20), 1, "20 is after the run"),
        (prune(0, -1), 1, "never ends"),
        (prune(0, 2, init_sparsity=0.9), 1, "swapped"),
        (rate("0.1, learning_rate: 0.2"), 1, "repeats the key"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_likely_mistake_is_doubted(cli, saved, text, line, words):
    data = cli("check", saved(text + RUN), "--json").data
    (doubt,) = data["warnings"]
    assert (data["ok"], doubt["line"]) == (True, line)
    assert words in doubt["problem"]
    assert f"warning: {doubt['file']}:{line}: " in cli("check", doubt["file"]).out


@pytest.mark.parametrize(
    "text",
    [
        prune(0, 5) + quantize(5),
        prune(0, 8) + curve(0, 1, 0, 0.1) + curve(1, 10),
        prune(0, 8) + curve(0, 10, lr_func="cyclic_linear"),
        prune(0, 4) + curve(0, 4) + rate(0.01, 4),
        rate(0.1) + decay(0) + rate(0.2, param_groups=[1]),
        curve(0, 5, param_groups=[0]) + curve(0, 5, param_groups=[1]),
        prune(0, 2, leave_enabled=False) + prune(3, 4, final_sparsity=0.5),
        held(0) + quantize(0),
    ],
    ids=lambda text: text[:20],
)
def test_common_practice_is_not_doubted(text):
    found = review(text + RUN)
    assert found.faults == found.warnings == []


@pytest.mark.parametrize("name", bundled_names())
def test_bundled_recipes_are_clean(cli, name):
    assert cli("check", name, "--json").data["warnings"] == []


def test_a_repeated_doubt_is_told_once(cli, saved):
    text = "".join(prune(0, 6, params=f"w{i}") for i in range(6)) + quantize(1)
    doubt, summary = cli("check", saved(text)).out.splitlines()
    assert doubt.endswith("(also line 2, 3, 4 and 2 more)")
    assert summary == "OK: 7 modifiers, 6 epochs, 6 warnings"


def test_with_a_model_it_shows_who_takes_what(cli, saved):
    path = saved(prune(0, 1, params="'re:conv[23]'") + quantize(2, ignore="fc") + span(0, 3))
    data = cli("check", path, "--arch-key", "small_cnn", "--num-classes", 5, "--json").data
    assert {m["line"]: m["tensors"] for m in data["modifiers"]} == {
        1: ["conv2.weight", "conv3.weight"],
        2: ["conv1.weight", "conv2.weight", "conv3.weight"],
        3: [],
    }
    assert data["unpruned"] == ["conv1.weight", "fc.weight"]
    assert data["final_sparsity"] == pytest.approx(0.8 * 50_400 / (50_400 + 180 + 600))
    shown = cli("check", path, "--arch-key", "small_cnn").out
    assert "No modifier prunes 2 prunable tensors:\n  conv1.weight, fc.weight\n" in shown
    assert "Final sparsity: 77.87% of 51,780 prunable weights" in shown


@pytest.mark.parametrize("tag", EXAMPLES)
def test_no_tag_needs_data_to_be_checked(tag):
    found = review(example(tag), model=ConvNet())
    assert not found.faults
    assert bool(found.effects.shares[0].tensors) == bool(
        {"params", "layers", "freeze_bn_stats_epoch", "sparsity", "scheme", "mappings"}
        & EXAMPLES[tag].keys()
    )


@pytest.mark.parametrize(
    "text",
    [
        prune(0, 1, mask_type="filter", final_sparsity=0.3),
        prune(0, 1, mask_type="block4", tag="GlobalMagnitudePruning"),
        prune(0, 1, params="[]", final_sparsity="{0.5: 're:.*weight', 0.25: fc.weight}"),
        prune(0, 1, tag="StructuredPruning", param_groups="auto", final_sparsity=0.5),
        prune(0, 1, params="conv.weight") + modifier("LayerPruning", layers="mix"),
    ],
    ids=lambda text: text[-40:],
)
def test_the_final_sparsity_is_that_of_applying_it(text):
    foretold = review(text, model=ConvNet()).effects.final_sparsity
    assert foretold == pytest.approx(sparsity_report(one_shot(text, ConvNet())).sparsity, abs=5e-3)


@pytest.mark.parametrize(
    ("text", "sparsity"),
    [
        (prune(0, 2, leave_enabled=False), 0),
        (prune(0, 10, leave_enabled=False), 0.8),
        (prune(0, 2, leave_enabled=False) + held(2), 0.8),
        (prune(0, 2, leave_enabled=False) + held(2, 5), 0),
        (prune(0, 2, leave_enabled=False) + held(3), 0),
        (prune(0, 2) + prune(3, 4, final_sparsity=0.5), 0.8),
        (prune(0, -1), 0.1),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_only_masks_that_last_count(text, sparsity):
    foretold = review(text + RUN, model=MLP()).effects.final_sparsity
    run = Training(text + RUN).until(40)
    with pytest.warns(UserWarning) if sparsity == 0.1 else nullcontext():
        run.manager.finalize()
    assert foretold == pytest.approx(sparsity, abs=0.01)
    assert sparsity_report(run.model).sparsity == pytest.approx(sparsity, abs=0.03)


def test_figures_without_a_trace_come_with_a_warning():
    text = prune(0, 1, tag="StructuredPruning", param_groups="auto")
    assert not review(text, model=ConvNet()).warnings
    (warning,) = review(text, model=MLP()).warnings
    assert "checked without its groups" in warning.problem


@settings(max_examples=30)
@given(RECIPES)
def test_a_sound_recipe_has_no_fault(text):
    assert not review(text).faults
    assert 0 <= review(text, model=MLP()).effects.final_sparsity <= 1


FACTORY = """\
from torch import nn
print("importing")
def build(): return nn.ModuleDict({"fc": nn.Linear(10, 10)})
def broken(): raise KeyError("no config")
def number(): return 3
"""


@pytest.mark.parametrize("factory", ["own_net:build", "own_net.py:build"])
def test_a_model_of_ones_own(cli, saved, factory, monkeypatch):
    monkeypatch.delitem(sys.modules, "own_net", raising=False)
    saved(FACTORY, "own_net.py")
    assert cli("check", saved(CLEAN), "--model", factory, "--json").data["final_sparsity"] == 0.9


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--model own_net", "module:factory"),
        ("--model own_nett:build", "No module named 'own_nett'"),
        ("--model own_net:biuld", "no attribute 'biuld'"),
        ("--model own_net:broken", "no config"),
        ("--model own_net:number", "not a torch.nn.Module"),
        ("--model own_net:build --arch-key resnet18", "not both"),
        ("--arch-key resnet19", "did you mean"),
        ("--num-classes 3", "needs --arch-key"),
    ],
)
def test_a_model_that_cannot_be_built(cli, saved, options, cause):
    saved(FACTORY, "own_net.py")
    assert cause in cli("check", saved(CLEAN), *options.split(), status=2).err
