"""The table of fusions: subgraphs that exporters write for what one rule computes better.

A pattern is a tree. ``("Erf", p)`` matches that operator with an input that matches ``p``, and
``("Add", p, q)`` and ``("Mul", p, q)`` take their inputs in either order. A string matches any
value, which must be the same wherever the string recurs. A number matches a constant that is
close to it, and a list matches if any of its patterns does.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from recipemgr.engine.graph.nodes import Node, make_node
from recipemgr.engine.graph.reading import Graph

Pattern: TypeAlias = "str | float | tuple[Any, ...] | list[Any]"
_Bindings = Mapping[str, str]


class Fusion(NamedTuple):
    """A pattern, and the operator that takes its place, with its inputs and attributes."""

    pattern: Pattern
    op: str
    inputs: Sequence[str]
    attributes: Mapping[str, Any] = {}


def _times(pattern: Pattern, factor: float) -> Pattern:
    return [("Mul", pattern, factor), ("Div", pattern, 1 / factor)]


def _product(a: Pattern, b: Pattern, c: Pattern) -> Pattern:
    return [("Mul", ("Mul", a, b), c), ("Mul", ("Mul", a, c), b), ("Mul", ("Mul", b, c), a)]


def _gelu(step: Pattern) -> Pattern:
    return _product("x", ("Add", step, 1), 0.5)


_CUBE = [("Pow", "x", 3), ("Mul", ("Mul", "x", "x"), "x")]
_CUBIC = ("Add", "x", _times(_CUBE, 0.044715))
_CENTERED = ("Sub", "x", ("ReduceMean", "x"))
_VARIANCE = ("ReduceMean", [("Pow", _CENTERED, 2), ("Mul", _CENTERED, _CENTERED)])

FUSIONS = (
    Fusion(_gelu(("Erf", _times("x", math.sqrt(0.5)))), "Gelu", ["x"]),
    Fusion(
        _gelu(("Tanh", _times(_CUBIC, math.sqrt(2 / math.pi)))),
        "Gelu",
        ["x"],
        {"approximate": "tanh"},
    ),
    Fusion(
        ("Div", _CENTERED, ("Sqrt", ("Add", _VARIANCE, "epsilon"))), "Standardize", ["x", "epsilon"]
    ),
    Fusion(("Mul", "x", ("Sigmoid", "x")), "Swish", ["x"]),
    Fusion(("Where", ("IsNaN", "weights"), 0, "weights"), "ZeroIfNaN", ["weights"]),
)


def fused_forms(node: Node, graph: Graph) -> Iterator[Node]:
    """Yield, for each pattern that ends in ``node``, one node that computes the same output."""
    for fusion in FUSIONS:
        for found in _matches(fusion.pattern, node.outputs[0], {}, graph):
            inputs = [found[name] for name in fusion.inputs]
            fused = make_node(fusion.op, inputs, node.outputs[0], **fusion.attributes)
            fused.name = node.name
            yield fused


def _matches(pattern: Pattern, name: str, found: _Bindings, graph: Graph) -> Iterator[_Bindings]:
    if isinstance(pattern, list):
        for choice in pattern:
            yield from _matches(choice, name, found, graph)
    elif isinstance(pattern, str):
        if _same(found.get(pattern, name), name, graph):
            yield {**found, pattern: name}
    elif isinstance(pattern, tuple):
        op, *operands = pattern
        node = graph.producers.get(name)
        if node and node.op == op and (op != "ReduceMean" or _is_along_last_axis(node, graph)):
            orders = [node.inputs, node.inputs[::-1]] if op in ("Add", "Mul") else [node.inputs]
            for inputs in orders:
                yield from _all_match(list(zip(operands, inputs, strict=False)), found, graph)
    elif _is_close(name, pattern, graph):
        yield found


def _is_close(name: str, number: float, graph: Graph) -> bool:
    constant = graph.constants.get(
        graph.quantized[name].inputs[0] if name in graph.quantized else name
    )
    if constant is None or constant.shape not in ((), (1,)):
        return False
    return math.isclose(graph.constant(name).item(), number, rel_tol=1e-5)


def _all_match(
    pairs: Sequence[tuple[Pattern, str]], found: _Bindings, graph: Graph
) -> Iterator[_Bindings]:
    if not pairs:
        yield found
        return
    for more in _matches(*pairs[0], found, graph):
        yield from _all_match(pairs[1:], more, graph)


def _same(first: str, second: str, graph: Graph) -> bool:
    """Tell whether two values are one. Each user of a dequantized value has its own dequantizer."""
    a, b = graph.producers.get(first), graph.producers.get(second)
    if a and b and a.op == "DequantizeLinear":
        return (a.signature, a.inputs) == (b.signature, b.inputs)
    return first == second


def _is_along_last_axis(node: Node, graph: Graph) -> bool:
    name = node.input(1)
    axes = graph.constant(name).tolist() if graph.is_constant(name) else node.attributes.get("axes")
    return axes == [-1] and bool(node.attributes.get("keepdims", 1))
