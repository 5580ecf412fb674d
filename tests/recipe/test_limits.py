"""A small recipe cannot hang a run or fill its memory: each way to try meets a stated limit."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from recipemgr import RecipeError, ScheduledModifierManager
from recipemgr.recipe import load
from recipemgr.recipe.parse import limits
from recipemgr.utils.regexes import matcher
from tests.recipe.hostile import HOSTILE
from tests.recipe.samples import prune, refusal, span


@pytest.mark.parametrize("name", HOSTILE)
def test_the_limit_is_named(name):
    make, limit = HOSTILE[name]
    message = str(refusal(make()))
    assert limit in message
    assert len(message) < 100_000


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.yaml").open("wb") as file:
        file.truncate(100 * limits.MAX_BYTES)
    assert "limit on its size" in str(refusal(tmp_path / "huge.yaml"))


def test_an_override_counts_wherever_it_is_used():
    text = f"a: &a 1\nb: [{'*a, ' * 1000}]\nmodifiers:\n{span(0, 1)}"
    assert "too large" in str(refusal(text, {"a": list(range(1000))}))
    endless = []
    endless.append(endless)
    assert "nest" in str(refusal(text, {"a": endless}))


def test_a_thousand_modifiers_are_well_within_the_limits():
    text = "".join(prune(0, 2, params=f"layer{i}.weight") for i in range(1000))
    assert len(load(text).ordered) == 1000


@pytest.mark.parametrize(
    "pattern", ["(a+)+b", "(a|aa)*b", "(.*)*x", ".*" * 30 + "x", "a?" * 60 + "b"]
)
def test_a_catastrophic_pattern_finishes(pattern):
    model = nn.ModuleDict({"a" * 60: nn.Linear(2, 2)})
    manager = ScheduledModifierManager.from_yaml(prune(0, 1, params=f"'re:{pattern}'"))
    with pytest.raises(RecipeError, match=r"line 1: .*(matches no parameter|too long to match)"):
        manager.apply(model)


_ATOMS = st.sampled_from(["a", "b", ".", r"\.", r"\d", r"\w", "[ab]", "[^.]", r"[\w.]", "$"])
_PATTERNS = st.recursive(
    _ATOMS,
    lambda inner: (
        st.builds("{}{}".format, inner, inner)
        | st.builds("({}|{})".format, inner, inner)
        | st.builds("({}){}".format, inner, st.sampled_from(["*", "+", "?", "*?", "{,2}"]))
    ),
    max_leaves=5,
)


@settings(max_examples=100)
@given(_PATTERNS, st.lists(st.text("ab1.", max_size=6), min_size=10))
def test_a_pattern_matches_as_in_python(pattern, names):
    for written in (pattern, f"(x+)*{pattern}"):
        test = matcher(written)
        assert [bool(test(n)) for n in names] == [bool(re.match(written, n)) for n in names]


def test_real_patterns_with_lookaheads_are_allowed():
    test = matcher(r"(?!.*head)(?!.*norm).*layer.*attn.*(query|key).*weight")
    assert test("bert.layer.3.attn.key.weight")
    assert not test("head.layer.3.attn.key.weight")


def test_a_pattern_with_many_wildcards_is_allowed():
    test = matcher(r"(?!.*norm).*\..*\..*\..*\.weight")
    assert test("bert.encoder.layer.3.attention.key.weight")
    assert not test("bert.encoder.layer.3.attention.norm.weight")
