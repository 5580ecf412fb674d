"""What a caller adds to a recipe: other values for its variables, and metadata."""

from __future__ import annotations

import numbers
import platform
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from recipemgr.errors import RecipeError
from recipemgr.recipe.parse import limits
from recipemgr.recipe.parse.faults import Faults
from recipemgr.recipe.parse.variables import Scope
from recipemgr.recipe.parse.yaml_tree import parse, scalar
from recipemgr.utils.version import __version__

_FIELD = "recipe_variables"


def parse_overrides(given: Mapping[str, Any] | str | None) -> dict[str, Any]:
    """New values of variables, from a mapping, a JSON object in a string, or ``a=1,b=2``."""
    if isinstance(given, str):
        given = _parse_value(given) if given.lstrip().startswith("{") else dict(_assignments(given))
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        problem = f"must be a dict, a JSON object or a=1,b=2, not {given!r:.60}"
        raise RecipeError(problem, field=_FIELD)
    return {str(name): plain(value, _FIELD) for name, value in given.items()}


def _parse_value(text: str) -> Any:
    faults = Faults(None)
    try:
        data = Scope(faults).value(parse(text.strip(), faults), _FIELD, literal=True)
    except RecipeError as error:
        faults.found = error.faults
    if faults.found:
        raise RecipeError(f"{text!r:.80}: {faults.found[0].problem}", field=_FIELD)
    return data


def _assignments(text: str) -> Iterator[tuple[str, Any]]:
    for part in filter(None, map(str.strip, _split_at_commas(text))):
        name, *rest = (side.strip() for side in re.split("[=:]", part, maxsplit=1))
        if not name or not rest or not rest[0]:
            hint = "; decimals take a point, not a comma" if part.isdigit() else ""
            raise RecipeError(f"expected name=value, not {part!r:.60}{hint}", field=_FIELD)
        yield name, _parse_value(rest[0]) if rest[0][0] in "[{'\"" else scalar(rest[0])


def _split_at_commas(text: str) -> Iterator[str]:
    """Commas inside brackets or quotes belong to a value."""
    depth = start = 0
    for mark in re.finditer(r"""'[^']*+'|"[^"]*+"|[][(){},]""", text):
        depth += (mark[0] in "[({") - (mark[0] in "])}")
        if mark[0] == "," and depth == 0:
            yield text[start : mark.start()]
            start = mark.end()
    yield text[start:]


def with_versions(metadata: Mapping[str, Any]) -> dict[str, Any]:
    versions = {
        "python_version": platform.python_version(),
        "torch_version": torch.__version__,
        "recipemgr_version": __version__,
    }
    return {**metadata, "framework_metadata": versions}


def plain(value: Any, field: str, depth: int = 0) -> Any:
    """A copy that YAML can hold. Other objects, such as paths and devices, become their text."""
    if depth >= limits.MAX_NESTING:
        raise RecipeError(limits.TOO_DEEP, field=field)
    if hasattr(value, "tolist"):  # numpy and torch
        value = value.tolist()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, Mapping):
        keyed = {k if isinstance(k, numbers.Real | None) else str(k): v for k, v in value.items()}
        return {plain(k, field): plain(v, field, depth + 1) for k, v in keyed.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item, field, depth + 1) for item in value]
    return str(value).encode(errors="backslashreplace").decode()
