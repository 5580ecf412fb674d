"""Hooks that make the user's own optimizer follow a run.

It stays the same object, because a proxy is what breaks schedulers, scalers and trainers.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from recipemgr.errors import UserError, warn
from recipemgr.model.torch_compat import in_distributed_checkpoint, optimizer_step_depth, uncompiled
from recipemgr.recipe.run import audit
from recipemgr.recipe.run.attachment import Run
from recipemgr.recipe.run.other_optimizers import OutsideMasks, parameters_of, share_parameters

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_AUDIT_GAP = 200  # the fewest steps between two walks through the model
RIVAL_RATE = "the recipe sets the learning rate, and so does an LR scheduler or other code"


def innermost(optimizer: Any) -> Optimizer:
    """The optimizer that really steps, inside Accelerate's or Lightning's wrapper."""
    inner = optimizer
    while inner is not None:
        if isinstance(inner, Optimizer) and getattr(type(inner).step, "hooked", False):
            return inner
        inner = getattr(inner, "optimizer", None)
    raise UserError(f"expected a torch.optim.Optimizer, not a {type(optimizer).__name__}")


def stepper_of(optimizer: Optimizer) -> Stepper | None:
    return vars(optimizer).get("_recipe_stepper")


class Stepper:
    """Drives ``run`` from the steps of ``optimizer``, until the run ends.

    ``torch.compile`` is kept out of it, or each move of the clock would recompile.
    """

    def __init__(self, run: Run, optimizer: Optimizer) -> None:
        self.run = run
        self.steps_taken = 0  # real ones, whether or not the clock was held
        self.watches_rate = any(action.spec.hyperparameter == "lr" for action in run.actions)
        self._optimizer = optimizer
        self._holders: list[Any] = []  # of the wrapped_* attributes
        self._depth = 0  # above 1 while a subclass's step is in super().step()
        self._step: Iterator[None] = iter(())  # what is left of the step in progress
        self._hooks = [
            optimizer.register_step_pre_hook(self._before),
            optimizer.register_step_post_hook(self._after),
        ]
        self._outside = OutsideMasks(run, optimizer)
        # The targets also have the layers that the recipe has removed, and that may come back.
        self._known = {*run.context.targets.parameters.values(), *run.context.model.parameters()}
        self._next_audit: float = 0  # the step at which to look for replaced layers
        if earlier := stepper_of(optimizer):
            earlier._remove_hooks()
        vars(optimizer)["_recipe_stepper"] = self
        run.on_clock_change = self._follow_run
        self._watch_rate()

    def expose_on(self, holder: Any, **attributes: Any) -> None:
        """Give ``holder`` the attributes of SparseML's wrapper, and keep them current."""
        vars(holder).update(
            attributes,
            emulated_step=self.emulated_step,
            loss_update=self.loss_update,
            wrapped_steps_per_epoch=self.run.clock.steps_per_epoch,
        )
        self._holders.append(holder)
        self._follow_run()

    def _follow_run(self) -> None:
        clock = self.run.clock
        for holder in self._holders:
            holder.wrapped_steps, holder.wrapped_epoch = clock.step, clock.epoch
        if self.run.ended:
            self._remove_hooks()
            self._outside.close()
        if self.run.withdrawn:
            self.refuse_steps(
                "its manager has since been attached anew. A manager follows one model at a "
                "time, so load one for each. Several optimizers of one model must be given to it "
                "before the first step, and share no parameter"
            )

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def refuse_steps(self, reason: str) -> None:
        """Keep the optimizer from training without its recipe, until another ``modify``."""

        def refuse(*_: Any) -> None:
            raise UserError(f"this optimizer no longer follows its recipe, as {reason}")

        self._remove_hooks()
        self._hooks.append(self._optimizer.register_step_pre_hook(uncompiled(refuse)))

    def admits(self, other: Optimizer) -> bool:
        """Whether ``other`` trains another part of the model, rather than taking over."""
        rival = stepper_of(other)
        if self.run.ended or self.steps_taken or (rival and not rival.run.ended):
            return False
        # Once its parameters have been replaced, this optimizer will never step.
        own, present = set(parameters_of(self._optimizer)), self.run.context.model.parameters()
        return own.isdisjoint(parameters_of(other)) and not own.isdisjoint(present)

    def lead(self, follower: Optimizer) -> None:
        """Give another optimizer the recipe's rates and decays. Its steps do not move the clock."""
        settings = self.run.context.settings
        kept = [old for old in settings.followers if not share_parameters(old, follower)]
        settings.followers = [*kept, follower]
        settings.rewrite()
        steps_first: bool | None = None

        def before(*_: Any) -> None:
            nonlocal steps_first
            if steps_first is None:
                steps_first = self.steps_taken == 0
            if steps_first:
                self.run.set_due_hyperparameters()

        if earlier := stepper_of(follower):
            earlier._remove_hooks()
        self._hooks.append(follower.register_step_pre_hook(uncompiled(before)))

    def warn_if_replaced(self) -> None:
        """Say once that a layer of the recipe's has been swapped for another."""
        if self._next_audit < math.inf:
            self._next_audit = self.run.clock.step + max(self.run.clock.steps_per_epoch, _AUDIT_GAP)
            for problem in audit.replaced(self.run, self._known):
                self._next_audit = math.inf
                warn(problem)

    @uncompiled
    def emulated_step(self) -> None:
        """Move the schedule by one step, without training."""
        if self.run.ended:
            raise UserError("the recipe is no longer attached: it was finalized or replaced")
        self.run.emulate_step()

    @uncompiled
    def loss_update(self, loss: Tensor, **inputs: Any) -> Tensor:
        """The loss with any distillation added, at the present epoch."""
        return self.run.loss_update(loss, **inputs)

    @uncompiled
    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> _Arguments | None:
        # The depth alone is not enough: a step that raised never called _after.
        if self._depth and optimizer_step_depth() > 1:
            self._depth += 1
            return None
        self._depth = 0
        if not optimizer.state and _only_creates_state(optimizer):
            return None
        if not self.steps_taken and (problem := next(audit.replaced(self.run, self._known), None)):
            raise UserError(problem)
        self._depth = 1
        self._watch_rate()
        if self.run.clock.step >= self._next_audit:
            self.warn_if_replaced()
        # args[0] is the optimizer.
        by_keyword = kwargs.get("closure") is not None
        closure = kwargs["closure"] if by_keyword else args[1] if len(args) > 1 else None
        waits = self.run.needs_gradients and callable(closure)
        self._step = self.run.step(closure=waits)
        next(self._step)
        if not waits:
            return None
        closure = self._resuming_after(closure)
        if by_keyword:
            return args, {**kwargs, "closure": closure}
        return (args[0], closure, *args[2:]), kwargs

    @uncompiled
    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._depth == 1:
            self.steps_taken += 1
            rest, self._step = self._step, iter(())
            list(rest)
        self._depth = max(0, self._depth - 1)

    def _resuming_after(self, closure: Any) -> Any:
        """``closure``, followed by the part of the step that needs its gradients."""
        once = itertools.islice(self._step, 1)  # LBFGS calls its closure many times in one step
        resume = uncompiled(lambda: next(once, None))

        @functools.wraps(closure, updated=())
        def followed() -> Any:
            loss = closure()
            resume()
            return loss

        return followed

    def _watch_rate(self) -> None:
        settings = self.run.context.settings
        if self.watches_rate and (
            any("initial_lr" in group for group in settings.groups) or settings.rate_moved()
        ):
            self.watches_rate = False
            warn(f"{RIVAL_RATE}: remove one of them")


def _only_creates_state(optimizer: Optimizer) -> bool:
    """Whether this is the fake step, at a rate of 0, of ``torch.distributed.checkpoint``."""
    rate = optimizer.param_groups[0].get("lr")
    return (isinstance(rate, Tensor) or not rate) and in_distributed_checkpoint()


class ScalerWrapper:
    """Stands in for a ``GradScaler``, and counts the steps that it skips."""

    def __init__(self, wrapped: Any, stepper: Stepper) -> None:
        self.wrapped = wrapped
        self._stepper = stepper

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped":  # a copy that is still being built
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    @uncompiled(recursive=False)
    def step(self, *args: Any, **kwargs: Any) -> Any:
        stepper, before = self._stepper, self._stepper.steps_taken
        result = self.wrapped.step(*args, **kwargs)
        given = args[0] if args else kwargs.get("optimizer")
        ours = not isinstance(given, Optimizer) or stepper_of(innermost(given)) is stepper
        if ours and stepper.steps_taken == before and not stepper.run.ended:
            stepper.emulated_step()
        return result
