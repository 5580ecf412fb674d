"""Sorting a recipe's keys into groups, stages, variables and metadata."""

from __future__ import annotations

from dataclasses import dataclass, field

from recipemgr.errors import nearest
from recipemgr.modifiers.base import REGISTRY
from recipemgr.recipe.model import METADATA
from recipemgr.recipe.parse.faults import Faults
from recipemgr.recipe.parse.yaml_tree import BROKEN, Node, Pairs, entries

GROUP = "modifiers"


@dataclass
class Section:
    """The root of a recipe, or one of its stages."""

    modifiers: list[Node] = field(default_factory=list)
    variables: dict[str, Node] = field(default_factory=dict)
    metadata: Node | None = None
    stages: dict[str, Section] = field(default_factory=dict)


def split_sections(root: Node, faults: Faults) -> Section:
    """Sort a recipe's tree into its modifiers, variables, metadata and stages."""
    if root.tag or type(root.value) is list:
        return Section(_group(root, GROUP, faults))
    if root.value is None:
        faults.stop("the recipe is empty: it has no modifiers", 1)
    if type(root.value) is not Pairs:
        faults.stop("this is plain text, not a recipe: it has no modifiers", root.line)
    return _section(entries(root, faults), faults, is_root=True)


def _section(keys: dict[object, tuple[Node, Node]], faults: Faults, is_root: bool) -> Section:
    section, groups = Section(), {}
    for key, (key_node, node) in keys.items():
        name = str(key)
        if name == METADATA:
            section.metadata = node
        elif is_root and (stage := _as_stage(node, faults)):
            if name in section.stages:
                faults.add("two stages have this name", key_node.line, name)
            section.stages[name] = _section(stage, faults, is_root=False)
        elif GROUP in name:
            groups[name] = key_node.line
            section.modifiers += _group(node, name, faults)
        elif tag := _written_without_tag(node):
            problem = f"{tag} is outside any group: modifiers belong under a key with {GROUP!r}"
            faults.add(problem, key_node.line, name)
        else:
            section.variables[name] = node
    for name, line in groups.items() if section.stages else ():
        stage_name = next(iter(section.stages))
        problem = f"a group at the root cannot be mixed with stages such as {stage_name!r}"
        faults.add(f"{problem}; move it into a stage", line, name)
    return section


def _written_without_tag(node: Node) -> str | None:
    """Find a modifier that is a key of this mapping, or of one in it, as in a misspelt group."""
    value = node.target.value
    if type(value) is not Pairs or node.target.tag:
        return None
    names = (key.target.value for key, _ in value)
    own = (name for name in names if isinstance(name, str) and name in REGISTRY)
    inner = (_written_without_tag(part) for _, part in value)
    return next(own, None) or next(filter(None, inner), None)


def _as_stage(node: Node, faults: Faults) -> dict[object, tuple[Node, Node]] | None:
    if type(node.target.value) is not Pairs or node.target.tag:
        return None
    # A mapping that is no stage is read again as a variable, which reports its faults.
    names = entries(node, Faults(faults.file, quiet=True))
    return entries(node, faults) if any(GROUP in str(name) for name in names) else None


def _group(node: Node, name: str, faults: Faults) -> list[Node]:
    """Its modifiers. One that is written as ``Name: fields`` gets that name as a tag with no !."""
    value = node.target.value
    if node.target.tag:
        return [node]
    if type(value) is list:
        for item in value:
            if not item.target.tag and item.target.value is not BROKEN:
                _untagged(item, name, faults)
        return [item for item in value if item.target.tag]
    if type(value) is Pairs and _first_word(node).endswith("Modifier"):
        pairs = entries(node, faults).items()
        return [Node(own.target.value, key.line, str(tag)) for tag, (key, own) in pairs]
    if value is not None and value is not BROKEN:
        problem = f"a key that contains {GROUP!r} must hold a list of them, each opened by '- !Tag'"
        faults.add(problem, node.line, name)
    return []


def _untagged(item: Node, group: str, faults: Faults) -> None:
    word = _first_word(item)
    guess = nearest(word, REGISTRY) if "modifier" in word.lower() else None
    entry = f"the entry {word!r:.60}" if word else "this entry"
    problem = f"{entry} is untagged; a modifier opens with its tag, as in '- !GMPruningModifier'"
    faults.add(problem, item.line, group, guess and f"!{guess}")


def _first_word(node: Node) -> str:
    value = node.target.value
    first = value[0][0].target.value if type(value) is Pairs and value else value
    return first if isinstance(first, str) else ""
