"""The ``forward`` that a quantized module gets in place of its own.

It adds no parameter, child or hook. Its state is in buffers of the module, so state dicts,
copies and averages of the model carry it.
"""

from __future__ import annotations

import copy
import functools
import threading
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from recipemgr.model.layers import BatchNorm, output_axis
from recipemgr.model.torch_compat import in_backward_pass
from recipemgr.quantization import grid, layers
from recipemgr.quantization.plan import Plan, Site, site_name
from recipemgr.quantization.policy import Policy
from recipemgr.quantization.programs import Programs

PREFIX = "quantizer_"
ATTRIBUTE = "_quantizer"


def quantizer_of(module: nn.Module) -> Quantizer | None:
    return module.__dict__.get(ATTRIBUTE)


def range_key(name: str, site: Site) -> str:
    return f"{PREFIX}{name}" if site.axis is None else f"{PREFIX}{name}_channels"


@dataclass
class Setup:
    """A plan in force. The buffer ``key`` holds: on, ranges fixed, statistics fixed."""

    policy: Policy
    plan: Plan
    links: Mapping[str, nn.Module]  # the modules that the plan names
    key: str = ""


class Quantizer:
    """Runs one module by the setup that is on, if any is. Several policies may cover it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.inner: Callable[..., Any] | None = None  # an instance's own forward
        self.acts = False
        self.setups: list[Setup] = []
        self.programs: Programs | None = None
        self.mode: Literal["usual", "calibrating", "suspended"] = "usual"
        # Copies of the flags in the buffers, so that a step need not read the device.
        self.active: Setup | None = None
        self.ranges_fixed = self.statistics_fixed = False
        self._version: Any = None
        self._input_names = layers.input_names(module)
        self._slow_path = layers.slow_path(module)
        self._turns: dict[int, int] = {}  # by thread

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_version": None}

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Trainers read the signature of ``forward``."""
        return self.inner or types.MethodType(type(self.module).forward, self.module)

    def replicate(self) -> nn.Module:
        """For ``DataParallel``, whose replica would otherwise run the original's weights."""
        twin = copy.copy(self)
        twin.module = type(self.module)._replicate_for_data_parallel(self.module)
        vars(twin.module).update({"forward": twin, ATTRIBUTE: twin})
        return twin.module

    def buffer(self, key: str) -> Tensor:
        return self.module._buffers[key]  # type: ignore[return-value]

    def refresh(self, force: bool = False) -> None:
        """Follow the buffers, which loading or averaging may have changed."""
        flags = [self.buffer(setup.key) for setup in self.setups]
        version = [(id(f), None if f.is_inference() else f._version) for f in flags]
        if force or version != self._version:
            self._version, self.active = version, None
            self.ranges_fixed = self.statistics_fixed = False
            for setup, flag in zip(self.setups, flags, strict=True):
                on, ranges, statistics = [0, 0, 0] if flag.is_meta else flag.tolist()
                if on:
                    self.active = setup
                    self.ranges_fixed, self.statistics_fixed = ranges > 0, statistics > 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.module.training and not torch.compiler.is_compiling():
            self.refresh()
        setup = self.active
        if setup is None or self.mode == "suspended":
            return self._run({}, args, kwargs)
        if not setup.plan.repeats:
            return self._run_quantized(setup, args, kwargs)
        counters = [quantizer_of(setup.links[name]) for name in setup.plan.repeats]
        turns = [counter._turns for counter in counters if counter is not None]
        for counts in turns:
            counts[_thread()] = 0
        try:
            return self._run_quantized(setup, args, kwargs)
        finally:
            for counts in turns:
                counts.pop(_thread(), None)

    def _run_quantized(self, setup: Setup, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        turn = self._turns.get(_thread(), 0)
        if _thread() in self._turns:
            self._turns[_thread()] = turn + 1
        quantize = functools.partial(self._quantize, setup, turn)
        changes = {path: self.weight(setup, path) for path in setup.plan.weights}
        changes = {**changes, **self._slow_path}
        if isinstance(self.module, BatchNorm) and self.statistics_fixed:
            changes["training"] = False  # type: ignore[assignment]
        args, kwargs = self._quantize_inputs(quantize, args, kwargs)
        program = None
        if setup.plan.rewrites and self.programs is not None:
            program, leaves = self.programs.find(self.module, args, kwargs)
        if program is None:
            result = self._run(changes, args, kwargs)
        else:
            result = _changed(self.module, changes, lambda m: program(m, quantize, *leaves))
        if type(result) is tuple and result:  # attention also returns its weights
            return (quantize("output", result[0]), *result[1:])
        return quantize("output", result)

    def _quantize_inputs(
        self, quantize: Callable[[str, Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        rounded = list(args)
        for position, name in enumerate(self._input_names):
            if position < len(args):
                # Attention picks its kernel by whether query, key and value are one tensor.
                same = position > 0 and args[position] is args[position - 1]
                place = f"input{position}"
                rounded[position] = (
                    rounded[position - 1] if same else quantize(place, args[position])
                )
            elif name in kwargs:
                kwargs = {**kwargs, name: quantize(f"input{position}", kwargs[name])}
        return tuple(rounded), kwargs

    def _run(self, changes: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inner = self.inner
        if inner is not None:
            return _swapped(self.module, changes, lambda _: inner(*args, **kwargs))
        return _changed(self.module, changes, lambda m: type(m).forward(m, *args, **kwargs))

    def _quantize(self, setup: Setup, turn: int, place: str, values: Any) -> Any:
        name = site_name(place, turn)
        site = setup.plan.sites.get(name)
        if site is None:
            return values
        if type(values) in (list, tuple) and place.startswith("cat"):
            return [self._quantize(setup, turn, place, item) for item in values]
        if not isinstance(values, Tensor) or not values.is_floating_point():
            return values
        return self.activation(setup, name, values)

    def weight_grid(self, setup: Setup, path: str, weight: Tensor) -> grid.Grid:
        norm, holder = setup.plan.norm, layers.holder_of(self.module, path)[0]
        gain = None if norm is None else layers.gain_of(setup.links[norm])
        form, axis = setup.plan.weights[path], output_axis(holder)
        return grid.weight_grid(weight.detach(), form, axis, gain)

    def weight(self, setup: Setup, path: str) -> Tensor:
        weight, form = getattr(*layers.holder_of(self.module, path)), setup.plan.weights[path]
        return grid.round_weight(weight, self.weight_grid(setup, path, weight), form)

    def activation(self, setup: Setup, name: str, values: Tensor) -> Tensor:
        if values.numel() == 0:
            return values
        site = setup.plan.sites[name]
        observed = self.buffer(range_key(name, site))
        if self._observes():
            grid.observe_(observed, values, site.format, site.axis, self.buffer(setup.key)[1])
        points = grid.activation_grid(observed, site.format, site.axis, values.dim())
        is_set = observed[2, 0] > 0
        # On a CPU, reading the flag saves a pass over the values and waits for nothing.
        if observed.is_cpu and not torch.compiler.is_compiling():
            return grid.round_activation(values, points) if is_set else values
        return torch.where(is_set, grid.round_activation(values, points), values)

    def _observes(self) -> bool:
        if not self.module.training and self.mode != "calibrating":
            return False
        if is_dynamo_compiling():  # the flag in the buffer decides, so that none recompiles
            return True
        # Gradient checkpointing runs a forward again during the backward pass.
        return not self.ranges_fixed and not in_backward_pass()


def _thread() -> int:
    return 0 if is_dynamo_compiling() else threading.get_ident()


def _changed(module: nn.Module, changes: dict[str, Any], run: Callable[[Any], Any]) -> Any:
    """``run(module)`` with some attributes changed, which other threads must not see."""
    if not changes or is_dynamo_compiling():
        return _swapped(module, changes, run)
    twin = layers.stand_in(module, changes)
    given = dict(vars(twin))
    result = run(twin)
    vars(module).update({k: v for k, v in vars(twin).items() if given.get(k, twin) is not v})
    return result


def _swapped(module: nn.Module, changes: dict[str, Any], run: Callable[[Any], Any]) -> Any:
    if not changes:
        return run(module)
    before = {path: _exchange(module, path, value) for path, value in changes.items()}
    try:
        return run(module)
    finally:
        for path, value in before.items():
            _exchange(module, path, value)


def _exchange(module: nn.Module, path: str, value: Any) -> Any:
    holder, name = layers.holder_of(module, path)
    before = getattr(holder, name)
    if name in holder._parameters:
        holder._parameters[name] = value
    else:
        setattr(holder, name, value)
    return before
