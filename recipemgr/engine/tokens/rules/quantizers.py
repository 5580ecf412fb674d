"""Operators that round to bytes, and back."""

from __future__ import annotations

import numpy as np

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.kernels.formulas import Expression
from recipemgr.engine.kernels.views import Array
from recipemgr.engine.lowering import algebra
from recipemgr.engine.lowering.algebra import QuantParams
from recipemgr.engine.tokens.axes import (
    PICKED,
    channel_axis,
    token_factors,
)
from recipemgr.engine.tokens.context import Rule, TokenLowering
from recipemgr.engine.tokens.kernels.slot_formulas import TotalKernel
from recipemgr.engine.tokens.rules.arithmetic import divide
from recipemgr.engine.tokens.rules.reductions import reduced
from recipemgr.engine.tokens.sources import Result
from recipemgr.engine.tokens.values import BYTES, FLOAT, Tokens


def _with_params(
    lowering: TokenLowering, node: Node, x: Tokens
) -> tuple[Tokens, Expression, QuantParams]:
    """Align a quantizer's or a dequantizer's input with its scale and zero point."""
    if node.attributes.get("block_size") or node.attributes.get("output_dtype"):
        raise Unsupported("it has a scale for each block, or a type of its own")
    trailing = len(x.axes) - 1 - node.attributes.get("axis", 1) % max(len(x.axes), 1)

    def along_axis(name: str) -> Tokens | Array:
        source = lowering.graph.producers.get(name)
        if source and source.op == "Expand" and lowering.graph.is_constant(source.inputs[0]):
            name = source.inputs[0] if lowering.graph.constant(source.inputs[0]).size == 1 else name
        value = lowering.operand(name)
        if isinstance(value, str):
            raise Unsupported("its scale comes from outside the tokens")
        if isinstance(value, np.ndarray):
            return value.reshape(() if value.size == 1 else (-1, *[1] * trailing))
        ones = trailing if value.axes else 0
        channels = value.channels.reshape(value.channels.shape + (1,) * ones)
        return value.replace(axes=value.axes + ((),) * ones, channels=channels)

    default = np.zeros((), np.uint8 if node.op == "QuantizeLinear" else x.dtype)
    scale, zero = (
        along_axis(node.inputs[1]),
        along_axis(node.inputs[2]) if node.input(2) else default,
    )
    if zero.dtype not in BYTES or scale.dtype != FLOAT:
        raise Unsupported("it is not between float32 and bytes")
    if isinstance(scale, np.ndarray) and not np.isfinite(scale).all():
        raise Unsupported("its scale is not finite")
    result, (values, *params) = lowering.aligned(node, [x, scale, zero])
    return result, values, QuantParams(zero.dtype, *params)


def _quantize(lowering: TokenLowering, node: Node) -> Tokens:
    x = lowering.values.get(node.inputs[0])
    if x is None or x.dtype != FLOAT:
        raise Unsupported("it quantizes something else than tokens of floats")
    result, values, params = _with_params(lowering, node, x.real())
    if x.params and x.params.same_as(params):
        return x.replace(dtype=params.dtype, params=None)
    return result.replace(
        expression=params.rounded(divide(values, params.scale)), dtype=params.dtype
    )


def _dequantize(lowering: TokenLowering, node: Node) -> Tokens:
    if node.inputs[0] not in lowering.values:
        raise Unsupported("it dequantizes something else than tokens")
    result, codes, params = _with_params(lowering, node, lowering.values[node.inputs[0]])
    result = result.replace(expression=codes, params=params)
    return result if params.is_uniform else result.real()


def _quantize_dynamically(lowering: TokenLowering, node: Node) -> list[Tokens]:
    """Quantize by the range of all tokens, for which a phase has to end."""
    x = lowering.tokens(node.inputs[0]).real()
    if PICKED in token_factors(x.axes):
        raise Unsupported("its range is that of the picked tokens alone")
    flat = x.replace(axes=(channel_axis(x.channels.size),), channels=x.channels.ravel())

    def extreme(combine: str) -> Expression:
        own = [reduced(node, combine, flat).expression]
        kernel = TotalKernel(combine)
        return Result(1, node=node, operands=own, of_all_tokens=own, kernel=kernel).view()

    lowering.mixes_tokens = True
    params = algebra.dynamic_params(extreme("at_most"), extreme("at_least"))
    codes = params.rounded(divide(x.expression, params.scale))
    return [
        x.replace(expression=codes, dtype=params.dtype),
        Tokens.in_order(params.scale, ()),
        Tokens.in_order(params.zero_point, (), dtype=params.dtype),
    ]


RULES: dict[str, Rule] = {
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "QuantizeLinear": _quantize,
}
