"""The recipe format as a JSON Schema, made from the specs."""

from __future__ import annotations

from typing import Any

from pydantic.json_schema import models_json_schema

from recipemgr.modifiers.base import REGISTRY
from recipemgr.recipe.model import METADATA
from recipemgr.recipe.parse.sections import GROUP

Schema = dict[str, Any]

_NOTES = ("description", "default")


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def spec_schemas() -> dict[str, Schema]:
    """By name, each tag's fields and the mappings inside them, as validated."""
    _, combined = models_json_schema([(spec, "validation") for spec in REGISTRY.values()])
    schemas: dict[str, Schema] = combined["$defs"]
    return schemas


def recipe_schema() -> Schema:
    """A schema cannot see YAML's tags, so a modifier is valid if its fields suit any tag."""
    specs = {name: _as_written(schema) for name, schema in spec_schemas().items()}
    for tag in REGISTRY:
        specs[tag]["properties"]["log_types"] = {"description": "Accepted, with no effect."}
    holds_a_group = {"type": "object", "not": {"propertyNames": {"not": {"pattern": GROUP}}}}
    metadata = {"type": ["object", "null"], "description": "Free notes, with no effect."}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "recipemgr recipe",
        "description": "A list of modifiers, or groups or stages of them beside any variables.",
        "anyOf": [
            {"type": "array", "items": _ref("modifier"), "minItems": 1},
            {
                "type": "object",
                "properties": {METADATA: metadata},
                "patternProperties": {GROUP: {"anyOf": [_ref("group"), _ref("stage")]}},
                "additionalProperties": {"if": holds_a_group, "then": _ref("stage")},
            },
        ],
        "$defs": {
            "stage": {
                **holds_a_group,
                "properties": {METADATA: metadata},
                "patternProperties": {GROUP: _ref("group")},
            },
            "group": {
                "type": ["array", "object", "null"],
                "items": _ref("modifier"),
                "propertyNames": {"pattern": "Modifier$"},  # as SparseML's one-shot recipes have it
            },
            "modifier": {"anyOf": [_ref(tag) for tag in sorted(REGISTRY)]},
            "eval": {"type": "string", "pattern": r"^eval\([\s\S]*\)\s*$"},
            # Quoted, or like 1e-3, which YAML 1.1 takes for a string.
            "numeral": {"type": "string", "pattern": r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"},
            **specs,
        },
    }


def _as_written(spec: Schema) -> Schema:
    fields = {name: _field(rule) for name, rule in spec["properties"].items()}
    return {**spec, "properties": fields}


def _field(rule: Schema) -> Schema:
    notes = {key: rule[key] for key in _NOTES if key in rule}
    forms = _forms(rule)
    return {**notes, "anyOf": [*forms, _ref("eval")]} if all(forms) else notes


def _forms(rule: Schema) -> list[Schema]:
    """The ways in which a recipe may write a value of this kind."""
    if options := rule.get("anyOf") or rule.get("oneOf"):
        return [form for option in options for form in _forms(option)]
    rule = {key: value for key, value in rule.items() if key not in (*_NOTES, "title")}
    match rule:
        case {"type": "number" | "integer"}:
            return [rule, _ref("numeral")]
        case {"type": "boolean"} if "const" not in rule:
            return [rule, {"enum": [0, 1]}]
        case {"prefixItems": [item, *_]}:
            del rule["prefixItems"]
            return [{**rule, "items": _field(item)}]
        case {"items": item}:
            return [{**rule, "items": _field(item)}, *_forms(item)]
        case {"additionalProperties": dict(value)}:
            return [{"type": "object", "additionalProperties": _field(value)}]
    return [rule]
