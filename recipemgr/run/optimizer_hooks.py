"""Hooks that make the user's own optimizer follow a run.

It stays the same object, because a proxy is what breaks schedulers, scalers and trainers.
"""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from recipemgr.errors import UserError, warn
from recipemgr.model.torch_compat import uncompiled
from recipemgr.run.attachment import Run

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# The function that torch puts around each class's step, and that calls the hooks.
_HOOK_CALLER = Optimizer.profile_hook_step(len).__code__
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
        self.watches_rate = any("learning_rate" in action.spec.kinds for action in run.actions)
        self._optimizer = optimizer
        self._faces: list[Any] = []
        self._depth = 0  # above 1 while a subclass's step is in super().step()
        self._hooks = [
            optimizer.register_step_pre_hook(self._before),
            optimizer.register_step_post_hook(self._after),
        ]
        vars(optimizer)["_recipe_stepper"] = self
        run.on_clock_change = self._follow_run
        self._watch_rate()

    def show_on(self, face: Any, **attributes: Any) -> None:
        """Give ``face`` the attributes of SparseML's wrapper, and keep them current."""
        vars(face).update(
            attributes,
            emulated_step=self.emulated_step,
            loss_update=self.loss_update,
            wrapped_steps_per_epoch=self.run.clock.steps_per_epoch,
        )
        self._faces.append(face)
        self._follow_run()

    def _follow_run(self) -> None:
        clock = self.run.clock
        for face in self._faces:
            face.wrapped_steps, face.wrapped_epoch = clock.step, clock.epoch
        if self.run.ended:
            for hook in self._hooks:
                hook.remove()

    @uncompiled
    def emulated_step(self) -> None:
        """Move the schedule by one step, without training."""
        if self.run.ended:
            raise UserError("the recipe is no longer attached: it was finalized or replaced")
        self.run.begin_step()
        self.run.settle()
        self.run.advance()

    @uncompiled
    def loss_update(self, loss: Tensor, **inputs: Any) -> Tensor:
        """The loss with any distillation added, at the present epoch."""
        if self.run.ended:
            return loss
        return self.run.loss_update(loss, self.run.clock.epoch, **inputs)

    @uncompiled
    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> _Arguments | None:
        # The depth alone won't do: a step that raised never came back down.
        if self._depth and sum(frame.f_code is _HOOK_CALLER for frame in stack()) > 1:
            self._depth += 1
            return None
        self._depth = 0
        if not optimizer.state and _only_creates_state(optimizer):
            return None
        self._depth = 1
        if self.watches_rate:
            self._watch_rate()
        if self.run.see_gradients or self.run.before_optimizer:
            return self._begin_around_gradients(args, kwargs)
        self.run.begin_step()
        return None

    @uncompiled
    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._depth == 1:
            self.steps_taken += 1
            self.run.settle()
            self.run.advance()
        self._depth = max(0, self._depth - 1)

    def _begin_around_gradients(self, args: Any, kwargs: Any) -> _Arguments | None:
        """With a closure, the gradients exist only once it has run."""
        run = self.run
        by_keyword = kwargs.get("closure") is not None
        if not by_keyword and not (len(args) > 1 and callable(args[1])):  # 0 is the optimizer
            for moment in (*run.see_gradients, run.begin_step, *run.before_optimizer):
                moment()
            return None
        run.begin_step()
        closure = kwargs["closure"] if by_keyword else args[1]
        waiting = [*run.see_gradients, *run.before_optimizer]

        @uncompiled
        def notify() -> None:
            while waiting:  # LBFGS calls its closure many times in one step
                waiting.pop(0)()

        @functools.wraps(closure, updated=())
        def followed() -> Any:
            loss = closure()
            notify()
            return loss

        if by_keyword:
            return args, {**kwargs, "closure": followed}
        return (args[0], followed, *args[2:]), kwargs

    def _watch_rate(self) -> None:
        if self.watches_rate and (
            "initial_lr" in self._optimizer.param_groups[0]
            or self.run.context.settings.rate_moved()
        ):
            self.watches_rate = False
            warn(f"{RIVAL_RATE}: remove one of them")


def stack() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()))


def _only_creates_state(optimizer: Optimizer) -> bool:
    """Whether this is the fake step, at a rate of 0, of ``torch.distributed.checkpoint``."""
    rate = optimizer.param_groups[0].get("lr")
    return (isinstance(rate, Tensor) or not rate) and any(
        frame.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint")
        for frame in stack()
    )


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
