"""Rounding the operands of functions as the user's own ``forward`` calls them."""

from __future__ import annotations

import types
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from recipemgr.model.torch_compat import DisableTorchFunction, function_modes
from recipemgr.quantization import operations
from recipemgr.quantization.plan import OUT_PROJ, Functions

Quantize = Callable[[str, Any], Any]


class Interception(TorchFunctionMode):
    """Rounds operands during one call of a module, except while one of its children runs."""

    def __init__(self, module: nn.Module, functions: Functions, quantize: Quantize) -> None:
        super().__init__()
        self._operands, self._quantize = functions.operands, quantize
        self._children = children_of(module, functions)
        self._position = operations.Position(module.training)
        self._depth = 0

    def enter(self) -> None:
        self._depth += 1

    def leave(self, child: nn.Module) -> None:
        self._depth -= 1
        if self._depth == 0:
            for path, known in self._children:
                # Where a model shares a module, torch.export calls proxies of its children.
                if known is child or (not is_dynamo_compiling() and vars(known) is vars(child)):
                    self._position.child = path
                    break

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._depth == 0:
            name = getattr(func, "__name__", "")
            if operation := operations.operation_named(name, args, kwargs):
                given = operations.operands_in(operation, args, kwargs)
                key = self._position.next(operation, given, _is_tensor)
                if key in self._operands:
                    rounded = self._rounded(given, self._operands[key])
                    if name in operations.IN_PLACE and rounded[0] is not given[0]:
                        rounded[0] = given[0].copy_(rounded[0])
                    args, kwargs = operations.with_operands(operation, args, kwargs, rounded)
        return func(*args, **kwargs)

    def _rounded(self, operands: list[Tensor], places: list[str] | str) -> list[Tensor]:
        places = [places] * len(operands) if isinstance(places, str) else places
        return [
            self._quantize(places[index], operand) if index < len(places) else operand
            for index, operand in enumerate(operands)
        ]


class AttentionInterception(TorchFunctionMode):
    """Rounds the input of ``MultiheadAttention.out_proj``, a layer that is never called."""

    def __init__(self, quantize: Quantize) -> None:
        super().__init__()
        self._quantize = quantize

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.multi_head_attention_forward:
            weight = (self._quantize, args[_OUT_PROJ_WEIGHT])
            func, args = (
                _attention,
                (*args[:_OUT_PROJ_WEIGHT], weight, *args[_OUT_PROJ_WEIGHT + 1 :]),
            )
        return func(*args, **(kwargs or {}))


def _out_proj(values: Tensor, weight: tuple[Quantize, Tensor], bias: Tensor | None) -> Tensor:
    return functional.linear(weight[0](OUT_PROJ, values), weight[1], bias)


# No mode sees inside torch's attention. This is the same code, with its one ``linear`` replaced.
_attention = types.FunctionType(
    functional.multi_head_attention_forward.__code__,
    {**vars(functional), "linear": _out_proj, "has_torch_function": lambda _: False},
    argdefs=functional.multi_head_attention_forward.__defaults__,
)
_OUT_PROJ_WEIGHT = _attention.__code__.co_varnames.index("out_proj_weight")


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def children_of(module: nn.Module, functions: Functions) -> list[tuple[str, nn.Module]]:
    """The modules that it calls, as they are now: some may have been replaced or removed."""
    found = []
    for path in functions.children:
        child: Any = module
        for name in path.split("."):
            child = getattr(child, name, None)
        if isinstance(child, nn.Module):
            found.append((path, child))
    return found


def watch_children(module: nn.Module, functions: Functions) -> None:
    """Hook the children, once, so that an ``Interception`` knows when they run."""
    for _, child in children_of(module, functions):
        if _entering not in child._forward_pre_hooks.values():
            child.register_forward_pre_hook(_entering, prepend=True)
            child.register_forward_hook(_leaving, always_call=True)


def stop_watching(child: nn.Module) -> None:
    for hooks in (child._forward_pre_hooks, child._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook in (_entering, _leaving)]:
            del hooks[key]
            child._forward_hooks_always_called.pop(key, None)


def bypassed(values: Tensor) -> AbstractContextManager[Any]:
    """Spares the rounding of ``values`` the detour through a parent's idle ``Interception``."""
    is_plain = not is_dynamo_compiling() and type(values) in (Tensor, nn.Parameter)
    if is_plain and all(isinstance(mode, Interception) for mode in function_modes()):
        return DisableTorchFunction()
    return nullcontext()


def _innermost() -> Interception | None:
    for mode in reversed(function_modes()):
        if isinstance(mode, Interception):
            return mode
    return None


def _entering(child: nn.Module, args: Any) -> None:
    if (mode := _innermost()) is not None:
        mode.enter()


def _leaving(child: nn.Module, args: Any, output: Any) -> None:
    if (mode := _innermost()) is not None:
        mode.leave(child)
