"""Variables, eval(...) and overrides."""

from pathlib import Path

import numpy as np
import pytest
import torch

from recipemgr.recipe import dump, load
from tests.recipe.samples import CLEAN, group, modifier, prune, rate, refusal, span, stage


def with_rate(expression):
    return "a: 7\nb: 2\nquoted: '1e-3'\nword: x\nflag: true\n" + group(
        rate(f'"eval({expression})"')
    )


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("a + b * 3", 13),
        ("(a + b) * 3", 27),
        ("a / b", 3.5),
        ("-a // b + 10", 6),
        ("-a % b", 1),
        ("-b ** 2 + +a", 3),
        ("b ** 3 ** 2", 512),
        ("b ** -1", 0.5),
        ("abs(b - a) + float(1) + int(2.9)", 8),
        ("min(a, b, 3) + max(a, b)", 9),
        ("round(2.5) + round(a / 3, 1)", 4.3),
        ("round(5, -10 ** 50)", 0),
        ("1 ** 10 ** 50", 1),
        (" quoted * 2 ", 0.002),
    ],
)
def test_arithmetic_is_pythons(expression, value):
    assert load(with_rate(expression)).ordered[0].learning_rate == value


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        *[
            (other, "are allowed")
            for other in (
                "__import__('os')", "a.real", "a if b else 1", "a < b", "[a][0]", "'a' * 3",
                "a << b", "~a", "not a", "True", "1j", "lambda: 1", "(c := 1)", "max(*a)", "a b",
                "f'{a}'", "", "a) + (b",
            )
        ],
        ("a / 0", "division by zero"),
        ("0 ** -1", "division by zero"),
        ("(-a) ** 0.5", "not a real number"),
        ("min(a)", "arguments"),
        ("round(a, 0.5)", "arguments"),
        ("0,9", "decimals take a point"),
        ("word * 2", "word is not a number"),
        ("flag + 1", "flag is not a number"),
        ("qouted", "did you mean 'quoted'"),
        ("rond(a)", "did you mean 'round'"),
        ("1e999", "too large"),
    ],
)  # fmt: skip
def test_anything_else_is_refused(expression, cause):
    (fault,) = refusal(with_rate(expression)).faults
    assert cause in str(fault)
    assert (fault.line, fault.field) == (7, "learning_rate")


def test_a_name_alone_gives_any_type_at_any_depth():
    header = "names: [a.weight, eval(other)]\nother: b.weight\nhigh-mark: 0.9\nlambda: 2\n"
    pruner = prune(0, 1, params=[], final_sparsity="{eval(high-mark): eval(names)}")
    steps = "{milestones: [eval(lambda), 3], gamma: 0.1}"
    decay = modifier(
        "LearningRate", start_epoch=0, init_lr=1, lr_class="MultiStepLR", lr_kwargs=steps
    )
    first, second = load(header + group(pruner, decay)).ordered
    assert first.final_sparsity == {0.9: ("a.weight", "b.weight")}
    assert list(second.lr_kwargs["milestones"]) == [2, 3]


def test_variables_use_each_other_in_any_order_and_chains_may_be_long():
    chain = "".join(f"v{i}: eval(v{i + 1} + 1)\n" for i in range(2000))
    assert load(group(span(0, "eval(v0)")) + chain + "v2000: 0\n").max_epochs == 2000


def test_each_cycle_is_named_once():
    error = refusal("a: eval(b + 1)\nb: eval(a)\nc: eval(c)\n" + group(span(0, "eval(a)")))
    assert [fault.problem.partition(": ")[2] for fault in error.faults] == ["a -> b -> a", "c -> c"]


def test_a_stage_hides_the_root_but_the_root_sees_only_itself():
    own = stage("a", rate("eval(lr)"), rate("eval(twice)", 1), header="lr: 5\nmine: 1\n")
    text = "lr: 1\ntwice: eval(2 * lr)\n" + own + stage("b", rate("eval(lr)", 2))
    assert [m.learning_rate for m in load(text).ordered] == [5, 2, 1]
    assert "unknown variable 'mine'" in str(refusal("x: eval(mine)\n" + text))
    assert [m.learning_rate for m in load(text, "lr=3").ordered] == [3, 6, 3]


@pytest.mark.parametrize(
    "overrides",
    [
        {"epochs": 20, "sparsity": 0.5},
        {"epochs": np.int64(20), "sparsity": torch.tensor(0.5)},
        {"epochs": "20", "sparsity": "eval(10 / epochs)"},
        '{"epochs":20,"sparsity":5e-1}',
        "{'epochs': 20, 'sparsity': 0.5}",
        "epochs=20,sparsity=.5",
        " epochs : 2e1 , sparsity = eval(min(0.5, 1)), ",
    ],
)
def test_overrides_reach_evals_and_aliases(overrides):
    assert load(CLEAN, overrides) == load(CLEAN.replace("10", "20").replace("0.9", "0.5"))


def test_overrides_hold_lists_and_patterns():
    text = "names: x\nmask: x\n" + group(
        prune(
            0,
            0,
            params="eval(names)",
            mask_type="eval(mask)",
            init_sparsity=0.5,
            final_sparsity=0.5,
        )
    )
    (pruner,) = load(text, "names=[a, 'b,c'],mask=2:4").ordered
    assert (pruner.params, pruner.mask_type) == (("a", "b,c"), "2:4")


def test_overriding_an_alias_leaves_its_anchor_alone():
    text = "a: &a 1\nb: *a\n" + group(rate("*a"), rate("eval(b)", 1))
    assert [m.learning_rate for m in load(text, "b=2").ordered] == [1, 2]
    assert [m.learning_rate for m in load(text, "a=3").ordered] == [3, 3]


def test_merges_follow_an_override():
    text = "base: &base {learning_rate: 1}\nmodifiers:\n- !SetLearningRateModifier {<<: *base}\n"
    assert load(text, {"base": {"learning_rate": 2}}).ordered[0].learning_rate == 2


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("epoch=3", "did you mean 'epochs'"),
        ({"pruning_modifiers": []}, "no variable 'pruning_modifiers'"),
        ("epochs", "name=value"),
        ("sparsity=0,9", "not a comma"),
        ('{"epochs": 3', "not valid YAML"),
        ([1], "must be a dict"),
    ],
)
def test_bad_overrides_are_refused(overrides, cause):
    error = refusal(CLEAN, overrides)
    assert error.field == "recipe_variables"
    assert cause in str(error)


def test_metadata_is_free_and_the_argument_replaces_it():
    text = "__metadata__: {note: eval(nothing)}\n" + CLEAN
    assert load(text).metadata == {"note": "eval(nothing)"}
    recipe = load(text, metadata={"data": Path("a"), "size": (np.int64(3), 4)})
    assert load(dump(recipe)).metadata == recipe.metadata
    assert recipe.metadata.pop("framework_metadata")["torch_version"] == torch.__version__
    assert recipe.metadata == {"data": "a", "size": [3, 4]}


def test_steps_per_epoch_comes_from_its_variable_and_survives_printing():
    assert load(CLEAN).steps_per_epoch is None
    assert load(dump(load(f"steps_per_epoch: eval(epochs / 4)\n{CLEAN}"))).steps_per_epoch == 2.5
    assert load(stage("a", span(0, 1), header="steps_per_epoch: 3\n")).steps_per_epoch == 3
    with pytest.warns(UserWarning, match="not a positive number"):
        assert load(f"steps_per_epoch: auto\n{CLEAN}").steps_per_epoch is None
