"""A costly function of one byte, such as a quantized SiLU, becomes a table of its 256 values."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from recipemgr.engine.kernels.formulas import Apply, Expression, LookupTable, apply, in_order
from recipemgr.engine.kernels.sizes import typical
from recipemgr.engine.kernels.views import View
from recipemgr.engine.lowering.algebra import add, bounds_of, real

_COSTLY = frozenset(("exp", "erf", "tanh"))
_ROUNDINGS = {"round": np.float32, "to_integer": np.int32}
_RESULT_TYPES = {**_ROUNDINGS, "multiply": np.float32, "divide": np.float32}
_WORTH_A_TABLE = 2048  # elements


class _Byte(NamedTuple):
    """A view of bytes, or clipped floats that are rounded to at most 256 integers."""

    source: View | Apply
    lowest: int


def tabulated(expression: Expression, store: Callable[[Expression, DTypeLike], View]) -> Expression:
    """``expression`` with look-ups in tables, whose entries ``store`` computes beforehand."""
    if typical(math.prod(expression.shape)) < _WORTH_A_TABLE or not _is_costly(expression):
        return expression
    depends_on = _dependencies(expression)
    new: dict[int, Expression] = {}

    def rewritten(node: Expression) -> Expression:
        if id(node) not in new:
            new[id(node)] = rewrite(node) if isinstance(node, Apply) else node
        return new[id(node)]

    def rewrite(node: Apply) -> Expression:
        byte, *others = depends_on[id(node)] or [None]
        if byte and not others and node.operation in _RESULT_TYPES:
            entries = _for_each_value(node, byte)
            if _is_costly(entries) and byte.source.shape == node.shape:
                index = rewritten(byte.source)
                index = index if isinstance(index, View) else apply("to_integer", index)
                index = add(index, np.array(-byte.lowest, np.int32))
                dtype = _RESULT_TYPES[node.operation]
                found = apply("look_up", index, LookupTable(store(entries, dtype)))
                return apply("bits_as_float", found) if dtype == np.float32 else found
        return apply(node.operation, *map(rewritten, node.arguments))

    return rewritten(expression)


def _is_costly(expression: Expression) -> bool:
    nodes = in_order(expression)
    return any(isinstance(node, Apply) and node.operation in _COSTLY for node in nodes)


def _dependencies(expression: Expression) -> dict[int, set[_Byte | None]]:
    """For each node, the earliest bytes that decide it, and None if anything else does."""
    found: dict[int, set[_Byte | None]] = {}
    for node in in_order(expression):
        own: set[_Byte | None] = {None}
        if isinstance(node, Apply):
            own = set().union(*(found[id(argument)] for argument in node.arguments))
            if (len(own) > 1 or None in own) and (byte := _rounded_byte(node)):
                own = {byte}
        elif isinstance(node, View) and node.dtype.itemsize == 1:
            own = {_Byte(node, -128 if node.dtype == np.int8 else 0)}
        elif isinstance(node, np.ndarray) and node.size == 1:
            own = set()
        found[id(node)] = own
    return found


def _rounded_byte(node: Apply) -> _Byte | None:
    source = node.arguments[0]
    if node.operation not in _ROUNDINGS or not isinstance(source, Apply):
        return None
    low, high = np.rint(bounds_of(source))
    return _Byte(source, int(low)) if 0 <= high - low < 256 and abs(low) < 2**16 else None


def _for_each_value(expression: Apply, byte: _Byte) -> Expression:
    """Make a table whose entry ``i`` is the expression's value at the byte's ``lowest + i``."""
    values = np.arange(256, dtype=np.int32) + byte.lowest

    @functools.cache
    def applied(node: Apply) -> Expression:
        return apply(node.operation, *map(replaced, node.arguments))

    def replaced(node: Expression) -> Expression:
        if isinstance(node, View):
            return values
        if isinstance(node, Apply):
            return real(values) if node is byte.source else applied(node)
        return node.reshape(()) if isinstance(node, np.ndarray) else node

    return replaced(expression)
