"""Writing LLVM IR as if it were Python: values with operators, loops and branches.

An address is a 64-bit integer, and arithmetic on it counts bytes. The IR is written as text, which
is five times as fast as building it of llvmlite's objects.
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Self

from recipemgr.engine.kernels.targets import Target

_RELATIONS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">=": "ge", ">": "gt"}


@dataclass(frozen=True, eq=False)
class Type:
    """A type of LLVM's. A vector has a ``count`` of its ``element``, and a scalar a ``width``."""

    text: str
    width: int = 0
    count: int = 0
    element: Type | None = None


I1, I8, I16, I32, I64 = (Type(f"i{bits}", bits) for bits in (1, 8, 16, 32, 64))
F32, POINTER, VOID = Type("float", 32), Type("ptr"), Type("void")


@functools.cache
def vector_of(element: Type, lanes: int) -> Type:
    """Give the type of so many elements, which for 0 is that of a scalar."""
    return Type(f"<{lanes} x {element.text}>", 0, lanes, element) if lanes else element


def _literal(type: Type, number: float | tuple[int, ...]) -> str:
    if type is F32:  # in the bits of a double
        return "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", number))).hex()
    if type.element is None:
        return str(int(number))  # type: ignore[arg-type]
    if not isinstance(number, tuple):
        return f"splat ({type.element.text} {_literal(type.element, number)})"
    return f"<{', '.join(f'{type.element.text} {lane}' for lane in number)}>"


def _arithmetic(integer: str, real: str = "") -> Callable[[Value, Value | float], Value]:
    def operator(left: Value, right: Value | float) -> Value:
        # `contract` lets a product and a sum become one instruction.
        operation = f"{real} contract" if left.is_float else integer
        return left.code.emit(left.type, f"{operation} {left}, {left.like(right).name}")

    return operator


