"""Building a new run in place of the runs that it replaces."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch import nn
from torch.optim import Optimizer

from recipemgr.errors import UserError, warn
from recipemgr.modifiers.base import Kind
from recipemgr.recipe import Recipe
from recipemgr.recipe.run import audit
from recipemgr.recipe.run.attachment import Run
from recipemgr.recipe.run.optimizer_hooks import stepper_of

_COMPRESSING: tuple[Kind, ...] = ("pruning", "quantization", "distillation")


def succeed(
    build: Callable[[], Run],
    recipe: Recipe,
    own: Run | None,
    model: nn.Module,
    optimizer: Optimizer | None,
) -> Run:
    """Withdraw the manager's ``own`` run and any that ``optimizer`` follows, and build the next."""
    rival = optimizer and stepper_of(optimizer)
    candidates: Iterable[Run | None] = (own, rival.run if rival else None)
    earlier = [run for run in candidates if run and not run.ended]
    if any(
        old.context.optimizer is optimizer and audit.is_left_behind(old, model) for old in earlier
    ):
        raise UserError(
            "a recipe acts on another model that this optimizer trains, and would stop: to cover "
            "both, call modify once, on an nn.ModuleDict of the two; or else finalize the first"
        )
    for old in (old for old in earlier if old is not own):
        kinds = {kind for action in old.actions for kind in action.spec.kinds}
        if lost := [kind for kind in _COMPRESSING if kind in kinds and not recipe.of_kind(kind)]:
            raise UserError(
                f"this optimizer follows another recipe, whose {lost[0]} would stop: to follow "
                "both, put their modifiers in one recipe; otherwise end the other first, with "
                "optimizer.wrapped_manager.finalize()"
            )
    # A fault must leave the earlier runs going, unless they hide layers from the check.
    if earlier and not any(old.may_remove_layers for old in earlier):
        build()
    for old in earlier:
        if old is not own and [action.spec for action in old.actions] != [*recipe.ordered]:
            warn(
                "this recipe replaces another that the optimizer was following: to follow "
                "both, put their modifiers in one recipe; otherwise finalize the other first"
            )
        old.withdraw()
    return build()
