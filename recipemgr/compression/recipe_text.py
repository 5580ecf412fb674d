"""A plan as the recipe that carries it out, and as a few words."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from recipemgr.compression.levers import LEVERS
from recipemgr.compression.levers.precision import FLOAT, Precision
from recipemgr.compression.levers.resolution import side_of
from recipemgr.compression.levers.zeros import Zeros
from recipemgr.compression.plan import CompressionPlan
from recipemgr.compression.samples import Samples
from recipemgr.model.names import Targets
from recipemgr.model.outputs import Kind
from recipemgr.modifiers.recovery import RecoveryModifier
from recipemgr.modifiers.training.epochs import EpochRangeModifier
from recipemgr.recipe.model import Recipe
from recipemgr.recipe.preview.overall import PRUNABLE, WEIGHTS
from recipemgr.recipe.printing import dump_with_comments

_PRUNED = 0.25  # fewer zeros than this are taken to be chance


def recipe_of(
    plan: CompressionPlan, targets: Targets, samples: Samples, kind: Kind, heading: str = ""
) -> str:
    """Write the recipe that carries out a plan from the same samples."""
    steps = [
        step
        for lever in LEVERS
        if plan.of(lever.name)
        for step in lever.modifiers(plan.of(lever.name), len(samples.fitting.batches))
    ] or [("The weights stay as they are.", EpochRangeModifier(start_epoch=0, end_epoch=1))]
    if plan.steps:
        # Training would move the weights off their grid again.
        steps = [
            (why, m.model_copy(update={"start_epoch": 1}) if "quantization" in m.kinds else m)
            for why, m in steps
        ]
        count = len(samples.training.batches)
        recovery = RecoveryModifier(
            steps=plan.steps,
            num_calibration_steps=count,
            output_kind=kind,
            resolution=side_of(plan),
        )
        steps.append(("Trains the model to give the dense model's outputs again.", recovery))
    data = f"the first {sum(samples.training.sizes)} samples" if samples.is_cut else "the batches"
    if (side := side_of(plan)) and not plan.steps:
        data += f", with their images shrunk to {side} px"
    heading += f"\nApply it to {data}:\n  manager.apply(model, calibration_dataloader=batches)"
    reshapes = any(lever.reshapes and plan.of(lever.name) for lever in LEVERS)
    sizes = sizes_of(targets, sparse) if (sparse := plan.of(Zeros.name)) and not reshapes else None
    comments, modifiers = zip(*steps, strict=True)
    return dump_with_comments(Recipe.of(modifiers, sizes), heading, comments)


def sizes_of(targets: Targets, names: Collection[str]) -> dict[str, Any]:
    """Give the metadata from which ``recipemgr plan`` works out the overall sparsity."""
    sizes = {name: weight.numel() for name, weight in targets.prunable.items()}
    return {PRUNABLE: sum(sizes.values()), WEIGHTS: {name: sizes[name] for name in names}}


def describe(plan: CompressionPlan, targets: Targets) -> str:
    """Name a plan, as in ``INT8, 10 layers 78% sparse``."""
    sizes = {name: weight.numel() for name, weight in targets.prunable.items()}
    words = {
        lever.name: lever.describe(plan.of(lever.name), sizes)
        for lever in LEVERS
        if plan.of(lever.name)
    }
    precision = words.pop(Precision.name, FLOAT)
    if words:
        return ", ".join([precision, *words.values(), *["recovered"] * bool(plan.steps)])
    return f"{precision}, as sparse as it was" if sparse_weights(targets) else f"dense {precision}"


def sparse_weights(targets: Targets) -> list[str]:
    """Name the weights that are pruned already."""
    weights = targets.prunable.items()
    return [name for name, w in weights if w.count_nonzero() < (1 - _PRUNED) * w.numel()]
