"""Writing LLVM IR as if it were Python: values with operators, loops and branches.

An address is a 64-bit integer, and arithmetic on it counts bytes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from llvmlite import ir

from recipemgr.engine.kernels.targets import Target

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, VOID = ir.FloatType(), ir.VoidType()
Type = Any  # llvmlite has no annotations


def vector_of(element: Type, lanes: int) -> Type:
    return ir.VectorType(element, lanes)


@functools.lru_cache(maxsize=512)
def _integers(type: Type, numbers: tuple[float, ...]) -> Any:
    """Make a constant vector once, as llvmlite is slow to make and to print its lanes."""
    return ir.Constant(type, list(numbers))


def _arithmetic(integer: str, real: str = "") -> Callable[[Value, Value | float], Value]:
    def operator(left: Value, right: Value | float) -> Value:
        builder, operands = left.code.builder, (left.raw, left.like(right).raw)
        if left.is_float:  # `contract` lets a product and a sum become one instruction
            return Value(left.code, getattr(builder, real)(*operands, flags=["contract"]))
        return Value(left.code, getattr(builder, integer)(*operands))

    return operator


class Value:
    """A scalar or a vector in generated code. Integers are signed unless a method says not."""

    def __init__(self, code: Code, raw: Any) -> None:
        self.code, self.raw, self.type = code, raw, raw.type
        self.lanes: int = getattr(raw.type, "count", 0)
        self.element: Type = raw.type.element if self.lanes else raw.type
        self.is_float: bool = self.element == F32

    __add__ = _arithmetic("add", "fadd")
    __sub__ = _arithmetic("sub", "fsub")
    __mul__ = _arithmetic("mul", "fmul")
    __truediv__ = _arithmetic("sdiv", "fdiv")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    __and__ = _arithmetic("and_")
    __xor__ = _arithmetic("xor")

    def compare(self, relation: str, other: Value | float) -> Value:
        """Compare lane by lane. As in Python, NaN is only ever unequal."""
        builder = self.code.builder
        real = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        compare = real if self.is_float else builder.icmp_signed
        return Value(self.code, compare(relation, self.raw, self.like(other).raw))

    def __lt__(self, other: Value | float) -> Value:
        return self.compare("<", other)

    def __gt__(self, other: Value | float) -> Value:
        return self.compare(">", other)

    def halved(self, times: int) -> Value:
        """Shift right, and keep the sign, which ``>>`` does not."""
        return Value(self.code, self.code.builder.ashr(self.raw, self.like(times).raw))

    def like(self, other: Value | float) -> Value:
        """Turn a Python number into a constant of this type."""
        return other if isinstance(other, Value) else self.code.constant(self.type, other)

    def select(self, if_true: Value, if_false: Value) -> Value:
        return Value(self.code, self.code.builder.select(self.raw, if_true.raw, if_false.raw))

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
        builder = self.code.builder
        if element == F32:
            convert = builder.sitofp
        elif element.width < self.element.width:
            convert = builder.trunc
        else:
            convert = builder.sext if signed else builder.zext
        result = vector_of(element, self.lanes) if self.lanes else element
        return Value(self.code, convert(self.raw, result))

    def view(self, element: Type) -> Value:
        """Read the same bits as elements of another type."""
        result = element
        if self.lanes:
            result = vector_of(element, self.lanes * _bits(self.element) // _bits(element))
        return Value(self.code, self.code.builder.bitcast(self.raw, result))

    def shuffle(self, picks: Iterable[int], other: Self | None = None) -> Value:
        """Pick lanes of this vector and, numbered after them, of ``other``."""
        picks = tuple(picks)
        mask = _integers(vector_of(I32, len(picks)), picks)
        second = (other or self).raw
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, second, mask))

    def lane(self, number: int) -> Value:
        return Value(self.code, self.code.builder.extract_element(self.raw, I32(number)))

    def splat(self) -> Value:
        """Put a scalar into every lane of a full vector."""
        lanes = 8 * self.code.target.vector_bytes // _bits(self.element)
        return self.code.vector([self]).shuffle([0] * lanes)


def _bits(element: Type) -> int:
    return 32 if element == F32 else int(element.width)


class Variable:
    """A value that loops and branches can change. It ends up in a register."""

    def __init__(self, initial: Value) -> None:
        self._code = initial.code
        self._slot = initial.code.prologue.alloca(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._code.builder.store(value.raw, self._slot)


class Code:
    """The function ``void kernel(int64 *arguments, char *scratch)``, while it is written."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.floats, self.integers = vector_of(F32, target.lanes), vector_of(I32, target.lanes)
        self.bytes = vector_of(I8, target.vector_bytes)
        self._module = ir.Module()
        self._function = ir.Function(self._module, ir.FunctionType(VOID, [I64, I64]), "kernel")
        self._function.attributes.add("nounwind")
        self.prologue = ir.IRBuilder(self._function.append_basic_block())
        self.builder = ir.IRBuilder(self._function.append_basic_block())
        self._arguments, self.scratch = (Value(self, raw) for raw in self._function.args)
        self._taken = 0

    def finish(self) -> str:
        self.prologue.branch(self._function.blocks[1])
        self.builder.ret_void()
        return str(self._module)

    def argument(self, type: Type = I64) -> Value:
        """Load the next argument. Each takes 8 bytes, whatever its type."""
        self._taken += 1
        return self.load(type, self._arguments + 8 * (self._taken - 1))

    def arguments(self, count: int) -> list[Value]:
        return [self.argument() for _ in range(count)]

    def constant(self, type: Type, number: float | Sequence[int]) -> Value:
        if not isinstance(type, ir.VectorType) or type.element == F32:
            return Value(self, ir.Constant(type, number))
        numbers = tuple(number) if isinstance(number, Sequence) else (number,) * type.count
        return Value(self, _integers(type, numbers))

    def vector(self, scalars: Sequence[Value]) -> Value:
        raw = vector_of(scalars[0].type, len(scalars))(ir.Undefined)
        for lane, scalar in enumerate(scalars):
            raw = self.builder.insert_element(raw, scalar.raw, I32(lane))
        return Value(self, raw)

    def local_bytes(self, size: int) -> Value:
        """Reserve a few aligned bytes on the stack, and give their address."""
        slot = self.prologue.alloca(ir.ArrayType(I8, size))
        slot.align = self.target.vector_bytes
        return Value(self, self.prologue.ptrtoint(slot, I64))

    def lane_numbers(self) -> Value:
        return self.constant(self.integers, list(range(self.target.lanes)))

    def each_of_four(self, element: Type, address: Value) -> Iterator[Value]:
        """Give each of four numbers in every lane, by one load and a shuffle for each."""
        lanes = range(self.target.lanes)
        four = self.load(vector_of(element, 4), address).shuffle(lane % 4 for lane in lanes)
        four = self.in_register(four)
        return (four.shuffle(lane // 4 * 4 + number for lane in lanes) for number in range(4))

    def pointer(self, address: Value, pointee: Type = None) -> Value:
        return Value(self, self.builder.inttoptr(address.raw, ir.PointerType(pointee)))

    def load(self, type: Type, address: Value) -> Value:
        return Value(self, self.builder.load(self.pointer(address).raw, typ=type, align=1))

    def load_offset(self, type: Type, address: Value, signed: bool = True) -> Value:
        """Load a narrow integer from a table, widened so that it can be added to an address."""
        return self.load(type, address).to(I64, signed)

    def store(self, value: Value, address: Value) -> None:
        self.builder.store(value.raw, self.pointer(address).raw, align=1)

    def prefetch(self, address: Value, size: int, to_write: bool = False) -> None:
        """Ask for ``size`` bytes in the second-level cache. No address can make this fail."""
        flags = [self.constant(I32, flag) for flag in (int(to_write), 2, 1)]
        for line in range(0, size, 64):
            self.intrinsic("llvm.prefetch.p0", VOID, self.pointer(address + line), *flags)

    def in_register(self, value: Value) -> Value:
        """Keep LLVM from folding ``value`` into its uses, where each would compute it again."""
        signature = ir.FunctionType(value.type, [value.type])
        kind = "r" if not value.lanes else "v" if self.target.triple.startswith("x86") else "w"
        return Value(self, self.builder.asm(signature, "", f"={kind},0", [value.raw], False))

    def instruction(self, text: str, *operands: Value) -> None:
        """Write one instruction, which may touch any memory. ``$0`` is its first operand."""
        signature = ir.FunctionType(VOID, [operand.type for operand in operands])
        constraints = ",".join([*"r" * len(operands), "~{memory}"])
        self.builder.asm(signature, text, constraints, [operand.raw for operand in operands], True)

    def intrinsic(self, name: str, result: Type, *operands: Value) -> Value:
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        function = self._module.globals.get(name) or ir.Function(self._module, signature, name)
        return Value(self, self.builder.call(function, [operand.raw for operand in operands]))

    def call(self, address: Value, *operands: Value) -> None:
        function = self.pointer(address, ir.FunctionType(VOID, [I64] * len(operands)))
        self.builder.call(function.raw, [operand.raw for operand in operands])

    def range(
        self, start: Value | int, stop: Value, step: Value | int = 1, is_never_empty: bool = False
    ) -> Iterator[Value]:
        """Write a loop. The body of Python's ``for`` runs once, to generate the loop's body."""
        counter = Variable(stop.like(start))
        body, after = self._function.append_basic_block(), self._function.append_basic_block()
        if is_never_empty:
            self.builder.branch(body)
        else:
            self.builder.cbranch((counter.value < stop).raw, body, after)
        self.builder.position_at_end(body)
        yield counter.value
        counter.value += step
        self.builder.cbranch((counter.value < stop).raw, body, after)
        self.builder.position_at_end(after)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    @contextmanager
    def branches(self, condition: Value) -> Iterator[tuple[Any, Any]]:
        """Give two context managers: one for ``if``, and one for ``else``."""
        with self.builder.if_else(condition.raw) as both:
            yield both

    @contextmanager
    def while_true(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Write a loop. ``condition`` is called twice, to test before the body and after it."""
        body, after = self._function.append_basic_block(), self._function.append_basic_block()
        self.builder.cbranch(condition().raw, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.cbranch(condition().raw, body, after)
        self.builder.position_at_end(after)
