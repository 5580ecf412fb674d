"""Sizes that are not known until a call, such as the height of an image.

A ``Size`` does the arithmetic of an integer, so the same code plans for one shape or for all. It
is a polynomial of *atoms*: the free axes of the inputs, and what is no polynomial of those.

    height * width + 64                 atoms: height, width
    (height + 1) // 2 * 8               atoms: (height + 1) // 2

Polynomials have one form each, so sizes are equal only if they always are. Each also has a
*typical* value, by which kernels are chosen. Comparing by ``<`` gives the typical outcome, and
makes that a *condition* of the plan. One generated function tests the conditions for a call's
shapes, and gives the value of each size.
"""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakValueDictionary

# The coefficient of each product of atoms, which go by their numbers. The leading term is last.
_Terms = tuple[tuple[tuple[int, ...], int], ...]
if TYPE_CHECKING:  # so that sizes go wherever integers do
    _Integer = int
else:
    _Integer = object


class SizeNeeded(TypeError):
    """Some rule works only with known sizes."""


class Size(_Integer):
    """An integer that depends on the shapes of a call. Only ``Symbols`` makes one."""

    symbols: Symbols
    terms: _Terms
    typical: int

    def __add__(self, other: int) -> int:
        return self.symbols.computed(_sum, self, other)

    def __mul__(self, other: int) -> int:
        return self.symbols.computed(_product, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + -other

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, divisor: int) -> int:
        return self.symbols.computed(_floor_quotient, self, divisor)

    def __rfloordiv__(self, number: int) -> int:
        return self.symbols.computed(_floor_quotient, number, self)

    def __mod__(self, divisor: int) -> int:
        return self - self // divisor * divisor

    def __abs__(self) -> int:
        return larger(self, -self)

    def __ge__(self, other: int) -> bool:
        holds = self.typical >= typical(other)
        self.symbols.require(self - other if holds else other - self - 1)
        return holds

    def __gt__(self, other: int) -> bool:
        return self >= other + 1

    def __le__(self, other: int) -> bool:
        return not self > other

    def __lt__(self, other: int) -> bool:
        return not self >= other

    def __index__(self) -> int:
        raise SizeNeeded("a size that depends on the call is needed as a number")


def typical(size: int) -> int:
    """Give a size's typical value, for a choice that is right either way."""
    return size.typical if isinstance(size, Size) else size


def is_symbolic(*sizes: object) -> bool:
    return Size in map(type, sizes)


def larger(a: int, b: int) -> int:
    """Give the larger of two sizes. Unlike ``max``, this adds no condition."""
    if isinstance(difference := a - b, Size):
        return difference.symbols.atom("max({}, {})", (a, b), max(typical(a), typical(b)))
    return a if difference > 0 else b


def smaller(a: int, b: int) -> int:
    return -larger(-a, -b)


