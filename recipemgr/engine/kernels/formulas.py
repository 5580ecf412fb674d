"""Elementwise arithmetic that is fused into a kernel.

A bias, an activation, a residual and a requantization are no special cases: together they are
one expression, which the kernel evaluates on its result while that is still in registers.
Its terms:

- An *expression* is a tree of operations. Its leaves are views, constants and at most one
  *producer*, which stands for the result of the kernel that the expression is fused into.
- A *formula* is an expression as a list of instructions, without sizes, addresses or values. It is
  part of a kernel's spec, so that layers which differ only in those share their machine code.
- An *epilogue* is the formula that a kernel applies to its result before it stores it.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from recipemgr.engine.kernels.code import F32, I8, I32, I64, Code, Value, vector_of
from recipemgr.engine.kernels.functions import OPERATIONS
from recipemgr.engine.kernels.jit import Argument, KernelCall
from recipemgr.engine.kernels.sizes import is_symbolic
from recipemgr.engine.kernels.views import Array, Layout, Shape, View, broadcast_shapes

Work = list[list[KernelCall]]
"""The calls of one step, in parts that different threads may run at once."""

_ELEMENTS = {"float32": F32, "int32": I32, "uint8": I8, "int8": I8, "bool": I8}
DTYPES = frozenset(map(np.dtype, _ELEMENTS))


class Producer(abc.ABC):
    """The result of a kernel that is not yet called, so that more can be fused into it."""

    shape: Shape
    layout: Layout

    @abc.abstractmethod
    def work(self, expression: Expression, output: View) -> Work:
        """Make the kernel calls that write ``expression``, which uses this, to ``output``."""

    def moved(self, shape: Shape, layout: Layout) -> Producer | None:
        """Give the same matrix other axes, or return None if the kernel needs those it has."""
        return None


@dataclass(frozen=True, eq=False)
class Apply:
    """One of ``OPERATIONS``. Its arguments broadcast as in numpy."""

    operation: str
    arguments: tuple[Expression, ...]
    shape: Shape
    producer: Producer | None  # an expression has at most one


@dataclass(frozen=True)
class LookupTable:
    """The address of 256 elements of 32 bits, for ``look_up``."""

    entries: View
    shape: Shape = ()


Expression = Apply | Producer | View | Array | LookupTable


def producer_in(expression: Expression) -> Producer | None:
    if isinstance(expression, Apply):
        return expression.producer
    return expression if isinstance(expression, Producer) else None


def apply(operation: str, *arguments: Expression) -> Apply:
    shape = broadcast_shapes(*(argument.shape for argument in arguments))
    producers = {producer for argument in arguments if (producer := producer_in(argument))}
    if len(producers) > 1 or any(producer.shape != shape for producer in producers):
        raise ValueError("a kernel's result cannot be fused here")
    return Apply(operation, arguments, shape, producers.pop() if producers else None)


def views_in(expression: Expression) -> list[View]:
    return [leaf for leaf in in_order(expression) if isinstance(leaf, View)]


def substituted(expression: Expression, change: Callable[[Any], Expression]) -> Expression:
    """Rebuild ``expression``, with each view and each non-scalar array put through ``change``."""
    new: dict[int, Expression] = {}
    for node in in_order(expression):
        if isinstance(node, Apply):
            new[id(node)] = apply(node.operation, *(new[id(a)] for a in node.arguments))
        else:
            new[id(node)] = change(node) if _is_tensor(node) else node
    return new[id(expression)]


def replaced(expression: Expression, old: Expression, new: Expression) -> Expression:
    """Rebuild ``expression`` with ``new`` in the place of its node ``old``."""
    made = {id(old): new}
    for node in in_order(expression):
        if isinstance(node, Apply) and node is not old:
            made[id(node)] = apply(node.operation, *(made.get(id(a), a) for a in node.arguments))
    return made.get(id(expression), expression)


def _is_tensor(node: Expression) -> bool:
    return isinstance(node, View) or (isinstance(node, np.ndarray) and node.size > 1)


def in_order(expression: Expression) -> list[Expression]:
    """List each node of the expression once, after its arguments."""
    found: dict[int, Expression] = {}

    def visit(node: Expression) -> None:
        if id(node) not in found:
            for argument in node.arguments if isinstance(node, Apply) else ():
                visit(argument)
            found[id(node)] = node

    visit(expression)
    return list(found.values())


class Access(NamedTuple):
    """How a kernel walks a view: the stride of each loop, or None where an argument gives it."""

    dtype: str
    strides: tuple[int | None, ...]


def access_to(view: View) -> tuple[Access, list[Argument]]:
    """Split a view into what belongs to a kernel's spec and the arguments of its call.

    ``view`` has an axis for each loop of the kernel, and vectors lie along the last.
    """
    *outer, last = view.strides
    known = [stride if stride in (0, 4) else None for stride in outer]
    known.append(None if is_symbolic(last) or last > 2 * view.dtype.itemsize else last)
    given = [stride for stride, fixed in zip(view.strides, known, strict=True) if fixed is None]
    return Access(view.dtype.name, tuple(known)), [view, *given]


class Instruction(NamedTuple):
    """One step of a formula. ``source`` numbers its operands, or says what it reads."""

    operation: str
    source: tuple[int, ...] | Access | str


Formula = tuple[Instruction, ...]


def formula_of(
    expression: Expression, looped: Callable[[Any], View]
) -> tuple[Formula, list[Argument]]:
    """Turn an expression into a formula, and the arguments that its kernel takes.

    ``looped`` gives each tensor that is read as a view with the kernel's loops as axes.
    """
    numbers: dict[int, int] = {}
    formula: list[Instruction] = []
    arguments: list[Argument] = []
    for number, node in enumerate(in_order(expression)):
        numbers[id(node)] = number
        if isinstance(node, Apply):
            formula.append(
                Instruction(node.operation, tuple(numbers[id(a)] for a in node.arguments))
            )
        elif isinstance(node, Producer):
            formula.append(Instruction("result", ()))
        elif isinstance(node, LookupTable):
            formula.append(Instruction("table", "address"))
            arguments.append(node.entries)
        elif isinstance(node, View) or node.size > 1:
            access, given = access_to(looped(node))
            formula.append(Instruction("load", access))
            arguments += given
        else:
            scalar = node.astype(np.float32 if node.dtype.kind == "f" else np.int32).ravel()[0]
            formula.append(Instruction("scalar", scalar.dtype.name))
            arguments.append(scalar)
    return tuple(formula), arguments


def load_lanes(code: Code, dtype: str, address: Value, stride: Value | int) -> Value:
    """Load elements that are ``stride`` bytes apart, as floats or as 32-bit integers."""
    element, lanes, size = _ELEMENTS[dtype], code.target.lanes, np.dtype(dtype).itemsize
    wide = F32 if element == F32 else I32
    if stride == 0:
        return code.load(element, address).to(wide, dtype == "int8").splat()
    if stride == size:
        vector = code.load(vector_of(element, lanes), address)
    elif stride == 2 * size:
        vector = code.load(vector_of(element, 2 * lanes), address).shuffle(range(0, 2 * lanes, 2))
    else:
        vector = code.vector([code.load(element, address + stride * i) for i in range(lanes)])
    return vector.to(wide, dtype == "int8")


class Cursor:
    """A view inside a kernel. It takes the next arguments, as ``access_to`` lists them."""

    def __init__(self, code: Code, access: Access) -> None:
        self._code, self._dtype, self._base = code, access.dtype, code.argument()
        self._strides = [code.argument() if known is None else known for known in access.strides]

    def address(self, position: Sequence[Value], vector: int = 0) -> Value:
        address = self._base
        for index, stride in zip(position, self._strides, strict=True):
            if stride != 0:
                address += index * stride
        return address + self._strides[-1] * (vector * self._code.target.lanes)

    def load(self, position: Sequence[Value], vector: int) -> Value:
        address = self.address(position, vector)
        return load_lanes(self._code, self._dtype, address, self._strides[-1])

    def prefetch(self, position: Sequence[Value], vectors: int, to_write: bool = False) -> None:
        """Prefetch so many vectors from ``position`` on."""
        if isinstance(stride := self._strides[-1], int):
            size = stride * vectors * self._code.target.lanes
            self._code.prefetch(self.address(position), size, to_write)


class Evaluator:
    """A formula inside a kernel. It takes the next arguments, as ``formula_of`` lists them."""

    def __init__(self, code: Code, formula: Formula) -> None:
        self._formula = formula
        self.cursors: dict[int, Cursor] = {}
        self._scalars: dict[int, Value] = {}
        for number, (_, source) in enumerate(formula):
            if isinstance(source, Access):
                self.cursors[number] = Cursor(code, source)
            elif isinstance(source, str):
                scalar = code.argument(_ELEMENTS.get(source, I64))
                # Left to itself, LLVM would broadcast it anew for each row.
                is_number = source in _ELEMENTS
                self._scalars[number] = code.in_register(scalar.splat()) if is_number else scalar

    def __call__(self, position: Sequence[Value], vector: int, result: Value | None) -> Value:
        """Evaluate the formula for one vector, which is counted from ``position``."""
        values: list[Any] = []
        for number, (operation, source) in enumerate(self._formula):
            if isinstance(source, Access):
                values.append(self.cursors[number].load(position, vector))
            elif isinstance(source, str):
                values.append(self._scalars[number])
            elif operation == "result":
                values.append(result)
            else:
                values.append(OPERATIONS[operation](*(values[index] for index in source)))
        last: Value = values[-1]
        return last
