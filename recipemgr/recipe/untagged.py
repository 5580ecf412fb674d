"""SparseML's later dialect, in which a modifier's name is a key and some fields differ."""

from __future__ import annotations

from typing import Any

from recipemgr.errors import RecipeError
from recipemgr.modifiers.layerwise.config_groups import as_scheme_fields

TAGS = {"LegacyQuantizationModifier": "QuantizationModifier"}
_FIELDS = {"start": "start_epoch", "end": "end_epoch"}


def field_name(tag: str, name: str) -> str:
    """The name that a field has in a tagged recipe."""
    is_params = (tag, name) == ("ConstantPruningModifier", "targets")
    return "params" if is_params else _FIELDS.get(name, name)


def translated(tag: str, fields: dict[str, Any]) -> dict[str, Any]:
    """The fields, by their tagged names already, with the values of a tagged recipe."""
    if tag != "QuantizationModifier":
        return fields
    fields = dict(fields)
    fields.pop("post_oneshot_calibration", None)  # calibration always follows the other methods
    if "config_groups" in fields:
        own = as_scheme_fields(fields.pop("config_groups"))
        if clash := sorted(own.keys() & fields.keys()):
            raise RecipeError("cannot be combined with config_groups", field=clash[0])
        fields |= own
    if isinstance(ignore := fields.get("ignore"), list) and "SiLU" in ignore:
        # Transformers has since given its models another class, and a model has only one of them.
        fields |= {"ignore": [*ignore, "SiLUActivation"], "strict": False}
    return fields
