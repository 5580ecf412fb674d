"""Any text gives a manager or a RecipeError, and printing and reloading changes nothing."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recipemgr import RecipeError, ScheduledModifierManager
from recipemgr.modifiers.base import REGISTRY
from recipemgr.recipe import bundled_names, compose, dump, load, read, rescale
from tests.modifiers.contract.examples import EXAMPLES, example
from tests.recipe.samples import CLEAN
from tests.recipe.strategies import RECIPES
from tests.toys import entry

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TEXTS = [CLEAN, f"---\n{CLEAN}---\n", *(read(name).text for name in bundled_names())]
PIECES = st.sampled_from(
    [
        *"\n\t :-[]{}&*!|>'\"%#,?.\\\0\x85\u2028\ufeff",
        *("\n---\n", "\n...\n", "```", "<<: ", "!!binary ", "!!set ", "&a ", "*a", "\n  ", "- "),
        *("eval(", "eval(1/0)", "eval(epochs)", ".nan", ".inf", "-1", "1e999", "null", "true"),
        *("modifiers:", "x_stage:\n", "__metadata__: ", "steps_per_epoch: ", "re:(", "[]", "{}"),
    ]
)
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | PIECES,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text() | PIECES, inner, max_size=3)
    ),
    max_leaves=6,
)
ODD_VALUES = [
    *(None, True, -1, 0, 0.5, 1, 3, 1e9, 1e308, 10**30, "", "x", "0.5", "2:4", "auto", "re:("),
    *([], [[]], [None], [1], [1, 2], ["x"], [["x"]], [{}], {}, {"x": 1}, {"0.5": "x"}, {"0.5": {}}),
]


def assert_reloads(recipe):
    printed = dump(recipe)
    again = load(printed)
    assert (again.stages, again.steps_per_epoch) == (recipe.stages, recipe.steps_per_epoch)
    assert dump(again) == printed


def assert_reloads_or_is_refused(source):
    try:
        recipe = load(source)
    except RecipeError as error:
        assert str(error).replace("\n", "").isprintable()
    else:
        assert_reloads(recipe)


@settings(max_examples=300)
@given(st.sampled_from(TEXTS), st.randoms(), st.lists(PIECES | st.text(max_size=3), max_size=3))
def test_a_damaged_recipe(text, random, pieces):
    tokens = re.findall(r"\w+|\s+|.", text)
    for piece in pieces:
        place = random.randrange(len(tokens))
        tokens[place : place + random.randrange(3)] = [piece]
    assert_reloads_or_is_refused("".join(tokens) + "\n")


@settings(max_examples=300)
@given(st.text() | st.lists(PIECES).map("".join))
def test_any_text(text):
    assert_reloads_or_is_refused(text)
    assert_reloads_or_is_refused(f"{text}\n{CLEAN}")


@given(st.binary(), st.sampled_from([".yaml", ".md"]))
def test_any_bytes(tmp_path, content, suffix):
    path = tmp_path / f"recipe{suffix}"
    path.write_bytes(content)
    assert_reloads_or_is_refused(path)


@pytest.mark.parametrize("tag", sorted(EXAMPLES))
def test_any_value_in_any_field(tag):
    for field in REGISTRY[tag].model_fields:
        for value in ODD_VALUES:
            assert_reloads_or_is_refused(entry(tag, **EXAMPLES[tag] | {field: value}))


@given(RECIPES, RECIPES, st.integers(1, 50))
def test_printing_changes_nothing(first, second, epochs):
    composed = compose(load(first), load(second))
    for recipe in (load(first), composed, rescale(composed, epochs)):
        assert_reloads(recipe)
    assert rescale(composed, epochs).max_epochs == epochs


@settings(max_examples=150)
@given(st.dictionaries(st.text() | PIECES, PLAIN, max_size=3))
def test_metadata_survives_printing(metadata):
    manager = ScheduledModifierManager(list(load(CLEAN).ordered), metadata)
    assert ScheduledModifierManager.from_yaml(str(manager)).metadata == metadata


@pytest.mark.parametrize("tag", sorted(EXAMPLES))
def test_every_tag_rescales_there_and_back(tag):
    recipe = load(example(tag) + entry("EpochRangeModifier", start_epoch=0, end_epoch=4))
    longer = rescale(recipe, 8)
    for before, after in zip(recipe.ordered, longer.ordered, strict=True):
        for field, value in before:
            if "epoch" in field or field == "update_frequency":
                assert getattr(after, field) == (value if value in (None, -1) else 2 * value)
    if "ExponentialLR" not in example(tag):
        assert rescale(longer, 4).ordered == recipe.ordered
