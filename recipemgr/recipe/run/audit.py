"""The model itself, compared with what the recipe asks of it: before, during and after a run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Set

from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from recipemgr.errors import RecipeError, UserError
from recipemgr.model.layers import is_prunable, is_weight
from recipemgr.model.names import ALL_PRUNABLE, Targets
from recipemgr.model.ranks import count_zeros, is_sharded
from recipemgr.modifiers.base import Modifier
from recipemgr.quantization import is_quantized
from recipemgr.recipe import Recipe
from recipemgr.recipe.run.attachment import Run
from recipemgr.recipe.run.forecast.lints import finding, lints
from recipemgr.utils.clock import reached
from recipemgr.utils.text import few

_ROUNDING = 0.01  # how far whole blocks and channels may leave a sparsity below its target
_NEVER_TRAINED = "had no effect, as modify was never called"


def refuse_lazy(modifiers: Iterable[Modifier], targets: Targets) -> None:
    """Refuse to act on a parameter that has no shape yet."""
    lazy = {name for name, param in targets.parameters.items() if nn.parameter.is_lazy(param)}
    for modifier in modifiers if lazy else ():
        compresses = not {"pruning", "quantization"}.isdisjoint(modifier.kinds)
        entries = getattr(modifier, "params", None) or ([ALL_PRUNABLE] if compresses else [])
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
        for name, weight in targets.parameters.items()
        for path, _, attribute in [name.rpartition(".")]
        if name not in run.pruned
        and not nn.parameter.is_lazy(weight)
        and is_weight(targets.modules[path], attribute, weight)
        and not is_prunable(targets.modules[path], attribute)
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


def _stepped(run: Run) -> set[Tensor]:
    return {param for group in run.context.groups for param in group["params"]}


def refuse_foreign_optimizer(run: Run) -> None:
    """Refuse an optimizer that would leave the model untrained while the recipe prunes it."""
    params = run.context.targets.parameters.values()
    trains = run.context.optimizer is not None and any(param.requires_grad for param in params)
    if trains and _stepped(run).isdisjoint(params):
        raise UserError(
            "the optimizer has none of this model's parameters: if the model was copied or "
            "rebuilt, build the optimizer after that"
        )


def is_left_behind(run: Run, successor: nn.Module) -> bool:
    """Whether the run's optimizer trains a part of its model that ``successor`` lacks."""
    return not _stepped(run).isdisjoint(
        {*run.context.model.parameters()} - {*successor.parameters()}
    )


def replaced(run: Run, known: Set[Tensor]) -> Iterator[str]:
    """The weights that the recipe would act on, had they been ``known`` at its start."""
    quantizes = any("quantization" in action.spec.kinds for action in run.actions)
    if not (run.pruned or quantizes):
        return
    now = Targets(run.context.model)
    entries = [ALL_PRUNABLE] if quantizes else []
    for pruner, _ in run.pruning_effects:
        entries += getattr(pruner, "params", [*run.pruned]) or [ALL_PRUNABLE]
    selected = now.select(entries, strict=False)
    # An average gets the zeros and quantizers of its original, and none of its own.
    averages = (part for part in now.modules.values() if isinstance(part, AveragedModel))
    known = {*known, *(param for average in averages for param in average.parameters())}
    # The weight of `fc` may give way to `fc.1.weight`, or to those of a parametrization.
    vacated = tuple(n.rpartition(".")[0] + "." for n in run.pruned if n not in now.parameters)
    names = [
        name
        for name, param in now.parameters.items()
        if param not in known
        and (
            name in selected or name in run.pruned or (name.startswith(vacated) and param.dim() > 1)
        )
        # FSDP2 swaps a sharded parameter for the whole one, and back.
        and not is_sharded(run.context.targets.parameters.get(name, param))
    ]
    if names:
        yield (
            f"{few(names, 5)} was replaced or added after the recipe was attached, and the recipe "
            "does not act on it: change the model first, and then call modify"
        )


def replaced_values(run: Run) -> list[str]:
    """Name the weights that have values under their masks, as when earlier ones were loaded."""
    if run.context.optimizer is None or run.step_is_open:
        return []
    masked = ((n, w, keep) for n, w in run.pruned.items() for keep in run.context.masks.of(n))
    names = (name for name, w, keep in masked if count_zeros(w * keep.to(w)) > count_zeros(w))
    return list(dict.fromkeys(names))


def missed_targets(run: Run) -> Iterator[RecipeError]:
    """What the recipe promised and the model lacks, and each weight that has no value left."""
    context, epoch = run.context, run.clock.epoch_or_infinity
    if context.purpose == "structure":
        return
    trains = context.purpose == "training"
    never_trained = trains and context.optimizer is None
    weights = Targets(context.model).parameters
    for pruner, effect in run.pruning_effects:
        if effect.sparsities is not None:
            wanted = {n: s for n, s in effect.sparsities(math.inf).items() if n in weights}
            # A pruner that is cut short says so itself, and released weights may grow back.
            is_due = pruner.window.is_over(epoch) and math.isinf(effect.masks_until)
            for problem in _measure(run, weights, wanted, is_due or never_trained):
                why = ", as modify was never called" if never_trained else ""
                yield finding(pruner, None, f"{pruner.tag} {problem}{why}")
        elif effect.keeps_zeros and never_trained:
            yield finding(pruner, None, f"{pruner.tag} {_NEVER_TRAINED}")
        elif effect.removes and trains and not reached(epoch, pruner.window.start):
            problem = f"{pruner.tag} removed nothing, as the run stopped at epoch {epoch:g}"
            yield finding(pruner, "start_epoch", problem)
    if never_trained and not is_quantized(context.model):
        for quantizer in (m for m in context.modifiers if "quantization" in m.kinds):
            yield finding(quantizer, None, f"{quantizer.tag} {_NEVER_TRAINED}")


def _measure(
    run: Run, weights: Mapping[str, Tensor], wanted: Mapping[str, float], is_due: bool
) -> Iterator[str]:
    """How the weights differ from the ``wanted`` sparsities of one pruner."""
    zeros = {name: count_zeros(weights[name]) for name in wanted}
    if empty := [name for name in wanted if _is_empty(run, name, weights[name], zeros[name])]:
        yield (
            f"has pruned every weight of {few(empty, 5)}, so nothing passes through there: lower "
            "the sparsity, or leave that one out"
        )
    total = max(sum(weights[name].numel() for name in wanted), 1)
    target = sum(s * weights[name].numel() for name, s in wanted.items()) / total
    measured = sum(zeros.values()) / total
    if is_due and measured < target - _ROUNDING and not _masks_hold(run, zeros):
        yield f"was to reach {target:.1%} sparsity, but the model has {measured:.1%}"


def _is_empty(run: Run, name: str, weight: Tensor, zeros: int) -> bool:
    """Whether pruning took all of a matrix. One that was zero anyway keeps part of its mask."""
    if weight.dim() < 2 or zeros < weight.numel():
        return False
    masks = run.context.masks.of(name)
    return not masks or sum(map(count_zeros, masks)) >= weight.numel()


def _masks_hold(run: Run, zeros: Mapping[str, int]) -> bool:
    """Whether each tensor has masks and all their zeros, so that the pattern allows no more."""
    masks = {name: run.context.masks.of(name) for name in zeros}
    return all(held and max(map(count_zeros, held)) <= zeros[n] for n, held in masks.items())
