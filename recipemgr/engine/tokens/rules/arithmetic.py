"""Elementwise operators, which become part of an expression."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import helper

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.kernels.formulas import Expression, apply
from recipemgr.engine.lowering import algebra
from recipemgr.engine.lowering.algebra import clip, multiply, real
from recipemgr.engine.lowering.elementwise import OF_FLOATS, OF_NUMBERS, clipped
from recipemgr.engine.tokens.context import Rule, TokenLowering
from recipemgr.engine.tokens.sources import width_of
from recipemgr.engine.tokens.values import FLOAT, Tokens

_BOOL = np.dtype(np.bool_)

# Minimax fits of GELU(x) = max(x, 0) - a P(a)^8, for INT8 models. Here a is |x| up to the limit,
# and the lowest power comes first. Each is off by at most 1.6e-4, where a step of the quantizer
# after it is some hundredths.
_GELU_LIMIT = 4.25
_GELU_FITS = {
    b"none": (0.916212, -0.08665105, -0.0405626, 0.005349457),
    b"tanh": (0.9164869, -0.08807195, -0.03859786, 0.004652861),
}


def _floats(lowering: TokenLowering, node: Node) -> tuple[Tokens, list[Expression]]:
    operands = [lowering.operand(name) for name in node.inputs if name]
    if any(isinstance(x, Tokens) and x.dtype != FLOAT for x in operands):
        raise Unsupported("it works on integers")
    return lowering.aligned(node, operands)


def divide(left: Expression, right: Expression) -> Expression:
    """Multiply by the reciprocal of what all channels share, as a division takes far longer."""
    if width_of(right) == 1 < width_of(left) and not isinstance(right, np.ndarray):
        return multiply(left, apply("divide", real(1), right))
    if isinstance(right, np.ndarray) and (np.abs(np.log(np.abs(right) + 1e-38)) < 60).all():
        return multiply(left, real(1 / right))
    return algebra.divide(left, right)


def _quick_gelu(x: Expression, fit: Sequence[float]) -> Expression:
    size = apply("at_most", apply("absolute", x), real(_GELU_LIMIT))
    series: Expression = real(fit[-1])
    for coefficient in reversed(fit[:-1]):
        series = apply("add", apply("multiply", size, series), real(coefficient))
    for _ in range(3):
        series = apply("multiply", series, series)
    return apply("subtract", apply("at_least", x, real(0)), apply("multiply", size, series))


def arithmetic(lowering: TokenLowering, node: Node) -> Tokens:
    """Lower a function of floats."""
    result, operands = _floats(lowering, node)
    if node.op == "Clip":
        return result.replace(expression=clipped(node, operands))
    if node.op == "Gelu" and lowering.is_quantized:
        fit = _GELU_FITS[node.attributes.get("approximate", b"none")]
        return result.replace(expression=_quick_gelu(operands[0], fit))
    function = divide if node.op == "Div" else OF_FLOATS.get(node.op) or OF_NUMBERS[node.op]
    dtype = _BOOL if node.op in ("Equal", "Greater", "IsNaN", "Less") else FLOAT
    return result.replace(expression=function(*operands, **node.attributes), dtype=dtype)


def where(lowering: TokenLowering, node: Node) -> Tokens:
    """Lower a choice between two floats."""
    operands = list(map(lowering.operand, node.inputs))
    if not any(not isinstance(x, str) and x.dtype == FLOAT for x in operands[1:]):
        raise Unsupported("it works on integers")
    result, expressions = lowering.aligned(node, operands, [_BOOL])
    return result.replace(expression=apply("where", *expressions))


def _identity(lowering: TokenLowering, node: Node) -> Tokens:
    if len(node.outputs) > 1 or lowering.static(node, 2) or node.inputs[0] not in lowering.values:
        raise Unsupported("it drops values, or gives its mask")
    return lowering.values[node.inputs[0]]


def _cast(lowering: TokenLowering, node: Node) -> Tokens:
    x, wanted = (
        lowering.values[node.inputs[0]],
        helper.tensor_dtype_to_np_dtype(node.attributes["to"]),
    )
    if wanted == x.dtype:
        return x
    if wanted == FLOAT:
        return x.replace(expression=algebra.to_float(x.expression), dtype=FLOAT)
    if x.dtype != FLOAT or wanted != np.uint8:
        raise Unsupported(f"it casts to {wanted}")
    # What a float outside the type's range becomes is not defined.
    inside = apply("truncate", clip(x.real().expression, real(0), real(255)))
    return x.replace(expression=apply("to_integer", inside), dtype=wanted, params=None)


RULES: dict[str, Rule] = {
    **dict.fromkeys((*OF_FLOATS, *OF_NUMBERS, "Clip"), arithmetic),
    **dict.fromkeys(("Dropout", "Identity"), _identity),
    "Cast": _cast,
    "Where": where,
}
