"""Learning rates and weight decay."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Literal, Self

from pydantic import ValidationInfo, field_validator, model_validator

from recipemgr.errors import RecipeError
from recipemgr.modifiers.action import Action, Context, M
from recipemgr.modifiers.base import Modifier, Spec, moved, register, reworded_faults
from recipemgr.modifiers.fields import Epoch, Index, Many, NonNegative, Number, Positive
from recipemgr.utils.clock import UNSET, reached
from recipemgr.utils.curves import CURVES, blend, cycle_progress, sawtooth


@register
class SetLearningRateModifier(Modifier):
    """Sets the learning rate once, at `start_epoch`.

    Raises:
        RecipeError: If a field is missing, unknown or out of range.

    Example:
        >>> modifier = SetLearningRateModifier(start_epoch=10, learning_rate=0.01)
    """

    kinds = ("learning_rate",)
    ignores_end = True

    end_epoch: Epoch = UNSET
    """Accepted, with no effect."""
    learning_rate: NonNegative
    """The learning rate to set."""
    param_groups: Many[Index] | None = None
    """Indices of the optimizer's groups. Null is all, including those added later."""
    constant_logging: bool = False
    """Accepted, with no effect."""

    def attach(self, context: Context) -> Action[Any]:
        return _Setter(self, context, lambda epoch: self.learning_rate)


@register
class SetWeightDecayModifier(Modifier):
    """Sets the weight decay once, at `start_epoch`.

    Raises:
        RecipeError: If a field is missing, unknown or out of range.

    Example:
        >>> modifier = SetWeightDecayModifier(start_epoch=10, weight_decay=0.0)
    """

    hyperparameter: ClassVar[str] = "weight_decay"
    ignores_end = True

    end_epoch: Epoch = UNSET
    """Accepted, with no effect."""
    weight_decay: NonNegative
    """The weight decay to set."""
    param_groups: Many[Index] | None = None
    """Indices of the optimizer's groups. Null is all, including those added later."""
    constant_logging: bool = False
    """Accepted, with no effect."""

    def attach(self, context: Context) -> Action[Any]:
        return _Setter(self, context, lambda epoch: self.weight_decay)


@register
class LearningRateFunctionModifier(Modifier):
    """Moves the learning rate from `init_lr` to `final_lr`, a little at every step.

    Raises:
        RecipeError: If a field is missing, unknown or out of range.

    Example:
        >>> modifier = LearningRateFunctionModifier(
        ...     start_epoch=0, end_epoch=10, lr_func="cosine", init_lr=0.1, final_lr=0.001
        ... )
    """

    kinds = ("learning_rate",)
    sets_every_step: ClassVar[bool] = True

    start_epoch: Epoch
    """When it starts. -1 is from the beginning."""
    end_epoch: Epoch
    """When `final_lr` is reached. It must be after the start, so it cannot be -1."""
    lr_func: Literal["linear", "cosine", "cyclic_linear"]
    """The shape of the curve."""
    init_lr: NonNegative
    """The learning rate at the start."""
    final_lr: NonNegative
    """The learning rate at the end, and at the end of each cycle."""
    cycle_epochs: Positive = 1.0
    """The length of a cycle of `cyclic_linear`, in epochs."""
    param_groups: Many[Index] | None = None
    """Indices of the optimizer's groups. Null is all, including those added later."""
    update_frequency: Number = UNSET
    """Accepted, with no effect."""
    constant_logging: bool = False
    """Accepted, with no effect."""

    @model_validator(mode="after")
    def _has_a_length(self) -> Self:
        if self.end_epoch <= self.window.start:
            problem = f"must be above start_epoch, {self.start_epoch:g}, not {self.end_epoch:g}"
            raise RecipeError(problem, field="end_epoch")
        return self

    def attach(self, context: Context) -> Action[Any]:
        return _Setter(self, context, partial(self._rate_at, context.clock.steps_per_epoch))

    def _rate_at(self, steps_per_epoch: float, epoch: float) -> float:
        if self.lr_func == "cyclic_linear":
            share = sawtooth(epoch, self.window, self.cycle_epochs, steps_per_epoch)
        else:
            share = CURVES[self.lr_func](self.window.progress(epoch))
        return blend(self.init_lr, self.final_lr, share)


class _StepLR(Spec):
    step_size: Positive
    gamma: NonNegative


class _ExponentialLR(Spec):
    gamma: NonNegative


class _MultiStepLR(Spec):
    milestones: Many[Epoch]
    gamma: NonNegative


class _CosineAnnealingWarmRestarts(Spec):
    lr_min: NonNegative
    cycle_epochs: Positive


_LR_KWARGS: dict[str, type[Spec]] = {
    "StepLR": _StepLR,
    "ExponentialLR": _ExponentialLR,
    "MultiStepLR": _MultiStepLR,
    "CosineAnnealingWarmRestarts": _CosineAnnealingWarmRestarts,
}


