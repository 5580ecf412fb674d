"""``recipemgr check``."""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import typer

from recipemgr.cli._options import (
    ArchKey,
    AsJson,
    Factory,
    NumClasses,
    RecipeArgs,
    RecipeName,
    build_named_model,
    print_json,
)
from recipemgr.errors import RecipeError
from recipemgr.utils.text import counted, few, one_line

if TYPE_CHECKING:
    from recipemgr.recipe.preview.effects import Effects
    from recipemgr.recipe.preview.review import Review


def check(
    recipe: RecipeName,
    arch_key: ArchKey = None,
    model: Factory = None,
    num_classes: NumClasses = None,
    recipe_args: RecipeArgs = None,
    as_json: AsJson = False,
) -> None:
    """Report a recipe's faults, and what it does to a model.

    Exits with status 2 if there is a fault.
    """
    from recipemgr.recipe.preview.review import review

    found = review(recipe, recipe_args, build_named_model(arch_key, model, num_classes))
    if as_json:
        print_json(_as_data(found))
    else:
        for fault in found.faults:
            print(f"error: {fault}", file=sys.stderr)
        print(*_lines(found), sep="\n")
    if found.faults:
        raise typer.Exit(2)


def _lines(found: Review) -> Iterator[str]:
    if found.effects:
        yield from _effect_lines(found.effects)
    alike: dict[str, list[RecipeError]] = {}
    for warning in found.warnings:
        alike.setdefault(f"{warning.field}: {warning.problem}", []).append(warning)
    for first, *others in alike.values():
        also = f" (also line {few([str(other.line) for other in others])})" if others else ""
        yield f"warning: {first}{also}"
    warnings = f", {counted(len(found.warnings), 'warning')}" if found.warnings else ""
    if found.faults or not found.recipe:
        yield f"{counted(len(found.faults), 'fault')}{warnings}"
    else:
        modifiers = counted(len(found.recipe.ordered), "modifier")
        yield f"OK: {modifiers}, {counted(max(found.recipe.max_epochs, 0), 'epoch')}{warnings}"


def _effect_lines(effects: Effects) -> Iterator[str]:
    for share in sorted(effects.shares, key=lambda share: share.modifier.origin.line or 0):
        if share.tensors:
            size = f"{counted(len(share.tensors), 'tensor')} ({counted(share.values, 'value')})"
            target = "" if share.sparsity is None else f", to {share.sparsity:.1%} sparsity"
            yield f"{share.modifier.tag}, line {share.modifier.origin.line}, takes {size}{target}:"
            yield _wrap_names(share.tensors)
    if effects.unpruned:
        yield f"No modifier prunes {counted(len(effects.unpruned), 'prunable tensor')}:"
        yield _wrap_names(effects.unpruned)
    weights = counted(effects.weights, "prunable weight")
    yield f"Final sparsity: {effects.final_sparsity:.2%} of {weights}\n"


def _wrap_names(names: list[str]) -> str:
    lines = textwrap.wrap(one_line(", ".join(names)), 96, break_long_words=False)
    return "".join(f"  {line}\n" for line in lines)


def _as_data(found: Review) -> dict[str, Any]:
    data: dict[str, Any] = {
        "ok": not found.faults,
        "faults": [_finding(fault) for fault in found.faults],
        "warnings": [_finding(warning) for warning in found.warnings],
    }
    if found.recipe and not found.faults:
        data["epochs"] = max(found.recipe.max_epochs, 0)
    if effects := found.effects:
        data["modifiers"] = [
            {"tag": share.modifier.tag, "line": share.modifier.origin.line}
            | {key: getattr(share, key) for key in ("tensors", "values", "sparsity")}
            for share in effects.shares
        ]
        data |= {key: getattr(effects, key) for key in ("unpruned", "weights", "final_sparsity")}
    return data


def _finding(finding: RecipeError) -> dict[str, Any]:
    return {
        key: getattr(finding, key) for key in ("file", "line", "field", "problem", "suggestion")
    }
