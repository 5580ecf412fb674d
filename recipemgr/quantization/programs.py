"""A module's ``forward``, written anew so that its adds, cats and pools get rounded inputs.

The new code calls the module's present children, so their hooks run and they can be replaced.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx, nn

from recipemgr.model.torch_compat import uncompiled
from recipemgr.quantization.operations import name_operands, operands_of
from recipemgr.quantization.tracing import Trace, outline, trace

Program = Callable[..., Any]  # (module, quantize, *leaves of the arguments)

_MOST_PROGRAMS = 32
_PLAIN = (bool, int, float, str, type(None))


def _is_plain(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_is_plain, value))
    return type(value) in _PLAIN


def _frozen(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return tuple([_frozen(item) for item in value])
    return value if isinstance(value, _PLAIN) else "set"


class Programs:
    """One program for each way of calling a module and each state of its Python attributes."""

    def __init__(self, module: nn.Module) -> None:
        unread = set(vars(nn.Module()))
        self._watched = [k for k, v in vars(module).items() if k not in unread and _is_plain(v)]
        self._known: list[tuple[Any, Program | None]] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> Programs:
        twin = object.__new__(Programs)
        twin._watched, twin._known = self._watched, list(self._known)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_known": []}  # generated code does not pickle

    def _case(self, module: nn.Module, arguments: Any, training: bool) -> Any:
        values = [_frozen(getattr(module, name, None)) for name in self._watched]
        lengths = [
            -1 if m is None else len(m._modules) * _is_list(m) for m in module._modules.values()
        ]
        return (training, arguments, values, lengths)

    def learn(self, module: nn.Module, arguments: Any, training: bool, traced: Trace) -> None:
        case = self._case(module, arguments, training)
        if all(case != known for known, _ in self._known):
            self._known = [*self._known[-_MOST_PROGRAMS:], (case, _write(traced, module))]

    def find(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Program | None, list[Any]]:
        leaves: list[Any] = []
        arguments = outline((args, kwargs), leaves)
        case = self._case(module, arguments, module.training)
        for known, program in self._known:
            if known == case:
                return program, leaves
        return self._trace(module, arguments), leaves

    @uncompiled
    def _trace(self, module: nn.Module, arguments: Any) -> Program | None:
        self.learn(module, arguments, module.training, trace(module, arguments, module.training))
        return self._known[-1][1]


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, (nn.ModuleList, nn.ModuleDict))


def _write(traced: Trace, module: nn.Module) -> Program | None:
    if traced.graph is None or traced.obstacle:
        return None
    graph = fx.Graph()
    quantize = graph.placeholder("quantize")
    graph.output(graph.graph_copy(traced.graph, {}))
    for node, names in name_operands(graph, module).items():
        with graph.inserting_before(node):
            for operand, name in zip(operands_of(node), names, strict=True):
                if isinstance(operand, fx.Node):
                    rounded = graph.call_method("__call__", (quantize, name, operand))
                    node.replace_input_with(operand, rounded)
    code = graph.python_code("self")
    scope = dict(code.globals)
    exec(compile(code.src, f"<quantized {type(module).__name__}>", "exec"), scope)
    program: Program = scope["forward"]
    return program
