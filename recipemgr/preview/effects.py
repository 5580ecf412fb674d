"""What a recipe does to one model: which tensors each modifier takes, and how sparse they end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from recipemgr.model.names import Targets
from recipemgr.model.ranks import zero_fraction
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Modifier
from recipemgr.modifiers.pruning.layers import LayerPruningModifier, resolve_layers
from recipemgr.modifiers.pruning.masking import MaskHolder
from recipemgr.modifiers.pruning.pruner import Pruner
from recipemgr.recipe import Recipe
from recipemgr.report import sparsity_report
from recipemgr.run.attachment import Run
from recipemgr.schedule.clock import Clock, reached


@dataclass(frozen=True)
class Share:
    """What one modifier takes. ``sparsity`` is the target of a pruner, over all its tensors."""

    modifier: Modifier
    tensors: list[str]
    values: int
    sparsity: float | None


@dataclass(frozen=True)
class Effects:
    shares: list[Share]
    unpruned: list[str]  # the prunable tensors that no pruning modifier takes
    weights: int  # the prunable ones that the model ends with
    final_sparsity: float


def effects(recipe: Recipe, model: nn.Module, steps_per_epoch: float) -> Effects:
    """Raises the faults that ``modify`` would. The model is left with the recipe's quantizers."""
    targets = Targets(model)
    sizes = {name: param.numel() for name, param in targets.parameters.items()}
    context = Context(model, targets, Clock(steps_per_epoch), "structure", {})
    actions = Run(recipe.ordered, context).actions
    finals = _final_sparsities(actions, max(recipe.max_epochs, 0))

    shares = []
    for action in actions:
        tensors = _taken(action, targets)
        values = sum(sizes[name] for name in tensors)
        sparsity = None
        if isinstance(action, Pruner):
            zeros = sum(s * sizes[name] for name, s in _targets_of(action).items())
            sparsity = zeros / max(values, 1)
        shares.append(Share(action.spec, tensors, values, sparsity))

    pruned = {
        name for share in shares if "pruning" in share.modifier.kinds for name in share.tensors
    }
    removed = {
        name
        for share in shares
        if isinstance(share.modifier, LayerPruningModifier) and share.modifier.end_epoch < 0
        for name in share.tensors
    }
    left = [name for name in targets.prunable if name not in removed]
    weights = sum(sizes[name] for name in left)
    zeros = sum(finals.get(name, 0) * sizes[name] for name in left)
    unpruned = [name for name in targets.prunable if name not in pruned]
    return Effects(shares, unpruned, weights, zeros / max(weights, 1))


def _taken(action: Action[Any], targets: Targets) -> list[str]:
    spec = action.spec
    if isinstance(action, MaskHolder):
        return list(action.params)
    if isinstance(spec, LayerPruningModifier):
        layers = tuple(
            f"{name}." for name in resolve_layers(targets.modules, spec.layers, "layers")
        )
        return [name for name in targets.parameters if name.startswith(layers)]
    if "quantization" in spec.kinds:
        return _quantized(spec, action.context.model, targets)
    return list(targets.select(getattr(spec, "params", ()), strict=False))


def _quantized(spec: Modifier, model: nn.Module, targets: Targets) -> list[str]:
    """Only placing the quantizers tells which weights they reach."""
    Run(
        [spec], Context(model, targets, Clock.standing_at(spec.window.start), "structure", {})
    ).start()
    layers = sparsity_report(model).layers
    return [layer.name for layer in layers if layer.quantized and layer.name in targets.parameters]


def _targets_of(pruner: Pruner[Any]) -> dict[str, float]:
    """In whole units, where each tensor is ranked alone: half of 3 filters is 2."""
    finals = pruner.final_sparsities
    if pruner.spec.ranks_globally or getattr(pruner.spec, "param_groups", None):
        return finals
    units = {name: max(pruner.pattern.units(pruner.params[name].shape), 1) for name in finals}
    return {name: round(finals[name] * count) / count for name, count in units.items()}


def _final_sparsities(actions: Sequence[Action[Any]], end: float) -> dict[str, float]:
    """Of the tensors whose masks last to ``end``. The others grow back."""
    holders = [action for action in actions if isinstance(action, MaskHolder)]

    def masks(epoch: float, among: Sequence[MaskHolder[Any]]) -> Iterator[dict[str, float]]:
        for holder in among:
            window = holder.window
            stays = reached(window.end, epoch) or getattr(holder.spec, "leave_enabled", False)
            if not (stays and reached(epoch, window.start)):
                continue
            if isinstance(holder, Pruner):
                yield _targets_of(holder) if window.is_over(epoch) else holder.sparsities(epoch)
            else:
                yield taken[holder]

    def sparsest(epoch: float, among: Sequence[MaskHolder[Any]]) -> dict[str, float]:
        found: dict[str, float] = {}
        for mask in masks(epoch, among):
            found |= {name: max(s, found.get(name, 0)) for name, s in mask.items()}
        return found

    # A constant mask takes the zeros that there are at its start.
    taken: dict[MaskHolder[Any], dict[str, float]] = {}
    pruners = [holder for holder in holders if isinstance(holder, Pruner)]
    constants = [holder for holder in holders if not isinstance(holder, Pruner)]
    for constant in sorted(constants, key=lambda holder: holder.window.start):
        start = constant.window.start
        found = sparsest(start, [*pruners, *taken])
        taken[constant] = {
            name: max(found.get(name, 0), 0 if start else zero_fraction(p))
            for name, p in constant.params.items()
        }
    return sparsest(end, holders)
