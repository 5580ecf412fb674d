"""The elementwise operations of formulas, on vectors of floats or of 32-bit integers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from recipemgr.engine.kernels.code import F32, I32, I64, Value, vector_of

# Minimax fits of f(x) = x P(x^2) / Q(x^2), lowest power first, up to where they pass 1.
# Evaluated in float32, each has a relative error under 4e-7.
_ERF = (
    4.1,
    (1.1283791, 0.18966712, 0.052668124, 0.0037383595, 0.0002850626, 2.066472e-06),
    (1.0, 0.5014209, 0.113819085, 0.014914304, 0.0011573796, 3.8270027e-05),
)
_TANH = (
    9.7,
    (1.0, 0.1338103, 0.003495592, 2.0609143e-05, 1.3354735e-08),
    (1.0, 0.46714345, 0.025876997, 0.0003285641, 7.77659e-07),
)
# The same of tanh(x / 2), with few terms. A SiLU that is made of it is off by under 2e-4.
_QUICK_TANH_OF_HALF = 11, (0.49940413, 0.012191889, 1.75173e-05), (1.0, 0.10720372, 0.0007219711)
_EXP2 = (0.99992804, 0.693261, 0.24261164, 0.05517187)  # of 2^x from -1/2 to 1/2, within 8e-5
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a float's exponent in the lowest bits
_LN2_HIGH = 355 / 512  # so few bits that its multiples are exact


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _odd_ratio(x: Value, limit: float, above: Sequence[float], below: Sequence[float]) -> Value:
    x = x.at_least(-limit).at_most(limit)
    return x * _polynomial(x * x, above) / _polynomial(x * x, below)


def _llvm(name: str, x: Value) -> Value:
    return x.code.intrinsic(f"llvm.{name}.v{x.lanes}f32", x.type, x)


def nearest_integer(x: Value) -> Value:
    """Round floats to 32-bit integers. Ties go to the even one."""
    return x.code.intrinsic(f"llvm.lrint.v{x.lanes}i32.v{x.lanes}f32", vector_of(I32, x.lanes), x)


def in_step(function: Callable[[Value], Value], values: Sequence[Value]) -> list[Value]:
    """Apply a function to 2, 4 or 8 vectors as one, so that their long chains of steps overlap."""
    lanes, parts = values[0].lanes, values
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in pairs]
    whole = function(parts[0])
    return [whole.shuffle(range(first, first + lanes)) for first in range(0, whole.lanes, lanes)]


def exp(x: Value) -> Value:
    """Compute e^x as 2^n e^r, with r small. Results too small to be normal floats are 0."""
    x = x.at_least(-87.5).at_most(89.0)
    n = nearest_integer(x * (1 / math.log(2)))
    r = x - n.to(F32) * _LN2_HIGH - n.to(F32) * (math.log(2) - _LN2_HIGH)
    # 2^128 is no float, so the series carries one factor of 2.
    series = _polynomial(r, [2 / math.factorial(power) for power in range(7)])
    return series * ((n + 126) << 23).view(F32)


def quick_exp(x: Value) -> Value:
    """Compute e^x for x <= 0, to about four digits. The least result is 2^-60, and not 0."""
    x = (x * (1 / math.log(2))).at_least(-60)
    rounded = x + _ROUNDER
    return _polynomial(x - (rounded - _ROUNDER), _EXP2) * (rounded.view(I32) << 23).view(F32)


def _look_up(indices: Value, table: Value) -> Value:
    """Look each lane up in a table. Only its lowest eight bits count, so none reads outside.

    It goes lane by lane, as a gather instruction was no faster.
    """
    code, offsets = indices.code, (indices & 255) << 2
    lanes = (offsets.lane(lane).to(I64, signed=False) for lane in range(indices.lanes))
    return code.vector([code.load(I32, table + offset) for offset in lanes])


def _comparison(relation: str) -> Callable[[Value, Value], Value]:
    return lambda left, right: left.compare(relation, right).to(I32, signed=False)


def _keeping_nan(bounded: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """Make a maximum or a minimum that is NaN if either operand is. A bound keeps only its own."""
    return lambda x, other: other.compare("!=", other).select(other, bounded(x, other))


OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "at_least": Value.at_least,
    "at_most": Value.at_most,
    "maximum": _keeping_nan(Value.at_least),
    "minimum": _keeping_nan(Value.at_most),
    "absolute": lambda x: _llvm("fabs", x),
    "sqrt": lambda x: _llvm("sqrt", x),
    "round": lambda x: _llvm("roundeven", x),
    "truncate": lambda x: _llvm("trunc", x),
    "exp": exp,
    "erf": lambda x: _odd_ratio(x, *_ERF).at_least(-1).at_most(1),
    "tanh": lambda x: _odd_ratio(x, *_TANH).at_least(-1).at_most(1),
    "quick_tanh_of_half": lambda x: _odd_ratio(x, *_QUICK_TANH_OF_HALF),
    "to_float": lambda x: x.to(F32),
    "to_integer": nearest_integer,
    "look_up": _look_up,
    "bits_as_float": lambda x: x.view(F32),
    "equal": _comparison("=="),
    "unequal": _comparison("!="),
    "less": _comparison("<"),
    "where": lambda condition, x, y: condition.compare("!=", 0).select(x, y),
}
NEUTRAL = {
    "add": 0.0,
    **dict.fromkeys(("at_least", "maximum"), -math.inf),
    **dict.fromkeys(("at_most", "minimum"), math.inf),
}
"""The operations that can reduce, each with the value that a reduction starts from."""


def across_lanes(combine: str, x: Value) -> Value:
    """Reduce the lanes of a vector, and give the result in each."""
    for bit in range(x.lanes.bit_length() - 1):
        x = OPERATIONS[combine](x, x.shuffle(lane ^ (1 << bit) for lane in range(x.lanes)))
    return x
