"""Writing given values into parameters, once or along a ramp."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import BeforeValidator, model_validator
from torch import Tensor

from recipemgr.errors import RecipeError, raise_together
from recipemgr.model.ranks import is_sharded
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Modifier, register
from recipemgr.modifiers.fields import Epoch, Frequency, Params, Ramp
from recipemgr.utils.clock import UNSET, Window
from recipemgr.utils.curves import CURVES


def _nested_numbers(value: Any) -> Any:
    if isinstance(value, (Tensor, np.ndarray)):
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        rows = [_nested_numbers(row) for row in value]
        if len({np.shape(row) for row in rows}) > 1:
            raise ValueError("its rows must all have one length")
        return rows
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not math.isfinite(value):
        raise ValueError(f"must be nested lists of finite numbers, but holds {value!r:.80}")
    return float(value)


Values = Annotated[Any, BeforeValidator(_nested_numbers)]
_tensor = partial(torch.tensor, dtype=torch.float64)


@register
class SetParamModifier(Modifier):
    """Copies `val` into parameters once, at `start_epoch`.

    Raises:
        RecipeError: If a field is missing, unknown or out of range.

    Example:
        >>> modifier = SetParamModifier(params=["fc.bias"], val=[0.0, 1.0], start_epoch=2)
    """

    ignores_end = True

    params: Params
    """Parameter names, `re:PATTERN`, `__ALL__` or `__ALL_PRUNABLE__`."""
    val: Values
    """The values, as nested lists of the parameter's shape."""
    params_strict: bool = True
    """Whether an entry of `params` that matches nothing is an error."""
    start_epoch: Epoch = 0.0
    """When it starts. -1 is from the beginning."""
    end_epoch: Epoch = UNSET
    """Accepted, with no effect."""

    def attach(self, context: Context) -> Action[Any]:
        return _WriteValues(self, context, "val", lambda epoch: _tensor(self.val))


@register
class GradualParamModifier(Modifier):
    """Moves parameters from `init_val` to `final_val`, writing them at each update.

    Raises:
        RecipeError: If a field is missing, unknown or out of range.

    Example:
        >>> modifier = GradualParamModifier(
        ...     params=["gate"], init_val=[0.0], final_val=[1.0],
        ...     start_epoch=0, end_epoch=5, update_frequency=0.5,
        ... )
    """

    params: Params
    """Parameter names, `re:PATTERN`, `__ALL__` or `__ALL_PRUNABLE__`."""
    init_val: Values
    """The values at the start, as nested lists of the parameter's shape."""
    final_val: Values
    """The values at the end, in the same shape."""
    start_epoch: Epoch
    """When it starts. -1 is from the beginning."""
    end_epoch: Epoch
    """When `final_val` is reached. It cannot be -1."""
    update_frequency: Frequency
    """Epochs between updates. -1 is every step."""
    inter_func: Ramp = "linear"
    """The shape of the ramp."""
    params_strict: bool = True
    """Whether an entry of `params` that matches nothing is an error."""

    @model_validator(mode="after")
    def _is_a_ramp(self) -> Self:
        if self.end_epoch == UNSET:
            raise RecipeError("a ramp needs an end, not -1", field="end_epoch")
        init, final = np.shape(self.init_val), np.shape(self.final_val)
        if init != final:
            problem = f"has shape {list(final)}, but init_val has shape {list(init)}"
            raise RecipeError(problem, field="final_val")
        return self

    def attach(self, context: Context) -> Action[Any]:
        return _WriteValues(self, context, "init_val", self._values_at)

    def _values_at(self, epoch: float) -> Tensor:
        share = CURVES[self.inter_func](self.window.progress(epoch))
        return _tensor(self.init_val).lerp(_tensor(self.final_val), share)


class _WriteValues(Action[SetParamModifier | GradualParamModifier]):
    """At each update, writes ``values_at(epoch)``, which has the shape of the spec's ``field``."""

    def __init__(
        self, spec: Any, context: Context, field: str, values_at: Callable[[float], Tensor]
    ) -> None:
        super().__init__(spec, context)
        self._params = context.targets.select(spec.params, strict=spec.params_strict)
        self._values_at, shape = values_at, np.shape(getattr(spec, field))
        raise_together(
            RecipeError(f"has shape {list(shape)}, but {name} has {list(p.shape)}", field=field)
            for name, p in self._params.items()
            if p.shape != shape
        )
        if spec.ignores_end:
            self.window = Window(self.window.start, self.window.start)
        # A run that starts after the last write must not overwrite what was trained since.
        if context.clock.step > context.clock.first_step(self.window.end):
            self.last_update = self.window.end

    def next_update(self) -> int | None:
        return self.every(getattr(self.spec, "update_frequency", UNSET))

    def update(self, epoch: float) -> None:
        values = self._values_at(epoch)
        for param in self._params.values():
            param.detach().copy_(_laid_out_like(param, values))

    def finalize(self) -> None:
        unfinished = self.last_update is not None and self.next_update() is not None
        if unfinished and self.window.is_over(self.context.clock.epoch):
            self.update(self.context.clock.epoch)


def _laid_out_like(param: Any, value: Tensor) -> Tensor:
    value = value.to(param.device, param.dtype)
    if not is_sharded(param):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, param.device_mesh, param.placements, src_data_rank=None)
