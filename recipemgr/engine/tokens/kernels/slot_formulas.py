"""Elementwise arithmetic on slots: alone, or as the epilogue of a Linear layer.

A formula is a list of instructions, each of which is an operation or reads a *leaf*:

- ``result``: what the kernel has just computed, such as a layer's sums;
- ``scalar`` and ``constant``: one number, and one number for each channel;
- ``load`` and ``broadcast``: a slot, and a slot of one channel, which counts for all;
- ``permuted``: a slot, read through a table of channel numbers.

Each of its *outputs* does something with one instruction's value: ``store`` it in a slot, pack it
as the ``INT8`` or ``INT16`` input of a layer, or reduce it over the channels, as in ``add``.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from recipemgr.engine.kernels import int8
from recipemgr.engine.kernels.code import F32, I32, Code, Value, Variable
from recipemgr.engine.kernels.formulas import Instruction
from recipemgr.engine.kernels.functions import NEUTRAL, OPERATIONS, across_lanes
from recipemgr.engine.tokens.kernels.frame import Frame

FAMILY = "elementwise, by token"
UNROLL = 4  # the channels of a step. Constants are padded to a multiple of it.
PACKED = {"INT8": 4, "INT16": 2}  # the channels in a cell
TOP_BITS = 0x80808080 - 2**32  # of the bytes in a cell
_ELEMENTS = {"float32": F32, "int32": I32}

Channels = Sequence[tuple[Value, int]]  # each is the sum of the two. Cells need neighbours
Step = Callable[[Channels, Sequence[Value]], None]


class SlotFormula(NamedTuple):
    """The instructions, and for each output its kind and the number of its instruction."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[tuple[str, int], ...] = ()


