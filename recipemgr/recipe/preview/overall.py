"""The overall sparsity of a recipe that gives each layer its own."""

from __future__ import annotations

from collections.abc import Mapping

from recipemgr.recipe.run.forecast.timeline import UNKNOWN, Series, Timeline

# Keys of a recipe's metadata: the size of each pruned weight, and of all prunable ones together.
WEIGHTS, PRUNABLE = "weights", "prunable_weights"
MOST_APART = 4  # more curves than this are shown as a range


def overall_sparsity(plan: Timeline) -> Series | None:
    """Its one name says what it is: exact if the recipe notes its model's sizes, else a mean."""
    curves = plan.sparsities
    if not curves or any(UNKNOWN in series.values for series in curves):
        return None
    sizes, total = plan.recipe.metadata.get(WEIGHTS), plan.recipe.metadata.get(PRUNABLE, 0)
    names = [name for series in curves for name in series.names]
    if isinstance(sizes, Mapping) and all(map(_is_count, [total, *map(sizes.get, names)])):
        overall = Series(["overall sparsity"])
        shares = [sum(sizes[name] for name in series.names) / total for series in curves]
    elif len(curves) > MOST_APART:
        overall = Series(["mean over layers"])
        shares = [len(series.names) / len(names) for series in curves]
    else:
        return None
    for step in sorted({step for series in curves for step in series.steps}):
        values = [series.at(step) for series in curves]
        weighted = sum(share * (value or 0) for share, value in zip(shares, values, strict=True))
        overall.note(step, None if set(values) == {None} else weighted)
    return overall


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value > 0
