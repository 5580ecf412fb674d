"""Groups, stages and YAML's own features, and the faults of each."""

import warnings

import pytest

from recipemgr import RecipeError
from recipemgr.recipe import Recipe, load
from tests.recipe.samples import CLEAN, group, prune, rate, refusal, span, stage


def test_a_bare_list_and_any_groups_come_to_the_same():
    grouped = f"a_modifiers:\n{span(0, 2)}empty_modifiers:\nmodifiers_for_x:\n{rate(0.1)}"
    assert load(span(0, 2) + rate(0.1)) == load(grouped) == load(group(span(0, 2), rate(0.1)))


def test_a_stage_may_have_any_name():
    recipe = load(stage("all_modifiers", span(0, 1)) + stage(2, span(1, 2)))
    assert recipe.staged
    assert list(recipe.stages) == ["all_modifiers", "2"]


def test_scalars_mean_what_people_mean():
    text = "__metadata__: {a: 1e-3, b: 2:4, c: 010, d: 2024-01-02, e: 1_000, f: !!str 5, g: no}\n"
    assert load(text + CLEAN).metadata == {
        "a": 0.001,
        "b": "2:4",
        "c": 10,
        "d": "2024-01-02",
        "e": 1000,
        "f": "5",
        "g": False,
    }
    pruner = load(
        prune(0, 0, mask_type="2:4", init_sparsity=0, final_sparsity=0.5, leave_enabled=0)
    )
    assert (pruner.ordered[0].mask_type, pruner.ordered[0].leave_enabled) == ("2:4", False)


def test_own_keys_beat_merged_ones_and_earlier_merges_beat_later():
    text = (
        "a: &a {learning_rate: 0.1, start_epoch: 1}\nb: &b {learning_rate: 0.2, param_groups: 1}\n"
        "modifiers:\n- !SetLearningRateModifier {start_epoch: 2, <<: [*a, *b]}\n"
    )
    assert load(text) == load(rate(0.1, 2, param_groups=[1]))


def test_the_last_of_a_repeated_key_wins_and_warns_only_if_it_differs():
    with pytest.warns(UserWarning, match="line 18: epochs: repeats the key of line 2") as caught:
        assert load(f"{CLEAN}epochs: 20\n", {"sparsity": 0.5}).max_epochs == 20
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        load(f"{CLEAN}epochs: 10.0\nx: {{a: [1]}}\nx: {{a: [1]}}\n")


def test_log_types_and_version_are_accepted():
    assert load("version: [x]\n" + group(rate(0.1, log_types="__ALL__"))) == load(rate(0.1))


