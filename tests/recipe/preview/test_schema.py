"""The schema accepts what loads, as an editor sees it, and catches slips."""

import runpy
from pathlib import Path

import jsonschema
import pytest
import yaml

from recipemgr import ScheduledModifierManager
from recipemgr.recipe import bundled_names, read
from recipemgr.recipe.preview.schema import recipe_schema, spec_schemas
from tests.modifiers.contract.examples import EXAMPLES, example
from tests.recipe.samples import CLEAN, prune, rate, span, stage

ROOT = Path(__file__).parents[3]
VALIDATOR = jsonschema.Draft7Validator(recipe_schema())


class Untagged(yaml.SafeLoader):
    pass


Untagged.add_multi_constructor(
    "!", lambda loader, _, node: loader.construct_mapping(node, deep=True)
)


def is_valid(text):
    return VALIDATOR.is_valid(yaml.load(text, Untagged))


def test_the_command_prints_a_schema_and_the_tags(cli):
    printed = cli("schema").data
    jsonschema.Draft7Validator.check_schema(printed)
    assert printed["$defs"].keys() >= EXAMPLES.keys()
    assert "!GMPruningModifier mapping" in cli("schema", "--tags").data


@pytest.mark.parametrize(
    "text",
    [
        *(read(name).text for name in bundled_names()),
        *map(example, EXAMPLES),
        stage("a", span(0, 1), header="x: 1\n") + stage("all_modifiers", rate("1e-3")),
        prune(0, 1, params="[]", final_sparsity="{0.5: [a, eval(b)]}", mask_type="[1, 4]"),
        prune(0, 1, leave_enabled=0, log_types="__ALL__"),
    ],
    ids=lambda text: text[:25],
)
def test_a_sound_recipe_is_valid(text):
    assert is_valid(text)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("update_frequency", "update_frequncy"),
        CLEAN.replace("    start_epoch: 1\n", ""),
        CLEAN.replace("0.9", "90"),
        CLEAN.replace("0.9", "0,9"),
        prune(0, 1, inter_func="cubik"),
        stage("a", rate(-1)),
        "modifiers: 3",
        "text",
    ],
    ids=lambda text: text[-25:],
)
def test_a_slip_is_not(text):
    assert not is_valid(text)


def test_every_field_says_what_it_means():
    fields = (
        (tag, *item) for tag, spec in spec_schemas().items() for item in spec["properties"].items()
    )
    assert not [
        (t, name) for t, name, rule in fields if t in EXAMPLES and "description" not in rule
    ]


@pytest.mark.parametrize("tag", EXAMPLES)
def test_an_open_end_is_described_only_where_it_loads(tag):
    meaning = spec_schemas()[tag]["properties"]["end_epoch"]["description"]
    if "-1 is never" in meaning:
        ScheduledModifierManager.from_yaml(example(tag, end_epoch=-1))


def test_the_reference_of_modifiers_is_current():
    script = runpy.run_path(ROOT / "docs" / "write_modifiers.py")
    current = script["PAGE"].read_text(encoding="utf-8") == script["page"]()
    assert current, "run: python docs/write_modifiers.py"