@register
class LearningRateModifier(Modifier):
    """Starts at `init_lr` and follows one of torch's schedulers, measured in epochs.

    `lr_kwargs` holds `step_size` and `gamma` for `StepLR`, `gamma` for `ExponentialLR`,
    `milestones` (absolute epochs) and `gamma` for `MultiStepLR`, and `lr_min` and
    `cycle_epochs` for `CosineAnnealingWarmRestarts`. As in torch, the first three multiply
    whatever learning rate a group has by `gamma`, even if something else has set it.

    Raises:
        RecipeError: If a field is missing, unknown or out of range.

    Example:
        >>> modifier = LearningRateModifier(
        ...     start_epoch=0, init_lr=0.1, lr_class="ExponentialLR", lr_kwargs={"gamma": 0.9}
        ... )
    """

    kinds = ("learning_rate",)

    start_epoch: Epoch
    """When it starts. -1 is from the beginning."""
    lr_class: Literal["StepLR", "ExponentialLR", "MultiStepLR", "CosineAnnealingWarmRestarts"]
    """The scheduler to follow."""
    lr_kwargs: dict[str, Any]
    """The scheduler's arguments, with lengths of time in epochs."""
    init_lr: NonNegative
    """The learning rate at the start."""
    update_frequency: Number = UNSET
    """Accepted, with no effect."""
    constant_logging: bool = False
    """Accepted, with no effect."""

    @field_validator("lr_kwargs")
    @classmethod
    def _check_lr_kwargs(cls, kwargs: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if "lr_class" not in info.data:  # that fault is reported already
            return kwargs
        with reworded_faults(spec := _LR_KWARGS[info.data["lr_class"]]):
            return spec.model_validate(kwargs).model_dump(mode="json")

    @property
    def sets_every_step(self) -> bool:
        return self.lr_class == "CosineAnnealingWarmRestarts"

    def attach(self, context: Context) -> Action[Any]:
        if self.sets_every_step:
            return _WarmRestarts(self, context, self._cosine_at)
        return _Decay(self, context, lambda epoch: self.init_lr)

    def _cosine_at(self, epoch: float) -> float:
        progress = cycle_progress(epoch - self.window.start, self.lr_kwargs["cycle_epochs"])
        return blend(self.init_lr, self.lr_kwargs["lr_min"], CURVES["cosine"](progress))

    def retimed(self, scale: float = 1.0, shift: float = 0.0) -> Self:
        lr_class, kwargs = self.lr_class, dict(self.lr_kwargs)
        if lr_class == "ExponentialLR" and scale != 1:
            lr_class, kwargs["step_size"] = "StepLR", 1.0
        for interval in kwargs.keys() & {"step_size", "cycle_epochs"}:
            kwargs[interval] = moved(kwargs[interval], scale)
        if "milestones" in kwargs:
            kwargs["milestones"] = [moved(max(m, 0), scale, shift) for m in kwargs["milestones"]]
        return super().retimed(scale, shift).replaced(lr_class=lr_class, lr_kwargs=kwargs)


class _Setter(Action[M]):
    """Sets the spec's hyperparameter to ``value_at(epoch)``: once, or at every step."""

    replays = True

    def __init__(self, spec: M, context: Context, value_at: Callable[[float], float]) -> None:
        super().__init__(spec, context)
        self.key, self.groups = str(spec.hyperparameter), getattr(spec, "param_groups", None)
        self.value_at = value_at
        context.settings.claim(self.key, self.groups)

    def next_update(self) -> int | None:
        return self.every() if self.spec.sets_every_step else self.at([self.window.start])

    def update(self, epoch: float) -> None:
        self.context.settings.set(self.key, self.value_at(epoch), self.groups)


class _WarmRestarts(_Setter[LearningRateModifier]):
    def next_update(self) -> int | None:
        due, clock = self.every(), self.context.clock
        if due is None or not self.window.is_over(clock.epoch_of(due)):
            return due
        # The end step sets nothing, but a run that starts after it needs the rate before it.
        last = clock.epoch_of(due - 1)
        made = self.last_update is not None and reached(self.last_update, last)
        return due - 1 if self.window.holds(last) and not made else None


class _Decay(_Setter[LearningRateModifier]):
    """Sets ``init_lr``, and then multiplies the present learning rate by ``gamma``."""

    # Counted, since several decays can fall on one step.
    updates = 0

    def next_update(self) -> int | None:
        clock, delay = self.context.clock, self._steps_after_start()
        due = clock.first_step(self.window.start) + delay
        return None if self.window.is_over(due / clock.steps_per_epoch) else int(due)

    def _steps_after_start(self) -> float:
        clock, kwargs, start = self.context.clock, self.spec.lr_kwargs, self.window.start
        if "milestones" not in kwargs:
            return self.updates * max(1, clock.whole_steps(kwargs.get("step_size", 1)))
        marks = [start, *sorted(m for m in kwargs["milestones"] if not reached(start, m))]
        if self.updates >= len(marks):
            return math.inf
        return clock.whole_steps(marks[self.updates] - start)

    def update(self, epoch: float) -> None:
        if self.updates:
            self.context.settings.scale(self.key, self.spec.lr_kwargs["gamma"])
        else:
            super().update(epoch)
        self.updates += 1

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.updates = state["updates"]
