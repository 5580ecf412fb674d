"""Fits the recipe of a new run to the model that it starts from."""

from __future__ import annotations

from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from recipemgr.compression.sensitivity import BLOCK4, UNSTRUCTURED
from recipemgr.compression.time_shares import share_out_time
from recipemgr.errors import UserError
from recipemgr.model.calling import evaluating
from recipemgr.model.names import ALL_PRUNABLE, Targets
from recipemgr.modifiers.base import Modifier
from recipemgr.modifiers.distillation.per_layer import PerLayerDistillationModifier
from recipemgr.modifiers.pruning.constant import ConstantPruningModifier
from recipemgr.modifiers.pruning.gradual import (
    GlobalMagnitudePruningModifier,
    GMPruningModifier,
    GradualPruningModifier,
)
from recipemgr.recipe.manager import ScheduledModifierManager as Manager
from recipemgr.report import sparsity_report
from recipemgr.tasks.images import models
from recipemgr.tasks.images.training.data import TrainingData

_SPARSE = 0.05  # fewer zeros than this may be chance
_MEASURED_BATCHES, _BATCH_SIZE = 8, 16


def keeping_zeros(manager: Manager, model: nn.Module) -> Manager:
    """Hold the zeros of a sparse model, unless the recipe prunes and so says what they become."""
    if any(getattr(modifier, "params", None) is not None for modifier in manager.pruning_modifiers):
        return manager
    sparse = [layer.name for layer in sparsity_report(model).layers if _SPARSE < layer.sparsity < 1]
    if not sparse:
        return manager
    first = next(name for name, stage in manager.recipe.stages.items() if stage)
    stages = dict(manager.recipe.stages)
    stages[first] += (ConstantPruningModifier(params=tuple(sparse)),)
    return Manager(replace(manager.recipe, stages=stages))


def allocated(manager: Manager, model: nn.Module, data: TrainingData) -> Manager:
    """Give each layer its own target, in place of the one sparsity of the recipe's pruner."""
    ramps = [m for m in manager.pruning_modifiers if isinstance(m, GradualPruningModifier)]
    if len(ramps) != 1 or not isinstance(sparsity := ramps[0].final_sparsity, float):
        problem = "needs a recipe with one gradual pruner, which has one final_sparsity"
        raise UserError(problem, setting="allocate_sparsity")
    pruner = ramps[0]
    if pruner.mask_type not in (UNSTRUCTURED, BLOCK4) or not 0 < sparsity < 1:
        problem = f"needs {UNSTRUCTURED} or {BLOCK4} pruning, to a sparsity between 0 and 1"
        raise UserError(problem, setting="allocate_sparsity")
    names = list(Targets(model).select(pruner.params or [ALL_PRUNABLE]))
    batches = data.sample(data.flags.seed, _BATCH_SIZE, _MEASURED_BATCHES)
    pattern, least = str(pruner.mask_type), data.flags.min_weights
    shares = share_out_time(model.eval(), batches, sparsity, pattern, names, least)
    targets = defaultdict(list)
    for name, share in data.ranks.gather(shares)[0].items():  # all ranks must prune alike
        targets[round(share, 3)].append(name)
    if not targets:
        raise UserError(
            "the recipe prunes no layer of the model's body", setting="allocate_sparsity"
        )
    fields: dict[str, Any] = pruner.written()
    fields |= {"params": [], "final_sparsity": dict(sorted(targets.items()))}
    fields = {k: v for k, v in fields.items() if k not in ("sparsity_strategy", "global_sparsity")}
    is_global = isinstance(pruner, GlobalMagnitudePruningModifier)
    own = (GMPruningModifier if is_global else type(pruner))(**fields)
    return _with_replaced(manager, pruner, own)


def distilling_features(manager: Manager, model: nn.Module, example: Tensor) -> Manager:
    """Point the recipe's per-layer distillation at the features from which the head decides."""
    distillers = [
        m for m in manager.iter_modifiers() if isinstance(m, PerLayerDistillationModifier)
    ]
    if len(distillers) != 1:
        problem = "needs a recipe with one PerLayerDistillationModifier"
        raise UserError(problem, setting="distill_features")
    layer = _last_feature_map(model, example) or models.head(model)[0]
    own = distillers[0].replaced(student_layer_names=[layer], teacher_layer_names=None)
    return _with_replaced(manager, distillers[0], own)


def _last_feature_map(model: nn.Module, example: Tensor) -> str | None:
    """Name the last module to give a vector for each of several pixels, of those that run once."""
    calls: list[tuple[str, bool]] = []

    def note(name: str, module: nn.Module, args: object, output: object) -> None:
        is_map = isinstance(output, Tensor) and sum(size > 1 for size in output.shape[1:]) > 1
        calls.append((name, is_map))

    with ExitStack() as stack, evaluating(model):
        for name, module in model.named_modules():
            stack.enter_context(module.register_forward_hook(partial(note, name)))
        model(example)
    counts = Counter(name for name, _ in calls)
    return next((name for name, is_map in reversed(calls) if is_map and counts[name] == 1), None)


def _with_replaced(manager: Manager, old: Modifier, new: Modifier) -> Manager:
    stages = {
        name: tuple(new if modifier is old else modifier for modifier in stage)
        for name, stage in manager.recipe.stages.items()
    }
    return Manager(replace(manager.recipe, stages=stages))