def exact_quotient(number: int, divisor: int) -> int | None:
    """Divide, or give None if that may leave a remainder."""
    if not is_symbolic(number, divisor):
        return None if number % divisor else number // divisor
    symbols = next(size.symbols for size in (number, divisor) if isinstance(size, Size))
    (factors, factor), quotient = _terms(divisor)[-1], 0
    while number != 0:
        atoms, coefficient = _terms(number)[-1]
        rest = Counter(atoms) - Counter(factors)
        if coefficient % factor or rest.total() != len(atoms) - len(factors):
            return None
        term = symbols.polynomial([(tuple(rest.elements()), coefficient // factor)])
        quotient, number = quotient + term, number - term * divisor
    return quotient


def _terms(size: int) -> _Terms:
    return size.terms if isinstance(size, Size) else (((), int(size)),)


def _sum(symbols: Symbols, a: int, b: int) -> int:
    return symbols.polynomial(_terms(a) + _terms(b))


def _product(symbols: Symbols, a: int, b: int) -> int:
    pairs = ((left, right) for left in _terms(a) for right in _terms(b))
    return symbols.polynomial((tuple(sorted(x + y)), m * n) for (x, m), (y, n) in pairs)


def _floor_quotient(symbols: Symbols, number: int, divisor: int) -> int:
    if (whole := exact_quotient(number, divisor)) is not None:
        return whole
    whole = 0
    if not is_symbolic(divisor):  # what divides evenly is taken out, so that equal sizes look alike
        whole = symbols.polynomial((atoms, n // divisor) for atoms, n in _terms(number))
        number -= whole * divisor
        if not is_symbolic(number):
            return whole
    return whole + symbols.atom("{} // {}", (number, divisor), typical(number) // typical(divisor))


class Values:
    """What the sizes are in one call. Calling it gives the value of a size that was ``wanted``.

    Attributes:
        numbers: Those values, in the order in which they were wanted.
        memory: The tables that some of them are the addresses of.
    """

    def __init__(self, places: dict[int, int], numbers: Sequence[int], memory: list[Any]) -> None:
        self._places, self.numbers, self.memory = places, numbers, memory

    def __call__(self, size: int) -> int:
        return int(self.numbers[self._places[size]]) if isinstance(size, Size) else size


class Symbols:
    """The sizes of one plan, and the function that evaluates them, as it is written."""

    def __init__(self) -> None:
        self._typical: list[int] = []  # of each atom
        self._lines: dict[str, Any] = {}  # the code of each atom and each condition, in order
        self._sizes: dict[_Terms, Size] = {}
        self._results: dict[tuple[object, int, int], int] = {}
        self._wanted: dict[int, int] = {}
        self._functions: dict[object, str] = {}

    def free(self, number: int, usual: int) -> int:
        """Make the size that a call gives as its ``number``-th."""
        size = self.atom(f"given[{number}]", (), usual)
        self.require(size - 1)
        return size

    def atom(self, code: str, operands: Iterable[int], usual: int) -> int:
        """Make the size that some Python ``code`` gives, with the operands in its braces."""
        code = code.format(*(f"({_code_of(operand)})" for operand in operands))
        if code not in self._lines:
            self._typical.append(usual)
            self._lines[code] = len(self._typical) - 1
        return self.polynomial([((self._lines[code],), 1)])

    def address(self, make: Callable[..., Any], fixed: tuple[Any, ...], *sizes: int) -> int:
        """Make the address of the table that ``make(*fixed, *sizes)`` gives in each call."""
        name = self._functions.setdefault((make, fixed), f"table{len(self._functions)}")
        return self.atom(f"{name}(memory{', {}' * len(sizes)})", sizes, 0)

    def require(self, size: int) -> None:
        """Make it a condition of the plan that a size is not negative."""
        if is_symbolic(size):
            self._lines.setdefault(f"if {_code_of(size)} < 0: return None")

    def require_equal(self, a: int, b: int) -> None:
        if typical(a) != typical(b):
            raise SizeNeeded("sizes that must be equal are not")
        self.require(a - b)
        self.require(b - a)

    def computed(self, operation: Callable[[Symbols, int, int], int], a: int, b: int) -> int:
        if not isinstance(b, Size) and not hasattr(b, "denominator"):  # a float, or an array
            return cast(int, NotImplemented)
        if (key := (operation, a, b)) not in self._results:
            self._results[key] = operation(self, a, b)
        return self._results[key]

    def polynomial(self, terms: Iterable[tuple[tuple[int, ...], int]]) -> int:
        totals: dict[tuple[int, ...], int] = {}
        for atoms, coefficient in terms:
            totals[atoms] = totals.get(atoms, 0) + int(coefficient)
        key = tuple(sorted((t for t in totals.items() if t[1]), key=lambda t: (len(t[0]), t[0])))
        if not key or not key[-1][0]:
            return totals.get((), 0)
        if key not in self._sizes:
            size = self._sizes[key] = Size()
            size.symbols, size.terms, size.typical = self, key, 0
            for atoms, term in key:
                for atom in atoms:
                    term *= self._typical[atom]
                size.typical += term
        return self._sizes[key]

    def wanted(self, size: int) -> int:
        """Have each call evaluate a size, and give its place among the values."""
        return self._wanted.setdefault(size, len(self._wanted))

    def evaluator(self) -> Callable[[Sequence[int]], Values | None]:
        """Make the function of the free sizes. It gives None if they fail a condition."""
        lines = [code if at is None else f"a{at} = {code}" for code, at in self._lines.items()]
        lines.append(f"return [{', '.join(map(_code_of, self._wanted))}]")
        names: dict[str, Any] = {n: _addressed(*key) for key, n in self._functions.items()}  # type: ignore[misc]
        exec("\n    ".join(["def evaluate(given, memory):", *lines]), names)  # only our arithmetic
        places, evaluate = self._wanted, names["evaluate"]

        def values(given: Sequence[int]) -> Values | None:
            numbers = evaluate(given, memory := list[Any]())
            return None if numbers is None else Values(places, array("q", numbers), memory)

        return values


def _addressed(make: Callable[..., Any], fixed: tuple[Any, ...]) -> Callable[..., int]:
    """Wrap the maker of a table, so that calls which need the same table share it."""
    tables = WeakValueDictionary[tuple[int, ...], Any]()

    def address(memory: list[Any], *sizes: int) -> int:
        if (table := tables.get(sizes)) is None:
            table = tables[sizes] = make(*fixed, *sizes)
        memory.append(table)
        return int(table.address)

    return address


def _code_of(size: int) -> str:
    products = (
        [str(n)] * (n != 1 or not atoms) + [f"a{a}" for a in atoms] for atoms, n in _terms(size)
    )
    return " + ".join(map("*".join, products))
