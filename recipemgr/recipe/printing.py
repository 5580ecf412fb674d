"""A recipe as YAML that loads again to the same recipe."""

from __future__ import annotations

import io
import re
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import yaml

from recipemgr.modifiers.base import Modifier
from recipemgr.recipe.loading import STEPS_PER_EPOCH
from recipemgr.recipe.model import METADATA, Recipe
from recipemgr.recipe.parse.sections import GROUP
from recipemgr.recipe.parse.yaml_tree import scalar

if TYPE_CHECKING:
    _SafeDumper = yaml.SafeDumper
else:
    _SafeDumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)

FORMAT_VERSION = "1.1.0"


def dump(recipe: Recipe, include_metadata: bool = True) -> str:
    shared, by_stage = recipe.metadata_by_stage() if include_metadata else ({}, {})
    document: dict[str, Any] = {"version": FORMAT_VERSION}
    if shared:
        document[METADATA] = shared
    if recipe.steps_per_epoch is not None:
        document[STEPS_PER_EPOCH] = recipe.steps_per_epoch
    for name, modifiers in recipe.stages.items():
        if name is None:
            document[GROUP] = modifiers
        else:
            own = {METADATA: by_stage[name]} if name in by_stage else {}
            document[name] = {**own, f"{name}_{GROUP}": modifiers}
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)


def dump_with_comments(recipe: Recipe, heading: str, comments: Sequence[str]) -> str:
    """Print a recipe under a heading, with a comment above each modifier, in the file's order."""
    remaining = iter(comments)
    body = re.sub(
        r"(?m)^( *)(?=- !)", lambda m: comment(next(remaining), m[1]) + m[1], dump(recipe)
    )
    return f"{comment(heading)}\n{body}"


def comment(text: str, indent: str = "") -> str:
    """Turn text into lines of a YAML comment. Its own line breaks are kept."""
    lines = (line for part in text.splitlines() for line in textwrap.wrap(part, 96))
    return "".join(f"{indent}# {line}\n" for line in lines)


def in_line(value: list[Any] | dict[Any, Any], indent: int) -> str:
    """Print a list or a mapping in brackets, wrapped onto lines of the given ``indent``."""
    node: Any = _Dumper(io.StringIO(), sort_keys=False).represent_data(value)
    node.flow_style = True
    text: str = yaml.serialize(node, Dumper=_Dumper, allow_unicode=True, width=70)
    return text.rstrip().replace("\n  ", "\n" + " " * indent)


class _Dumper(_SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_modifier(dumper: _Dumper, modifier: Modifier) -> yaml.Node:
    return dumper.represent_mapping(f"!{modifier.tag}", modifier.written())


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    # Each string keeps to one line, where nothing in it can pass for Markdown or a tag.
    style = '"' if not text.isprintable() else "'" if scalar(text) != text else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


def _represent_sequence(dumper: _Dumper, items: list[Any] | tuple[Any, ...]) -> yaml.Node:
    are_numbers = all(isinstance(item, (int, float)) for item in items)
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=are_numbers)


_Dumper.add_multi_representer(Modifier, _represent_modifier)
_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(list, _represent_sequence)
_Dumper.add_representer(tuple, _represent_sequence)
