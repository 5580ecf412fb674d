"""Tracing one module's ``forward`` with ``torch.fx``, its children left as calls."""

from __future__ import annotations

import builtins
import copy
import dis
import inspect
import itertools
import operator
import random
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
    """``graph`` shows the data flow. With an ``obstacle`` it cannot stand in for the code."""

    graph: fx.Graph | None
    obstacle: str | None = None


def in_place(name: str, target: Any, other: Any) -> Any:
    return getattr(operator, name)(target, other)


class _Value(fx.Proxy):
    """Unlike fx's own proxy, it keeps ``+=`` apart from ``+``."""


for _name in ("iadd", "isub", "imul", "itruediv"):
    setattr(
        _Value,
        f"__{_name}__",
        lambda self, other, name=_name: self.tracer.create_proxy(
            "call_function", in_place, (name, self, other), {}
        ),
    )


def _numeric_modes() -> tuple[bool, int]:
    torch.autocast_increment_nesting()
    return torch.is_grad_enabled(), torch.autocast_decrement_nesting()


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, arguments: Any) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self._arguments = arguments
        self._modes = _numeric_modes()

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True

    def proxy(self, node: fx.Node) -> fx.Proxy:
        if _numeric_modes() != self._modes:
            self.obstacle = "its forward switches autocast or gradients"
        return _Value(node, self)

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, torch.device) or (isinstance(a, dict) and type(a) is not dict):
            self.obstacle = f"its forward uses a {type(a).__name__}"
        return super().create_arg(a)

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
        value.node.meta["is_tensor"] = part == TENSOR
        return value


def _isinstance(value: Any, classes: Any) -> bool:
    """A proxy is no tensor, so the built-in would send the trace down the wrong branch."""
    if not builtins.isinstance(value, fx.Proxy) or classes is fx.Proxy:
        return builtins.isinstance(value, classes)
    if value.node.meta.get("is_tensor"):
        return issubclass(Tensor, classes)
    raise fx.proxy.TraceError("it tests the type of a value")


def _random_state() -> tuple[Any, ...]:
    return torch.get_rng_state(), random.getstate(), np.random.get_state()


@contextmanager
def _tracing(forward: Callable[..., Any], tracer: _Tracer) -> Iterator[None]:
    names = getattr(inspect.unwrap(forward), "__globals__", {})
    ours = names.setdefault("isinstance", _isinstance) is _isinstance
    before = _random_state()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        if ours:
            del names["isinstance"]
        after = _random_state()
        same = torch.equal(before[0], after[0]) and before[1] == after[1]
        if not (same and all(map(np.array_equal, before[2], after[2]))):
            tracer.obstacle = "its forward draws random numbers in Python"
            torch.set_rng_state(before[0])
            random.setstate(before[1])
            np.random.set_state(before[2])


def _contents(module: nn.Module) -> list[Any]:
    """The identities of its attributes, and of the items of those that are collections."""

    def items(value: Any) -> Any:
        if isinstance(value, (list, set, dict)):
            return list(map(id, value.values() if isinstance(value, dict) else value))
        return id(value)

    return [(name, items(value)) for name, value in vars(module).items()]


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
    own = {k: copy.copy(v) for k, v in vars(module).items() if isinstance(v, (list, set, dict))}
    twin = stand_in(module, {**own, "training": training})
    before, tracer = _contents(twin), _Tracer(arguments)
    try:
        with _tracing(type(module).forward, tracer):
            graph = tracer.trace(twin)
    except Exception as error:  # whatever the user's code makes of a proxy
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].split(". ")[0]
        return Trace(None, f"torch.fx cannot trace it: {reason[:100]}")
    if _contents(twin) != before:
        return Trace(graph, "its forward stores a value or makes a constant tensor")
    return Trace(graph, tracer.obstacle)
