"""Write modifiers.md from the specs. Run `python docs/write_modifiers.py` after changing one."""

import json
import re
from pathlib import Path

from recipemgr.modifiers.base import REFUSED, REGISTRY
from recipemgr.recipe.preview.schema import spec_schemas

PAGE = Path(__file__).with_name("modifiers.md")

INTRODUCTION = """\
# Modifiers

<!-- Generated from the specs by docs/write_modifiers.py. -->

Every tag, with its fields. [Recipes](recipes.md) explains what they share: the clock, how
parameters are named, and rate curves. Each tag is also a class in
`recipemgr.modifiers`, with its fields as keywords. All accept `log_types`, to no effect.
"""
# By kind: a heading, and where to read on. Tags of any other kind come first.
FAMILIES = {
    None: (
        "Training",
        "To see what `SparsificationLoggingModifier` logs, call "
        "`logging.basicConfig(level=logging.INFO)`.",
    ),
    "pruning": (
        "Pruning",
        "See [methods](methods.md), [shrinking](shrinking.md) and "
        "[pruning without training](without-training.md).",
    ),
    "distillation": ("Distillation", "See [distillation](distillation.md)."),
    "quantization": ("Quantization", "See [quantization](quantization.md)."),
}
# Smoothing changes no format, so it has no kind, but it serves quantization alone.
FILED_UNDER = {"SmoothQuantModifier": ("quantization",)}
NOUNS = {"string": "text", "object": "mapping", "array": "list"}


def type_of(rule):
    if options := rule.get("anyOf") or rule.get("oneOf"):
        return " or ".join(dict.fromkeys(map(type_of, options)))
    if "$ref" in rule:
        name = rule["$ref"].rpartition("/")[2]
        return f"[{name}](#{name.lower()})"
    if "enum" in rule or "const" in rule:
        return ", ".join(map(as_code, rule.get("enum") or [rule["const"]]))
    return NOUNS.get(rule.get("type", "array"), rule.get("type"))


def as_code(value):
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def section(name, schema):
    required = schema.get("required", ())
    fields = sorted(schema["properties"].items(), key=lambda field: field[0] not in required)
    description = re.split(r"\n\n(?:Args|Raises|Example):", schema["description"])[0]
    yield f"### {name}\n\n{description.replace('``', '`')}\n"
    yield "| Field | Type | Default | Meaning |\n|---|---|---|---|"
    for field, rule in fields:
        default = as_code(rule["default"]) if "default" in rule else ""
        default = "required" if field in required else default
        yield f"| `{field}` | {type_of(rule)} | {default} | {rule['description']} |"
    yield ""


def page():
    schemas = spec_schemas()
    families = {kind: [] for kind in FAMILIES}
    for tag, spec in sorted(REGISTRY.items()):
        kinds = FILED_UNDER.get(tag, spec.kinds)
        families[next((kind for kind in kinds if kind in FAMILIES), None)].append(tag)
    lines = [INTRODUCTION]
    for kind, tags in families.items():
        lines.append(f"- {FAMILIES[kind][0]}: {', '.join(f'[{t}](#{t.lower()})' for t in tags)}")
    lines.append("")
    families["quantization"] += sorted(schemas.keys() - REGISTRY.keys(), reverse=True)
    for kind, names in families.items():
        lines.append("## {}\n\n{}\n".format(*FAMILIES[kind]))
        lines += [line for name in names for line in section(name, schemas[name])]
    lines += ["## Refused\n", *(f"- `{tag}`: {why}." for tag, why in REFUSED.items())]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
