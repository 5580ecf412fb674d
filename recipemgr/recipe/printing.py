"""A recipe as YAML that loads again to the same recipe."""

from __future__ import annotations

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
    in_line = all(isinstance(item, (int, float)) for item in items)
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=in_line)


_Dumper.add_multi_representer(Modifier, _represent_modifier)
_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(list, _represent_sequence)
_Dumper.add_representer(tuple, _represent_sequence)
