"""The arithmetic of ``eval(...)``: numbers in, a number out, and no other Python."""

from __future__ import annotations

import ast
import functools
import math
import operator
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from simpleeval import SimpleEval

from recipemgr.errors import RecipeError, nearest
from recipemgr.recipe.parse.limits import MAX_DIGITS, MAX_EXPRESSION_LENGTH, MAX_OPERATIONS

_TOO_LARGE = f"the result is too large: the limit is 1e{MAX_DIGITS}"


def _bounded(operation: Callable[..., Any]) -> Callable[..., float]:
    def checked(*operands: float) -> float:
        result: float = operation(*operands)
        if isinstance(result, complex):
            raise RecipeError("the result is not a real number")
        if not abs(result) <= 10**MAX_DIGITS:
            raise OverflowError
        return result

    return checked


def _power(base: float, exponent: float) -> Any:
    if base and exponent * math.log10(abs(base)) > MAX_DIGITS + 1:
        raise OverflowError
    return base**exponent


def _round(number: float, digits: int | None = None) -> float:
    # Python computes 10 ** -digits, however large.
    return round(number, None if digits is None else max(digits, -2 * MAX_DIGITS))


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "float": float,
    "int": int,
    "max": max,
    "min": min,
    "round": _round,
}
_ALLOWED = f"only numbers, variables, + - * / // % ** and {', '.join(_FUNCTIONS)} are allowed"


@dataclass(frozen=True)
class Expression:
    tree: ast.expr
    names: tuple[str, ...]

    def value(self, numbers: Mapping[str, float]) -> float:
        operators = {kind: _bounded(operation) for kind, operation in _OPERATORS.items()}
        evaluator = SimpleEval(operators=operators, functions=_FUNCTIONS, names=numbers)
        try:
            return _bounded(evaluator.eval)("", self.tree)
        except ZeroDivisionError:
            raise RecipeError("division by zero") from None
        except OverflowError:
            raise RecipeError(_TOO_LARGE) from None
        except TypeError:
            raise RecipeError("a function got the wrong number or kind of arguments") from None


@functools.lru_cache(maxsize=4096)
def parse_expression(text: str) -> Expression:
    """Parse what stands inside ``eval(...)``, and refuse anything but arithmetic."""
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise RecipeError(f"too long: the limit is {MAX_EXPRESSION_LENGTH:,} characters")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(" ".join(text.split()), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise RecipeError(f"not an expression; {_ALLOWED}") from None
    return Expression(tree, tuple(dict.fromkeys(_names_in(tree))))


def _names_in(tree: ast.expr) -> list[str]:
    """The variables of an expression, once it is known to hold nothing but arithmetic."""
    names, pending, operations = [], [tree], 0
    while pending:
        match node := pending.pop():
            case ast.Name(id=name):
                names.append(name)
            case ast.Constant(value=int(number) | float(number)) if not isinstance(number, bool):
                if number > 10**MAX_DIGITS:
                    raise RecipeError(_TOO_LARGE)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                pending += [right, left]
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                pending.append(operand)
            case ast.Call(ast.Name(id=name), arguments, keywords=[]):
                if name not in _FUNCTIONS:
                    problem = f"unknown function {name!r}; {_ALLOWED}"
                    raise RecipeError(problem, suggestion=nearest(name, _FUNCTIONS))
                pending += arguments
            case ast.Tuple():
                raise RecipeError("a comma is not allowed here; decimals take a point, as in 0.9")
            case _:
                raise RecipeError(_ALLOWED)
        operations += not isinstance(node, (ast.Name, ast.Constant))
        if operations > MAX_OPERATIONS:
            raise RecipeError(f"too long: the limit is {MAX_OPERATIONS} operations")
    return names
