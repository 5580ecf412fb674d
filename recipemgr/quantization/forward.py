"""What a quantized module puts around its own ``forward``, which always runs.

It adds no parameter or child. Its state is in buffers of the module, so state dicts, copies and
averages of the model carry it.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import threading
import types
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from recipemgr.errors import UserError
from recipemgr.model.layers import BatchNorm, output_axis
from recipemgr.model.torch_compat import checkpoint_scope, in_backward_pass, uncompiled
from recipemgr.quantization import grid, layers
from recipemgr.quantization.grid import is_tracing
from recipemgr.quantization.interception import (
    AttentionInterception,
    Interception,
    Quantize,
    bypassed,
    watch_children,
)
from recipemgr.quantization.placement.operands import functions_for_call
from recipemgr.quantization.plan import (
    BALANCE,
    OUT_PROJ,
    PREFIX,
    Plan,
    pin_keys,
    range_key,
    site_name,
)
from recipemgr.quantization.policy import Format, Policy
from recipemgr.quantization.rounding import Activation, Rounding

ATTRIBUTE = "_quantizer"


def quantizer_of(module: nn.Module) -> Quantizer | None:
    return module.__dict__.get(ATTRIBUTE)


def needs_release_0_2() -> None:
    """Keep release 0.1.0, which would round on other grids, from opening a pickle that names it."""


@dataclasses.dataclass
class Setup:
    """An installed plan. The buffer ``key`` holds its flags, which say whether it is on."""

    policy: Policy
    plan: Plan
    links: Mapping[str, nn.Module]  # the modules that the plan names
    key: str = ""


class Quantizer:
    """Wraps one module's ``forward``. It has a setup for each policy, and at most one is on."""

    # Defaults are on the class, because older pickles lack them.
    rounding = Rounding()
    suspended = False
    is_counted = False  # whether a parent tells it which of its calls this is
    # During a training run: by site, the extremes of the latest batch that it saw in eval mode.
    seen_in_eval: dict[str, Tensor] | None = None
    _uncalibrated: tuple[str, ...] = ()  # adaptive sites with a balance or no range: dynamic ones
    is_narrow = True  # see ``plan.ON``

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.inner: Callable[..., Any] | None = None  # an instance's own forward
        self.acts = False  # whether it has become the module's forward
        self.setups: list[Setup] = []
        # Copies of the flags in the buffers, so that a step need not read the device.
        self.active: Setup | None = None
        self.ranges_fixed = self.statistics_fixed = False
        self._version: Any = None
        self._input_names = layers.input_names(module)
        self._slow_path = layers.slow_path(module)
        self._turns: dict[int, tuple[int, Any]] = {}  # by thread: calls so far, and their scope

    def __getstate__(self) -> dict[str, Any]:
        reset: dict[str, Any] = {"_version": None, "seen_in_eval": None, "_turns": {}}
        return {**vars(self), **reset, "_needs": needs_release_0_2}

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Trainers read the signature of ``forward``."""
        return self.inner or types.MethodType(type(self.module).forward, self.module)

    @property
    def __code__(self) -> types.CodeType:
        """``torch.export`` reads it."""
        return type(self.module).forward.__code__

    def overrides(self) -> dict[str, Any]:
        """The attributes that it sets on its module."""
        return {
            "forward": self,
            "_apply": self.convert,
            "_replicate_for_data_parallel": self.replicate,
            "__prepare_scriptable__": _refuse_scripting,
        }

    def replicate(self) -> nn.Module:
        """For ``DataParallel``, whose replica would otherwise run the original's weights."""
        twin = copy.copy(self)
        twin.module = type(self.module)._replicate_for_data_parallel(self.module)
        vars(twin.module).update({**twin.overrides(), ATTRIBUTE: twin})
        return twin.module

    def convert(self, *args: Any, **kwargs: Any) -> nn.Module:
        """For ``to`` and ``half``: its buffers follow the device, but stay float32."""
        buffers = self.module._buffers
        before = {key: self.buffer(key) for key in buffers if key.startswith(PREFIX)}
        type(self.module)._apply(self.module, *args, **kwargs)
        for key, exact in before.items():
            if (moved := self.buffer(key)).dtype != exact.dtype:
                buffers[key] = exact.to(moved.device)
        return self.module

    def buffer(self, key: str) -> Tensor:
        return self.module._buffers[key]  # type: ignore[return-value]

    def refresh(self, force: bool = False) -> None:
        """Follow the buffers, which loading or averaging may have changed."""
        flags = [self.buffer(setup.key) for setup in self.setups]
        version = [(id(f), None if f.is_inference() else f._version) for f in flags]
        if not force and version == self._version:
            return
        self._version, self.active = version, None
        self.ranges_fixed = self.statistics_fixed = False
        for setup, flag in zip(self.setups, flags, strict=True):
            on, ranges, statistics = [0, 0, 0] if flag.is_meta else flag.tolist()
            if on:
                self.active, self.is_narrow = setup, on > 0
                self.ranges_fixed, self.statistics_fixed = ranges > 0, statistics > 0
        sites = self.active.plan.sites if self.active else {}
        adaptive = [name for name, site in sites.items() if site.format.adaptive]
        self._uncalibrated = tuple(
            name
            for name in adaptive
            if self.setup.plan.balanced or not grid.has_seen_data(self.range_of(name))
        )

    # What it does now

    @property
    def setup(self) -> Setup:
        assert self.active is not None
        return self.active

    def format_of(self, name: str) -> Format:
        form = self.setup.plan.sites[name].format
        form = form.by_token(symmetric=self.is_narrow) if name in self._uncalibrated else form
        is_narrow = self.is_narrow and form.dynamic and form.symmetric
        return dataclasses.replace(form, narrow=True) if is_narrow else form

    def range_of(self, name: str) -> Tensor:
        return self.buffer(range_key(name, self.setup.plan.sites[name]))

    def ranges(self) -> dict[str, Tensor]:
        """The ranges of the static sites that are on."""
        sites = self.active.plan.sites if self.active else {}
        return {name: self.range_of(name) for name in sites if not self.format_of(name).dynamic}

    def activations(self) -> dict[str, Activation]:
        """The sites that round. A static one that has seen no data does not."""
        found = {}
        for name, site in self.active.plan.sites.items() if self.active else ():
            if (form := self.format_of(name)).dynamic:
                found[name] = Activation(form, None, None)
            elif grid.has_seen_data(observed := self.range_of(name)):
                found[name] = Activation(
                    form, site.axis, grid.activation_grid(observed, form, 0, 1)
                )
        return found

    def balance(self, setup: Setup) -> Tensor | None:
        return self.buffer(BALANCE).exp2() if setup.plan.balanced else None

    def weight_grid(self, setup: Setup, path: str, weight: Tensor) -> grid.Grid:
        form, norm = setup.plan.weights[path], setup.plan.norm
        axis = output_axis(layers.holder_of(self.module, path)[0])
        balance = self.balance(setup)
        if path in setup.plan.pinned:
            scale, zero = map(self.buffer, pin_keys(path))
            return grid.pinned_grid(scale, zero, form, axis)._replace(balance=balance)
        gain = None if norm is None else layers.gain_of(setup.links[norm])
        weight = weight.detach() if balance is None else weight.detach() * balance
        return grid.weight_grid(weight, form, axis, gain)._replace(balance=balance)

    def observe(self, name: str, values: Tensor) -> None:
        """In training mode, move a static site's range towards that of ``values``."""
        training, site = self.module.training, self.setup.plan.sites[name]
        if not training and self.seen_in_eval is None:
            return
        # When compiled, the flag in the buffer decides, so that nothing recompiles.
        # Gradient checkpointing runs a forward again during the backward pass.
        if not is_dynamo_compiling() and (self.ranges_fixed or in_backward_pass()):
            return
        if training:
            self.move_range(name, grid.range_of_batch(values, site.axis))
        elif self.seen_in_eval is not None:
            self.seen_in_eval[name] = grid.range_of_batch(values, site.axis)

    def move_range(self, name: str, batch: Tensor) -> None:
        form, fixed = self.setup.plan.sites[name].format, self.buffer(self.setup.key)[1]
        grid.move_range_(self.range_of(name), batch, form, fixed)

    # A call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.module.training and not is_tracing():
            self.refresh()
        setup = self.active
        if setup is None or self.suspended:
            return self._run({}, args, kwargs)
        if not setup.plan.repeats:
            return self._run_quantized(setup, args, kwargs)
        found = [quantizer_of(setup.links[name]) for name in setup.plan.repeats]
        counted = [quantizer for quantizer in found if quantizer is not None]
        for quantizer in counted:
            quantizer.is_counted, quantizer._turns[_thread()] = True, (0, _scope())
        try:
            return self._run_quantized(setup, args, kwargs)
        finally:
            for quantizer in counted:
                quantizer._turns.pop(_thread(), None)

    def _take_turn(self) -> tuple[int, Any]:
        """The number of this call within its parent's, and the checkpoint scope of that count."""
        if _thread() in self._turns:
            turn, scope = self._turns[_thread()]
            self._turns[_thread()] = turn + 1, scope
            return turn, scope
        is_lost = self.is_counted and not is_dynamo_compiling() and in_backward_pass()
        return 0, "unknown" if is_lost else _scope()

    def _run_quantized(self, setup: Setup, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        turn, scope = self._take_turn()
        quantize = functools.partial(self._quantize, turn, scope)
        changes: dict[str, Any] = dict(self._slow_path)
        for path in setup.plan.weights:
            weight = getattr(*layers.holder_of(self.module, path))
            with bypassed(weight):
                changes[path] = self.rounding.weight(self, path, weight)
        if isinstance(self.module, BatchNorm) and self.statistics_fixed:
            changes["training"] = False
        given = args[0] if args else None
        args, kwargs = self._quantize_inputs(quantize, args, kwargs)
        rounded = args[0] if args and args[0] is not given else None
        version = _version_of(rounded)
        if setup.plan.rewrites:
            with self._interception(setup.plan, quantize, args, kwargs):
                result = self._run(changes, args, kwargs)
        elif OUT_PROJ in setup.plan.sites:
            with AttentionInterception(quantize):
                result = self._run(changes, args, kwargs)
        else:
            result = self._run(changes, args, kwargs)
        if rounded is not None and given is not None and self._has_changed(rounded, version):
            given.copy_(rounded)  # the layer has changed a copy of its input
            result = given if result is rounded else result
        if type(result) is tuple and result:  # attention also returns its weights
            return (quantize("output", result[0]), *result[1:])
        return quantize("output", result)

    def _has_changed(self, values: Tensor, version: int | None) -> bool:
        """Whether the layer wrote to ``values``. Without a version counter, ``inplace`` tells."""
        if version is None:
            return bool(getattr(self.module, "inplace", False))
        return version != _version_of(values)

    def _interception(self, plan: Plan, quantize: Quantize, args: Any, kwargs: Any) -> Interception:
        functions = plan.functions or self._complete_old_plan(plan, args, kwargs)
        if not is_dynamo_compiling():
            watch_children(self.module, functions)
        return Interception(self.module, functions, quantize)

    @uncompiled
    def _complete_old_plan(self, plan: Plan, args: Any, kwargs: Any) -> Any:
        """The plans in the first release's pickles do not say where their functions are."""
        plan.functions = functions_for_call(self.module, args, kwargs)
        watch_children(self.module, plan.functions)
        return plan.functions

    def _quantize_inputs(
        self, quantize: Quantize, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        rounded = list(args)
        for position, name in enumerate(self._input_names):
            place = f"input{position}"
            if position < len(args):
                # Attention picks its kernel by whether query, key and value are one tensor.
                same = position > 0 and args[position] is args[position - 1]
                rounded[position] = (
                    rounded[position - 1] if same else quantize(place, args[position])
                )
            elif name in kwargs:
                kwargs = {**kwargs, name: quantize(place, kwargs[name])}
        return tuple(rounded), kwargs

    def _run(self, changes: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inner, module = self.inner, self.module
        if inner is not None:
            return layers.run_in_place(module, changes, lambda _: inner(*args, **kwargs))
        forward = type(module).forward
        return layers.run_on_stand_in(module, changes, lambda twin: forward(twin, *args, **kwargs))

    def _quantize(self, turn: int, scope: Any, place: str, values: Any) -> Any:
        name = site_name(place, turn)
        if name not in self.setup.plan.sites or not isinstance(values, Tensor):
            return values
        if not values.is_floating_point() or (not torch.jit.is_tracing() and values.numel() == 0):  # type: ignore[attr-defined,no-untyped-call]
            return values
        if scope == _scope():
            with bypassed(values):
                return self.rounding.activation(self, name, values)
        # A checkpoint that began later will repeat this call where its site cannot be known.
        # Both passes must compute the same, so neither rounds.
        if not self.format_of(name).dynamic:
            self.observe(name, values)
        return values


def _thread() -> int:
    return 0 if is_dynamo_compiling() else threading.get_ident()


def _scope() -> Any:
    """The compiler recomputes its own graph, with the rounding in it."""
    return None if is_dynamo_compiling() else checkpoint_scope()


def _version_of(values: Tensor | None) -> int | None:
    if values is None or is_tracing() or values.is_inference():
        return None
    return values._version


def _refuse_scripting() -> NoReturn:
    raise UserError(
        "torch.jit.script cannot compile a quantized model: use torch.jit.trace, torch.export "
        "or export_onnx"
    )