class Value:
    """A scalar or a vector in generated code. Integers are signed unless a method says not."""

    def __init__(self, code: Code, type: Type, name: str) -> None:
        self.code, self.type, self.name = code, type, name
        self.lanes, self.element = type.count, type.element or type
        self.is_float = self.element is F32

    def __str__(self) -> str:
        return f"{self.type.text} {self.name}"

    __add__ = _arithmetic("add", "fadd")
    __sub__ = _arithmetic("sub", "fsub")
    __mul__ = _arithmetic("mul", "fmul")
    __truediv__ = _arithmetic("sdiv", "fdiv")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    __and__ = _arithmetic("and")
    __xor__ = _arithmetic("xor")

    def compare(self, relation: str, other: Value | float) -> Value:
        """Compare lane by lane. As in Python, NaN is only ever unequal."""
        name = _RELATIONS[relation]
        if self.is_float:
            name = f"fcmp {'u' if relation == '!=' else 'o'}{name}"
        else:
            name = f"icmp {'' if relation in ('==', '!=') else 's'}{name}"
        return self.code.emit(vector_of(I1, self.lanes), f"{name} {self}, {self.like(other).name}")

    def __lt__(self, other: Value | float) -> Value:
        return self.compare("<", other)

    def __gt__(self, other: Value | float) -> Value:
        return self.compare(">", other)

    def halved(self, times: int) -> Value:
        """Shift right, and keep the sign, which ``>>`` does not."""
        return self.code.emit(self.type, f"ashr {self}, {self.like(times).name}")

    def like(self, other: Value | float) -> Value:
        """Turn a Python number into a constant of this type."""
        return other if isinstance(other, Value) else self.code.constant(self.type, other)

    def select(self, if_true: Value, if_false: Value) -> Value:
        return self.code.emit(if_true.type, f"select {self}, {if_true}, {if_false}")

    def at_least(self, bound: Value | float) -> Value:
        """Raise each lane to ``bound``. A NaN stays."""
        return (self < bound).select(self.like(bound), self)

    def at_most(self, bound: Value | float) -> Value:
        """Lower each lane to ``bound``. A NaN stays."""
        return (self > bound).select(self.like(bound), self)

    def to(self, element: Type, signed: bool = True) -> Value:
        """Convert an integer to a float, or to an integer of another width."""
        if element == self.element:
            return self
        how = "trunc" if element.width < self.element.width else "sext" if signed else "zext"
        return self.cast("sitofp" if element is F32 else how, vector_of(element, self.lanes))

    def view(self, element: Type) -> Value:
        """Read the same bits as elements of another type."""
        result = vector_of(element, self.lanes * self.element.width // element.width)
        return self if result is self.type else self.cast("bitcast", result)

    def cast(self, how: str, result: Type) -> Value:
        return self.code.emit(result, f"{how} {self} to {result.text}")

    def shuffle(self, picks: Iterable[int], other: Self | None = None) -> Value:
        """Pick lanes of this vector and, numbered after them, of ``other``."""
        picks = tuple(picks)
        mask = self.code.constant(vector_of(I32, len(picks)), picks)
        result = vector_of(self.element, len(picks))
        return self.code.emit(result, f"shufflevector {self}, {other or self}, {mask}")

    def lane(self, number: int) -> Value:
        return self.code.emit(self.element, f"extractelement {self}, i32 {number}")

    def splat(self) -> Value:
        """Put a scalar into every lane of a full vector."""
        lanes = 8 * self.code.target.vector_bytes // self.element.width
        return self.code.vector([self]).shuffle([0] * lanes)


class Variable:
    """A value that loops and branches can change. It ends up in a register."""

    def __init__(self, initial: Value) -> None:
        self._type, self._slot = initial.type, initial.code.reserve(initial.type.text)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._slot.code.emit(self._type, f"load {self._type.text}, {self._slot}")

    @value.setter
    def value(self, value: Value) -> None:
        self._slot.code.emit(VOID, f"store {value}, {self._slot}")


class Code:
    """The function ``void kernel(int64 *arguments, char *scratch)``, while it is written."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.floats, self.integers = vector_of(F32, target.lanes), vector_of(I32, target.lanes)
        self.bytes = vector_of(I8, target.vector_bytes)
        self._declarations: dict[str, str] = {}
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self._arguments, self.scratch = (Value(self, I64, name) for name in ("%given", "%scratch"))
        self._taken = 0

    def finish(self) -> str:
        start = "define void @kernel(i64 %given, i64 %scratch) nounwind {"
        return "\n".join(
            [*self._declarations.values(), start, *self._prologue, *self._lines, "ret void }"]
        )

    def emit(self, result: Type, instruction: str) -> Value:
        """Write one instruction of LLVM's, and give its result."""
        name = f"%v{next(self._numbers)}"
        self._lines.append(instruction if result is VOID else f"{name} = {instruction}")
        return Value(self, result, name)

    def reserve(self, what: str) -> Value:
        """Give a pointer to some memory on the stack."""
        self._prologue.append(f"{(name := f'%v{next(self._numbers)}')} = alloca {what}")
        return Value(self, POINTER, name)

    def argument(self, type: Type = I64) -> Value:
        """Load the next argument. Each takes 8 bytes, whatever its type."""
        self._taken += 1
        return self.load(type, self._arguments + 8 * (self._taken - 1))

    def arguments(self, count: int) -> list[Value]:
        return [self.argument() for _ in range(count)]

    def listed(self) -> tuple[Value, Value]:
        """Take a count and as many arguments, and give the addresses of their start and end."""
        count = self.argument()
        start = self._arguments + 8 * self._taken
        self._arguments, self._taken = start + count * 8, 0
        return start, self._arguments

    def entries(self, address: Value, count: int) -> list[Value]:
        """Load so many of the arguments that are listed, from ``address`` on."""
        return [self.load(I64, address + 8 * number) for number in range(count)]

    def constant(self, type: Type, number: float | Sequence[int]) -> Value:
        return Value(
            self, type, _literal(type, tuple(number) if isinstance(number, Sequence) else number)
        )

    def vector(self, scalars: Sequence[Value]) -> Value:
        vector = Value(self, vector_of(scalars[0].type, len(scalars)), "undef")
        for lane, scalar in enumerate(scalars):
            vector = self.emit(vector.type, f"insertelement {vector}, {scalar}, i32 {lane}")
        return vector

    def local_bytes(self, size: int) -> Value:
        """Reserve a few aligned bytes on the stack, and give their address."""
        return self.reserve(f"[{size} x i8], align {self.target.vector_bytes}").cast(
            "ptrtoint", I64
        )

    def lane_numbers(self) -> Value:
        return self.constant(self.integers, list(range(self.target.lanes)))

    def each_of_four(self, element: Type, address: Value) -> Iterator[Value]:
        """Give each of four numbers in every lane, by one load and a shuffle for each."""
        lanes = range(self.target.lanes)
        four = self.load(vector_of(element, 4), address).shuffle(lane % 4 for lane in lanes)
        four = self.in_register(four)
        return (four.shuffle(lane // 4 * 4 + number for lane in lanes) for number in range(4))

    def pointer(self, address: Value) -> Value:
        return address.cast("inttoptr", POINTER)

    def load(self, type: Type, address: Value) -> Value:
        return self.emit(type, f"load {type.text}, {self.pointer(address)}, align 1")

    def load_offset(self, type: Type, address: Value, signed: bool = True) -> Value:
        """Load a narrow integer from a table, widened so that it can be added to an address."""
        return self.load(type, address).to(I64, signed)

    def store(self, value: Value, address: Value) -> None:
        self.emit(VOID, f"store {value}, {self.pointer(address)}, align 1")

    def prefetch(self, address: Value, size: int, to_write: bool = False) -> None:
        """Ask for ``size`` bytes in the second-level cache. No address can make this fail."""
        flags = [self.constant(I32, flag) for flag in (int(to_write), 2, 1)]
        for line in range(0, size, 64):
            self.intrinsic("llvm.prefetch.p0", VOID, self.pointer(address + line), *flags)

    def in_register(self, value: Value) -> Value:
        """Keep LLVM from folding ``value`` into its uses, where each would compute it again."""
        kind = "r" if not value.lanes else "v" if self.target.triple.startswith("x86") else "w"
        return self._call(value.type, f'asm "", "={kind},0"', [value])

    def instruction(self, text: str, *operands: Value) -> None:
        """Write one instruction, which may touch any memory. ``$0`` is its first operand."""
        constraints = ",".join([*"r" * len(operands), "~{memory}"])
        self._call(VOID, f'asm sideeffect "{text}", "{constraints}"', operands)

    def intrinsic(self, name: str, result: Type, *operands: Value) -> Value:
        types = ", ".join(operand.type.text for operand in operands)
        self._declarations[name] = f"declare {result.text} @{name}({types})"
        return self._call(result, f"@{name}", operands)

    def call(self, address: Value, *operands: Value) -> None:
        self._call(VOID, self.pointer(address).name, operands)

    def _call(self, result: Type, function: str, operands: Sequence[Value]) -> Value:
        return self.emit(result, f"call {result.text} {function}({', '.join(map(str, operands))})")

    def range(
        self, start: Value | int, stop: Value, step: Value | int = 1, is_never_empty: bool = False
    ) -> Iterator[Value]:
        """Write a loop. The body of Python's ``for`` runs once, to generate the loop's body."""
        counter = Variable(stop.like(start))
        with self.while_true(lambda: counter.value < stop, is_never_empty):
            yield counter.value
            counter.value += step

    def plain_range(self, start: Value | int, stop: Value, step: int) -> Iterator[Value]:
        """Write a loop whose addresses LLVM takes as they are, which compiles a third faster."""
        return map(self.in_register, self.range(start, stop, step))

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self._labels(2)
        self._branch(condition, body, after)
        with self._block(body, after):
            yield
        self._lines.append(f"{after}:")

    @contextmanager
    def branches(self, condition: Value) -> Iterator[list[AbstractContextManager[None]]]:
        """Give two context managers: one for ``if``, and one for ``else``."""
        *both, after = self._labels(3)
        self._branch(condition, *both)
        yield [self._block(label, after) for label in both]
        self._lines.append(f"{after}:")

    @contextmanager
    def while_true(
        self, condition: Callable[[], Value], holds_at_first: bool = False
    ) -> Iterator[None]:
        """Write a loop. ``condition`` is called to test before the body, and again after it."""
        body, after = self._labels(2)
        self._branch(self.constant(I1, 1) if holds_at_first else condition(), body, after)
        self._lines.append(f"{body}:")
        yield
        self._branch(condition(), body, after)
        self._lines.append(f"{after}:")

    def _labels(self, count: int) -> list[str]:
        return [f"b{number}" for number in itertools.islice(self._numbers, count)]

    def _branch(self, condition: Value, if_true: str, if_false: str) -> None:
        self._lines.append(f"br {condition}, label %{if_true}, label %{if_false}")

    @contextmanager
    def _block(self, label: str, after: str) -> Iterator[None]:
        self._lines.append(f"{label}:")
        yield
        self._lines.append(f"br label %{after}")