class FormulaWriter:
    """A formula inside a kernel. It takes the arguments of its leaves, then of its outputs."""

    def __init__(self, frame: Frame, formula: SlotFormula) -> None:
        self._code, self._formula = frame.code, formula
        self._leaves = [self._take(frame, *instruction) for instruction in formula.instructions]
        self._outputs = [frame.slot() for _ in formula.outputs]

    @staticmethod
    def _take(frame: Frame, operation: str, source: object) -> Any:
        code = frame.code
        if operation == "scalar":
            return code.argument(_ELEMENTS[str(source)]).splat()
        if operation == "constant":
            return code.argument()
        if operation in ("load", "broadcast"):
            return frame.slot()
        return (frame.slot(), code.argument()) if operation == "permuted" else None

    def of_result(self, result: Value) -> Value:
        """Evaluate a formula that reads nothing but ``result`` and scalars."""
        return self._evaluate(self._leaves, [(self._code.scratch, 0)], [result])[-1][0]

    @contextmanager
    def on_vector(
        self, vector: Value, resumes: Value | None = None, group: Value | int = 0
    ) -> Iterator[Step]:
        """Give what does the formula for some channels of one vector, given any results.

        Args:
            resumes: Whether reductions go on from what their slots hold.
            group: The channel of their slots that reductions go to.
        """
        code, size = self._code, self._code.target.vector_bytes
        leaves = [self._at_vector(vector, number) for number in range(len(self._leaves))]
        addresses = [slot.at(vector) for slot in self._outputs]
        totals = {}
        for number, (kind, _) in enumerate(self._formula.outputs):
            if kind in NEUTRAL:
                addresses[number] += group * size
                first = code.constant(code.floats, NEUTRAL[kind])
                if resumes is not None:
                    first = resumes.select(code.load(code.floats, addresses[number]), first)
                totals[number] = Variable(first)

        def step(channels: Channels, results: Sequence[Value]) -> None:
            found = self._evaluate(leaves, channels, results)
            for number, (kind, index) in enumerate(self._formula.outputs):
                values, address = found[index], addresses[number]
                if each := PACKED.get(kind):
                    start = address + channels[0][0] * (size // each)
                    is_signed = each == 4 and int8.takes_signed_activations(code.target)
                    for at in range(len(values) // each):
                        cell = cell_of(values[at * each : (at + 1) * each])
                        code.store(cell ^ TOP_BITS if is_signed else cell, start + at * size)
                elif kind == "store":
                    for (channel, at), value in zip(channels, values, strict=True):
                        code.store(value, address + channel * size + at * size)
                else:
                    totals[number].value = reduced(kind, totals[number].value, values)

        yield step
        for number, total in totals.items():
            code.store(total.value, addresses[number])

    def _at_vector(self, vector: Value, number: int) -> Any:
        """Work out what does not change from one channel to the next."""
        (operation, source), leaf = self._formula.instructions[number], self._leaves[number]
        if operation == "broadcast":
            return self._load(source, leaf.at(vector))
        if operation == "permuted":
            return leaf[0].at(vector), leaf[1]
        return leaf.at(vector) if operation == "load" else leaf

    def _load(self, dtype: object, address: Value) -> Value:
        return self._code.load(self._code.integers, address).view(_ELEMENTS[str(dtype)])

    def _evaluate(
        self, leaves: Sequence[Any], channels: Channels, results: Sequence[Value]
    ) -> list[list[Value]]:
        """Give each instruction's values at some channels. Their steps alternate, to overlap."""
        found: list[list[Value]] = []
        for (operation, source), leaf in zip(self._formula.instructions, leaves, strict=True):
            if isinstance(source, tuple):
                operands = zip(*(found[cast(int, index)] for index in source), strict=True)
                values = [OPERATIONS[operation](*each) for each in operands]
            elif operation == "result":
                values = [result.view(_ELEMENTS[source]) for result in results]
            else:
                values = [self._read(operation, source, leaf, *each) for each in channels]
            found.append(values)
        return found

    def _read(self, operation: str, dtype: str, leaf: Any, channel: Value, offset: int) -> Value:
        code, size = self._code, self._code.target.vector_bytes
        if operation == "constant":
            return code.load(_ELEMENTS[dtype], leaf + channel * 4 + offset * 4).splat()
        if operation == "load":
            return self._load(dtype, leaf + channel * size + offset * size)
        if operation == "permuted":
            other = code.load_offset(I32, leaf[1] + channel * 4 + offset * 4)
            return self._load(dtype, leaf[0] + other * size)
        value: Value = leaf
        return value


def reduced(kind: str, total: Value, values: Sequence[Value]) -> Value:
    """Combine some values with a total. An extreme looks for NaN in two values at once."""
    join = OPERATIONS[{"maximum": "at_least", "minimum": "at_most"}.get(kind, kind)]
    total = join(total, functools.reduce(join, values))
    if join is OPERATIONS[kind]:
        return total
    pairs = zip(values[::2], values[::-2], strict=True)
    are_numbers = functools.reduce(
        operator.and_, (a.compare("==", a) & b.compare("==", b) for a, b in pairs)
    )
    return are_numbers.select(total, total.like(math.nan))


def cell_of(codes: Sequence[Value]) -> Value:
    """Pack two channels of 16-bit integers into each lane, or four of codes from 0 to 255."""
    if len(codes) == 2:
        return (codes[0] & 0xFFFF) ^ (codes[1] << 16)
    low, high = (codes[first] ^ (codes[first + 1] << 8) for first in (0, 2))
    return low ^ (high << 16)


@dataclass(frozen=True)
class FormulaKernel:
    """Its arguments are the channels, the length of a run that is reduced, and the formula's."""

    family = FAMILY

    formula: SlotFormula
    unroll: int

    def write(self, code: Code) -> None:
        frame = Frame(code)
        channels, length = code.arguments(2)
        writer = FormulaWriter(frame, self.formula)
        for vector in code.range(0, frame.count):
            for group in code.range(0, channels / length):
                with writer.on_vector(vector, group=group) as step:
                    first = group * length
                    for channel in code.plain_range(first, first + length, self.unroll):
                        step([(channel, at) for at in range(self.unroll)], ())


@dataclass(frozen=True)
class TotalKernel:
    """Reduces a global slot of one channel over all tokens, and gives each token the result."""

    family = FAMILY

    combine: str

    def write(self, code: Code) -> None:
        frame, join = Frame(code), OPERATIONS[self.combine]
        source, destination = frame.slot(), frame.slot()
        total = Variable(code.constant(code.floats, NEUTRAL[self.combine]))
        for vector in code.range(0, frame.vectors):
            term = code.load(code.floats, source.origin + vector * source.stride)
            total.value = join(total.value, term)
        result = across_lanes(self.combine, total.value)
        for vector in code.range(0, frame.count):
            code.store(result, destination.at(vector))