@pytest.mark.parametrize(
    ("text", "line", "culprit", "suggestion"),
    [
        (CLEAN.replace("GMPruning", "GMPrunning"), 11, "GMPrunning", "GMPruningModifier"),
        (CLEAN.replace("update_freq", "updat_freq"), 17, "updat_frequency", "update_frequency"),
        (CLEAN.replace("    params: [fc.weight]\n", ""), 11, "params", None),
        (CLEAN.replace("0.05", "5"), 13, "init_sparsity", None),
        (CLEAN.replace("*sparsity", "*sparsty"), 14, "*sparsty", "sparsity"),
        (
            CLEAN.replace("g_modifiers", "g_modifers", 1),
            6,
            "training_modifers",
            "training_modifiers",
        ),
        (
            CLEAN.replace("!GMPruningModifier", "GMPruningModifier:"),
            11,
            "untagged",
            "!GMPruningModifier",
        ),
        (CLEAN.replace("GMPruning", "LayerThinning"), 11, "shrink", None),
        (CLEAN.replace("GMPruning", "Powerpropagation"), 11, "PowerpropagationModifier", None),
        (stage("a", span(0, 1)) + group(span(0, 1)), 4, "mixed with stages", None),
        (stage("a", span(0, 1)) + f"b:\n  modifers:\n  {span(1, 2)}", 6, "b.modifers", "modifiers"),
        ("x_stage:\n  x_modifiers:\n    GPTQModifier: {a: 1}\n", 3, "no such field", None),
        ("modifiers: 3\n", 1, "must hold a list", None),
        ("modifiers: []\n", 1, "no modifiers", None),
        ("epochs: 3\n", 1, "no modifiers", None),
        ("- !EpochRangeModifier 0 to 3\n", 1, "followed by its fields", None),
        (f"__metadata__: 3\n{CLEAN}", 1, "__metadata__", None),
        (f"[a]: 3\n{CLEAN}", 1, "a key must be", None),
        (f"<<: 3\n{CLEAN}", 1, "merged", None),
        (f"a: &a [*a]\n{CLEAN}", 1, "*a", None),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_fault_names_its_line_and_culprit(text, line, culprit, suggestion):
    (fault,) = refusal(text).faults
    assert (fault.line, fault.suggestion) == (line, suggestion)
    assert culprit in str(fault)


def test_all_faults_come_at_once_and_none_twice(tmp_path):
    path = tmp_path / "faulty.yaml"
    path.write_text(
        "epochs: 4\nlast: eval(epoch + 1)\n"
        + group(span(0, "eval(last)"), "- !Nonsense {}\n", rate("*lr"))
        + prune(3, 1, final_sparsity=90, inter_func="cubik", leave_enabeld=True)
    )
    faults = refusal(path).faults
    assert {fault.file for fault in faults} == {str(path)}
    assert {(fault.line, fault.field, fault.suggestion) for fault in faults} == {
        (2, "last", "epochs"),
        (5, None, None),
        (6, None, None),
        (7, "final_sparsity", None),
        (7, "inter_func", "cubic"),
        (7, "leave_enabeld", "leave_enabled"),
        (7, "end_epoch", None),
    }
    assert len(faults) == 7


@pytest.mark.parametrize("place", ["x: {}", "__metadata__: {{x: {}}}", "more_modifiers: [{}]"])
def test_python_tags_never_run(place, tmp_path):
    made = tmp_path / "made"
    call = f"!!python/object/apply:os.mkdir ['{made}']"
    assert "!!python/object/apply:os.mkdir" in str(refusal(f"{place.format(call)}\n{CLEAN}"))
    assert not made.exists()


def test_added_modifiers_go_to_the_end():
    extra = load(rate(0.1)).ordered
    assert load(span(0, 1), add_modifiers=extra) == load(span(0, 1) + rate(0.1))
    staged = load(stage("a", span(0, 1)) + stage("b", span(1, 2)), add_modifiers=extra)
    assert staged.stages["b"][-1] is extra[0]


@pytest.mark.parametrize("given", [[], {}, "recipe.yaml", [3], {"a": None}, {1: []}, None])
def test_a_recipe_is_built_only_of_modifiers(given):
    with pytest.raises(RecipeError):
        Recipe.of(given)


UNTAGGED = "one_shot:\n  obcq_modifiers:\n    SparseGPTModifier:\n      sparsity: 0.5\n"


@pytest.mark.parametrize(
    "text",
    [
        group(prune(0, 1)) + group(rate(0.1)),
        group(rate(0.1)) * 2,
        group(prune(0, 1)) + "modifiers:\n",
        stage("one", prune(0, 1)) + stage("one", rate(0.1)),
        stage("one", rate(0.1), header=group(prune(0, 1))),
        UNTAGGED * 2,
        UNTAGGED + "    SparseGPTModifier:\n      sparsity: 0.7\n",
    ],
)
def test_a_repeated_key_that_would_lose_modifiers_is_refused(text):
    assert "whose modifiers would be lost" in str(refusal(text))


def test_a_repeated_group_of_quantized_layers_is_refused():
    groups = ", ".join(f"group_0: {{targets: [{name}], weights: {{num_bits: 4}}}}" for name in "ab")
    text = f"modifiers:\n  GPTQModifier: {{config_groups: {{{groups}}}}}\n"
    assert "whose group would be lost" in str(refusal(text))


@pytest.mark.parametrize("lost", ["{GPTQModifier: {}}", "{a_modifier: {GPTQModifier: {}}}"])
def test_untagged_modifiers_under_a_misspelt_key_are_refused(lost):
    text = f"quant_modifier: {lost}\nmodifiers:\n  SparseGPTModifier: {{sparsity: 0.5}}\n"
    assert "GPTQModifier is outside any group" in str(refusal(text))


@pytest.mark.parametrize("keys", [("0.5", "0.5"), ("eval(s)", "eval(s)"), ("eval(s)", "0.5")])
def test_the_parameters_under_a_repeated_sparsity_are_joined(keys):
    def with_map(entries):
        return load("s: 0.5\n" + group(prune(0, 1, params="[]", final_sparsity=f"{{{entries}}}")))

    assert with_map(f"{keys[0]}: [a], {keys[1]}: [b]").ordered == with_map("0.5: [a, b]").ordered


@pytest.mark.parametrize("name", ["recipe.yaml", "recipe.md"])
def test_an_untagged_recipe_may_be_pasted_with_its_fence(name, saved):
    assert load(saved(f"```yaml\n{UNTAGGED}```\n", name)) == load(UNTAGGED)
