"""The model itself, compared with what the recipe asks of it: before, during and after a run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor, nn

from recipemgr.errors import RecipeError, UserError
from recipemgr.model.layers import is_prunable
from recipemgr.model.names import ALL_PRUNABLE, Targets
from recipemgr.model.ranks import count_zeros, is_sharded
from recipemgr.modifiers.base import Modifier
from recipemgr.recipe import Recipe
from recipemgr.report import reported_weights
from recipemgr.run.attachment import Run
from recipemgr.run.forecast.lints import finding, lints
from recipemgr.utils.text import few

_ROUNDING = 0.01  # how far whole blocks and channels may leave a sparsity below its target


def refuse_lazy(modifiers: Iterable[Modifier], targets: Targets) -> None:
    """Refuse to prune or quantize a layer whose weights have no shape yet."""
    lazy = {name for name, param in targets.parameters.items() if nn.parameter.is_lazy(param)}
    for modifier in modifiers if lazy else ():
        if {"pruning", "quantization"}.isdisjoint(modifier.kinds):
            continue
        entries = getattr(modifier, "params", None) or [ALL_PRUNABLE]
        if names := [name for name in targets.select(entries, strict=False) if name in lazy]:
            raise UserError(
                f"{modifier.tag} needs the shape of {few(names)}, which a lazy module has not "
                "set yet: run one batch through the model first"
            )


def likely_mistakes(recipe: Recipe, run: Run) -> Iterator[RecipeError]:
    """What to warn of as a run starts. Without training, neither rates nor freezing matter."""
    trains = run.context.optimizer is not None
    if trains:
        yield from lints(recipe, run.context.targets)
    yield from _passed_over(run)
    if trains:
        yield from _frozen(run)


def _takes_all(pruner: Modifier) -> bool:
    return hasattr(pruner, "params") and ALL_PRUNABLE in (pruner.params or [ALL_PRUNABLE])


def _passed_over(run: Run) -> Iterator[RecipeError]:
    """The weights that ``__ALL_PRUNABLE__`` does not take, unless the recipe names them."""
    targets = run.context.targets
    if (pruner := next((m for m, _ in run.pruning_effects if _takes_all(m)), None)) is None:
        return
    names = [
        name
        for name, weight in reported_weights(run.context.model).items()
        for path, _, attribute in [name.rpartition(".")]
        if name not in run.pruned
        and name in targets.parameters
        and not is_prunable(targets.modules[path], attribute)
        and not nn.parameter.is_lazy(weight)
        and weight.numel() > max(weight.shape)  # weight_norm's lengths are a vector
    ]
    if names:
        problem = (
            f"{ALL_PRUNABLE} passes over {few(names, 5)}, as it takes only the plain weights of "
            "linear, convolution and embedding layers; to prune the others, name them too"
        )
        yield finding(pruner, "params", problem)


def _frozen(run: Run) -> Iterator[RecipeError]:
    """The frozen weights that ``__ALL_PRUNABLE__`` takes along with weights that train."""
    targets = run.context.targets
    if targets.adapters or any(action.spec.freezes_parameters for action in run.actions):
        return  # the adapters make up for the pruning, or the recipe decides what trains
    for pruner, effect in run.pruning_effects:
        if effect.sparsities and _takes_all(pruner):
            names = [name for name in effect.tensors if not targets.parameters[name].requires_grad]
            if 0 < len(names) < len(effect.tensors):
                problem = (
                    f"{pruner.tag} prunes {few(names, 5)}, which is frozen, so training cannot "
                    "repair it: to spare a constant, name the other weights in params"
                )
                yield finding(pruner, "params", problem)


def replaced(run: Run) -> Iterator[str]:
    """The weights that the recipe acts on, and whose place in the model others have taken."""
    before = run.context.targets
    quantizes = any("quantization" in action.spec.kinds for action in run.actions)
    watched = run.pruned | before.prunable if quantizes else run.pruned
    if not watched:
        return
    now = Targets(run.context.model).parameters
    names = [
        name
        for name, param in watched.items()
        # FSDP2 swaps a sharded parameter for the whole one, and back.
        if now.get(name, param) is not param and not is_sharded(param)
    ]
    if names:
        yield (
            f"{few(names, 5)} was replaced after the recipe was attached, and the recipe does not "
            "act on the replacement: change the model first, and then call modify"
        )


def missed_targets(run: Run) -> Iterator[RecipeError]:
    """Each finished pruner whose zeros the model lacks, or that left a weight no value at all."""
    context, epoch = run.context, run.clock.epoch_or_infinity
    if context.purpose == "structure" or not run.pruned:
        return
    never_trained = context.purpose == "training" and context.optimizer is None
    weights = Targets(context.model).parameters
    for pruner, effect in run.pruning_effects:
        if effect.sparsities is None:
            continue
        wanted = {n: s for n, s in effect.sparsities(math.inf).items() if n in weights}
        zeros = {name: count_zeros(weights[name]) for name in wanted}
        if empty := [n for n, s in wanted.items() if s < 1 and _is_empty(run, n, zeros, weights)]:
            problem = (
                f"{pruner.tag} has pruned every weight of {few(empty, 5)}, so nothing passes "
                "through there: lower the sparsity, rank each tensor alone "
                "(global_sparsity: False), or leave that one out"
            )
            yield finding(pruner, None, problem)
        # A pruner that is cut short says so itself, and released weights are meant to grow back.
        is_due = pruner.window.is_over(epoch) and math.isinf(effect.masks_until)
        if not (is_due or never_trained):
            continue
        total = max(sum(weights[name].numel() for name in wanted), 1)
        target = sum(s * weights[name].numel() for name, s in wanted.items()) / total
        reached = sum(zeros.values()) / total
        if reached < target - _ROUNDING and not _masks_hold(run, zeros):
            why = ", as modify was never called" if never_trained else ""
            problem = f"{pruner.tag} was to reach {target:.1%} sparsity, but the model has"
            yield finding(pruner, None, f"{problem} {reached:.1%}{why}")


def _is_empty(run: Run, name: str, zeros: Mapping[str, int], weights: Mapping[str, Tensor]) -> bool:
    """Whether pruning took all of a matrix. One that was zero anyway keeps part of its mask."""
    size, masks = weights[name].numel(), run.context.masks.of(name)
    if weights[name].dim() < 2 or zeros[name] < size:
        return False
    return not masks or sum(map(count_zeros, masks)) >= size


def _masks_hold(run: Run, zeros: Mapping[str, int]) -> bool:
    """Whether each tensor has masks and all their zeros, so that the pattern allows no more."""
    masks = {name: run.context.masks.of(name) for name in zeros}
    return all(held and max(map(count_zeros, held)) <= zeros[n] for n, held in masks.items())
