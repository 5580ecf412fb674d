"""Reading a recipe, from its source to validated modifiers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from recipemgr.errors import RecipeError, nearest, raise_together
from recipemgr.modifiers.base import Modifier
from recipemgr.recipe.model import METADATA, Recipe, as_metadata, as_modifiers
from recipemgr.recipe.overrides import parse_overrides, with_versions
from recipemgr.recipe.parse.faults import Faults
from recipemgr.recipe.parse.limits import MAX_MODIFIERS
from recipemgr.recipe.parse.markdown import yaml_in
from recipemgr.recipe.parse.sections import Section, split_sections
from recipemgr.recipe.parse.source import read
from recipemgr.recipe.parse.variables import Scope, number_in
from recipemgr.recipe.parse.yaml_tree import BROKEN, Node, check_spaces, node_of, parse
from recipemgr.recipe.specs import build
from recipemgr.utils.files import StrPath

STEPS_PER_EPOCH = "steps_per_epoch"

Variables = Mapping[str, Any] | str | None


def load(
    source: StrPath,
    variables: Variables = None,
    metadata: Mapping[str, Any] | None = None,
    add_modifiers: Iterable[Modifier] | None = None,
) -> Recipe:
    """Read a path, a bundled recipe's name or the text itself, raising all faults together.

    ``variables`` replaces the recipe's variables and ``metadata`` its metadata.
    ``add_modifiers`` are appended, to the last stage if there are stages.
    """
    added = () if add_modifiers is None else as_modifiers(add_modifiers, "add_modifiers")
    recipe, faults = _read(source, variables, added)
    raise_together(faults)
    kept = recipe.metadata if metadata is None else with_versions(as_metadata(metadata))
    return Recipe.of(recipe.stages, kept, recipe.steps_per_epoch)


def salvage(
    source: StrPath, variables: Variables = None
) -> tuple[Recipe | None, list[RecipeError]]:
    """Load what can be loaded: the valid modifiers, if any, and the faults of the rest."""
    try:
        recipe, faults = _read(source, variables, ())
    except RecipeError as error:
        return None, error.faults
    return recipe if recipe.ordered else None, faults


def _read(
    source: StrPath, variables: Variables, added: tuple[Modifier, ...]
) -> tuple[Recipe, list[RecipeError]]:
    text, file = read(source)
    faults = Faults(file)
    text = yaml_in(text, faults)
    tree = parse(text, faults)
    root = _apply_overrides(tree, parse_overrides(variables), faults)
    count = sum(len(section.modifiers) for section in (root, *root.stages.values()))
    if count > MAX_MODIFIERS:
        faults.stop(f"the recipe has {count:,} modifiers; the limit is {MAX_MODIFIERS:,}")

    scope = Scope(faults)
    scope.define(root.variables)
    stages: dict[str | None, tuple[Modifier, ...]] = {None: _modifiers(root, scope, faults)}
    metadata = _metadata(root, scope, faults)
    steps = _steps_per_epoch(root, scope, faults)
    if root.stages:
        del stages[None]
    for name, stage in root.stages.items():
        inner = Scope(faults, scope)
        inner.define(stage.variables)
        stages[name] = _modifiers(stage, inner, faults)
        steps = _steps_per_epoch(stage, inner, faults, steps)
        if own := _metadata(stage, inner, faults):
            if name in metadata:
                faults.add(f"the root's metadata already has a key {name!r}", field=METADATA)
            metadata[name] = own
    stages[next(reversed(stages))] += added

    if faults.found or not count:
        check_spaces(text, faults)
    if not faults.found and not any(stages.values()):
        faults.add("the recipe has no modifiers; list them under 'modifiers:'", tree.line)
    return Recipe(stages, metadata, steps), faults.found


def _apply_overrides(tree: Node, overrides: dict[str, Any], faults: Faults) -> Section:
    """Apply overrides to the variables' own nodes, so that their aliases get them too."""
    if overrides:
        root = split_sections(tree, Faults(faults.file, quiet=True))
        sections = (root, *root.stages.values())
        for name, value in overrides.items():
            nodes = [section.variables[name] for section in sections if name in section.variables]
            for node in nodes:
                node.value = node_of(value, node.line).value
            if not nodes:
                guess = nearest(name, (known for s in sections for known in s.variables))
                problem = f"the recipe defines no variable {name!r}"
                faults.add(problem, field="recipe_variables", suggestion=guess)
    return split_sections(tree, faults)


def _modifiers(section: Section, scope: Scope, faults: Faults) -> tuple[Modifier, ...]:
    built = (build(node, scope, faults) for node in section.modifiers)
    return tuple(modifier for modifier in built if modifier is not None)


def _metadata(section: Section, scope: Scope, faults: Faults) -> dict[str, Any]:
    if section.metadata is None:
        return {}
    metadata = scope.value(section.metadata, METADATA, literal=True)
    if isinstance(metadata, dict):
        return metadata
    if metadata is not None and metadata is not BROKEN:
        faults.add(f"must be a mapping, not {metadata!r:.60}", section.metadata.line, METADATA)
    return {}


def _steps_per_epoch(
    section: Section, scope: Scope, faults: Faults, earlier: float | None = None
) -> float | None:
    """A run has one clock, so the first usable value holds for all stages."""
    node = section.variables.get(STEPS_PER_EPOCH)
    if node is None or scope[STEPS_PER_EPOCH] is None or scope[STEPS_PER_EPOCH] is BROKEN:
        return earlier
    try:
        steps = number_in(scope[STEPS_PER_EPOCH], "it")
    except RecipeError:
        steps = 0
    if steps <= 0:
        faults.warn(
            "is not a positive number, so the clock cannot use it", node.line, STEPS_PER_EPOCH
        )
        return earlier
    if earlier not in (None, steps):
        faults.warn(f"a run has one clock, which keeps {earlier:g}", node.line, STEPS_PER_EPOCH)
    return earlier or steps
