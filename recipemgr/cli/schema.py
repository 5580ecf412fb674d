"""``recipemgr schema``."""

from __future__ import annotations

from typing import Annotated

import typer

from recipemgr.cli._options import print_json


def schema(
    tags: Annotated[
        bool, typer.Option("--tags", help="Print the value of an editor's yaml.customTags instead.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="It is JSON anyway.")] = False,
) -> None:
    """Print the JSON Schema of recipes, for an editor."""
    from recipemgr.modifiers.base import REGISTRY
    from recipemgr.recipe.preview.schema import recipe_schema

    print_json([f"!{tag} mapping" for tag in sorted(REGISTRY)] if tags else recipe_schema())
