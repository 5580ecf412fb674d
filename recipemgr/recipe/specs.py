"""From one tagged mapping to a validated modifier that knows where it was written."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from recipemgr.errors import RecipeError, nearest
from recipemgr.modifiers.base import REFUSED, REGISTRY, Modifier, Origin
from recipemgr.recipe import untagged
from recipemgr.recipe.parse.faults import MAX_FAULTS, Faults
from recipemgr.recipe.parse.variables import Scope
from recipemgr.recipe.parse.yaml_tree import BROKEN, Node, Pairs, entries


def build(node: Node, scope: Scope, faults: Faults) -> Modifier | None:
    """Build the modifier, or add its faults to ``faults`` and return None."""
    spec = _spec(node, faults)
    value, is_tagged = node.target.value, (node.target.tag or "").startswith("!")
    if type(value) is not Pairs and value is not None:
        faults.add(f"{node.target.tag} must be followed by its fields, as 'name: value'", node.line)
        return None
    fields: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for name, (key, item) in entries(node, faults).items() if value else ():
        if type(name) is int and item.value is None:
            problem = f"a stray {name} follows a comma; decimals take a point, as in 0.{name}"
            faults.add(problem, key.line, next(reversed(fields), None))
        else:
            own = str(name) if is_tagged or not spec else untagged.field_name(spec.__name__, name)
            if own in fields:
                faults.add(f"is another name of {own}, which is given too", key.line, str(name))
            fields[str(own)] = scope.value(item, str(name))
            lines.update(_lines(str(own), key, item))
    if spec is None:
        return None
    unknown = [name for name in fields if name not in spec.model_fields]
    for name in unknown[MAX_FAULTS + 1 :]:  # these would be looked up, but never reported
        del fields[name]
    origin = Origin(faults.file, node.line, lines)
    try:
        modifier = spec(**(fields if is_tagged else untagged.translated(spec.__name__, fields)))
    except RecipeError as error:
        for found in _root_causes(error, spec, fields):
            for fault in origin.locate(found):
                faults.add(fault.problem, fault.line, fault.field, fault.suggestion)
        return None
    modifier._origin = origin
    return None if any(value is BROKEN for value in fields.values()) else modifier


def _spec(node: Node, faults: Faults) -> type[Modifier] | None:
    tag = node.target.tag or ""
    name = untagged.TAGS.get(tag, tag).removeprefix("!")
    if name in REGISTRY:
        return REGISTRY[name]
    if name in REFUSED:
        faults.add(f"{name} is not supported: {REFUSED[name]}", node.line)
    else:
        faults.add(f"unknown tag {tag}", node.line, suggestion=nearest(name, REGISTRY))
    return None


def _lines(path: str, key: Node, item: Node) -> Iterator[tuple[str, int]]:
    """The line of a field, and of the fields inside it."""
    if key.line is not None:
        yield path, key.line
    if type(item.value) is Pairs:
        for inner, value in item.value:
            if isinstance(inner.value, (str, int, float)):
                yield from _lines(f"{path}.{inner.value}", inner, value)


def _root_causes(
    error: RecipeError, spec: type[Modifier], fields: dict[str, Any]
) -> list[RecipeError]:
    """Drop faults that only follow from another, and add any fault of the epochs."""
    faults = error.faults
    misspelt = {fault.suggestion for fault in faults} - set(fields) - {None}
    faults = [
        fault
        for fault in faults
        if fault.field not in misspelt
        and fields.get((fault.field or "").partition(".")[0]) is not BROKEN
    ]
    # Checks across fields wait until every field is valid, but the epochs need not.
    span = {name: fields.get(name) for name in ("start_epoch", "end_epoch")}
    is_span = all(type(epoch) in (int, float) for epoch in span.values()) and not spec.ignores_end
    if is_span and not any(fault.field in span for fault in faults):
        try:
            Modifier(**span)
        except RecipeError as hidden:
            faults += hidden.faults
    return faults
