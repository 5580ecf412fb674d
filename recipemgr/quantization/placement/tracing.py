"""Tracing one module's ``forward`` with ``torch.fx``, its children left as calls.

A trace only advises, so it may miss a branch or a ``with`` block. It must leave no mark.
"""

from __future__ import annotations

import builtins
import copy
import dataclasses
import dis
import inspect
import itertools
import random
import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from recipemgr.quantization.layers import stand_in

TENSOR, NUMBER, OBJECT = ("tensor",), ("number",), ("object",)
_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_COLLECTIONS = {"list": list, "tuple": tuple}


def outline(value: Any, leaves: list[Any]) -> Any:
    """What a trace takes as given of some arguments. The rest is appended to ``leaves``."""
    if value is None or isinstance(value, (bool, str)):
        return value
    if type(value) in (list, fx.immutable_collections.immutable_list):
        return ("list", *[outline(item, leaves) for item in value])
    if type(value) is tuple:
        return ("tuple", *[outline(item, leaves) for item in value])
    if type(value) in (dict, fx.immutable_collections.immutable_dict):
        return ("dict", *[(key, outline(item, leaves)) for key, item in value.items()])
    leaves.append(value)
    if isinstance(value, (Tensor, fx.Node)):
        return TENSOR
    return NUMBER if isinstance(value, (int, float, torch.SymInt)) else OBJECT


def usual_outline(module: nn.Module) -> Any:
    """A tensor for each argument that has no default."""
    arguments = list(inspect.signature(type(module).forward).parameters.values())[1:]
    positional = [a for a in arguments if a.kind in (a.POSITIONAL_ONLY, a.POSITIONAL_OR_KEYWORD)]
    count = max(1, sum(a.default is a.empty for a in positional))
    return ("tuple", ("tuple", *[TENSOR] * count), ("dict",))


@dataclass
class Trace:
    """The data flow, or the obstacle that hides it."""

    graph: fx.Graph | None
    obstacle: str | None = None


class _Value(fx.Proxy):
    """Unlike fx's own proxy, it knows how many parts ``chunk`` gives."""

    def _parts(self) -> int | None:
        count = self.node.args[1] if len(self.node.args) > 1 else None
        is_chunk = self.node.target in ("chunk", torch.chunk)
        return count if is_chunk and isinstance(count, int) else None

    def __len__(self) -> int:
        if (count := self._parts()) is None:
            raise fx.proxy.TraceError("it takes the length of a value")
        return count


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True
    trace_asserts = True

    def __init__(self, arguments: Any) -> None:
        super().__init__()
        self._arguments = arguments

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Value(node, self)

    def iter(self, obj: Any) -> Iterator[Any]:
        count = obj._parts() if isinstance(obj, _Value) else None
        return super().iter(obj) if count is None else iter([obj[i] for i in range(count)])

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        args, kwargs = self._placeholders(self._arguments)
        return (lambda: root_fn(self.root, *args, **kwargs)), []

    def _placeholders(self, part: Any) -> Any:
        if not isinstance(part, tuple):
            return part
        kind, *items = part
        if kind == "dict":
            return {key: self._placeholders(item) for key, item in items}
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](map(self._placeholders, items))
        value = self.create_proxy("placeholder", f"argument_{len(self.graph.nodes)}", (), {})
        value.node.meta["outline"] = part
        return value


def _isinstance(value: Any, classes: Any) -> bool:
    """A proxy is no tensor, so the built-in would send the trace down the wrong branch."""
    if not builtins.isinstance(value, fx.Proxy) or classes is fx.Proxy:
        return builtins.isinstance(value, classes)
    if value.node.meta.get("outline") == TENSOR:
        return issubclass(Tensor, classes)
    raise fx.proxy.TraceError("it tests the type of a value")


@contextmanager
def _tracing(forward: Callable[..., Any]) -> Iterator[None]:
    names = getattr(inspect.unwrap(forward), "__globals__", {})
    ours = names.setdefault("isinstance", _isinstance) is _isinstance
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            yield
    finally:
        if ours:
            del names["isinstance"]
        random.setstate(python)
        np.random.set_state(numpy)


def _scratch_copy(module: nn.Module, copies: dict[nn.Module, nn.Module]) -> nn.Module:
    """A copy for a trace to write on. It shares the tensors, and no module or collection."""
    if module not in copies:
        twin = copies[module] = stand_in(module, {})
        for name, value in vars(module).items():
            is_record = dataclasses.is_dataclass(value) and not isinstance(value, (type, nn.Module))
            if is_record or isinstance(value, (list, set, dict, types.SimpleNamespace)):
                vars(twin)[name] = copy.copy(value)
        for name, child in module._modules.items():
            if child is not None and not isinstance(child, torch.jit.ScriptModule):
                twin._modules[name] = _scratch_copy(child, copies)
    return copies[module]


def attribute_reads(module: nn.Module) -> Iterator[str]:
    """The parameters that code which cannot be traced names, as in ``self.tokens.weight.T``."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    methods = ["forward"]
    for name in methods:  # it grows by the methods that these call
        steps = dis.get_instructions(inspect.unwrap(getattr(type(module), name)))
        for loads, run in itertools.groupby(steps, lambda step: step.opname in _LOADS):
            chain = [step.argval for step in run]
            if not loads:
                continue
            method = getattr(type(module), chain[0], None)
            if inspect.isfunction(method) and chain[0] not in (*methods, *vars(nn.Module)):
                methods.append(chain[0])
            if chain[-1] not in ("dtype", "device", "shape", "size"):
                yield from parameters.keys() & set(itertools.accumulate(chain, "{}.{}".format))


def trace(module: nn.Module, arguments: Any, training: bool) -> Trace:
    """Trace for arguments of the given ``outline``. The module is left as it was."""
    twin = _scratch_copy(module, {})
    twin.training = training
    try:
        with _tracing(type(module).forward):
            return Trace(_Tracer(arguments).trace(twin))
    except Exception as error:  # whatever the user's code makes of a proxy
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].split(". ")[0]
        return Trace(None, f"torch.fx cannot trace it: {reason[:100]}")
