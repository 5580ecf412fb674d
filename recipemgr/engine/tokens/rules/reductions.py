"""Operators that combine the channels of each token: sums, extremes and norms."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.kernels.formulas import Expression, apply
from recipemgr.engine.kernels.views import round_up
from recipemgr.engine.lowering.algebra import add, multiply, real, subtract
from recipemgr.engine.tokens.axes import (
    token_factors,
)
from recipemgr.engine.tokens.context import Operand, Rule, TokenLowering, permuted
from recipemgr.engine.tokens.kernels.slot_formulas import UNROLL
from recipemgr.engine.tokens.sources import Reduction
from recipemgr.engine.tokens.values import FLOAT, Tokens


def reduced(node: Node, combine: str, x: Tokens, terms: Expression | None = None) -> Tokens:
    """Reduce along the last axis. ``terms`` takes the place of the tensor's own expression."""
    if not x.axes or token_factors(x.axes[-1:]) or x.dtype != FLOAT:
        raise Unsupported("it reduces over tokens, or reduces integers")
    # The kernel takes whole steps of channels, so the last is repeated, or in a sum left out.
    length = x.channels.shape[-1]
    places = np.arange(round_up(length, UNROLL))
    channels = x.channels.take(places, axis=-1, mode="clip")
    terms, groups = (
        permuted(node, x.expression if terms is None else terms, channels),
        x.channels.size // length,
    )
    if combine == "add" and length % UNROLL:
        terms = apply("where", np.tile(places < length, groups), terms, real(0))
    reduction = Reduction(groups, node=node, operands=[terms], combine=combine)
    return Tokens.in_order(reduction.view(), (*x.axes[:-1], ()), is_whole=x.is_whole)


def _mean(node: Node, x: Tokens, terms: Expression | None = None) -> Tokens:
    total = reduced(node, "add", x, terms)
    return total.replace(expression=multiply(total.expression, real(1 / x.channels.shape[-1])))


_COMBINE = {
    "GlobalAveragePool": "",
    "ReduceMax": "maximum",
    "ReduceMean": "",
    "ReduceMin": "minimum",
    "ReduceSum": "add",
}


def _reduce(lowering: TokenLowering, node: Node) -> Tokens:
    x, axes = lowering.tokens(node.inputs[0]).real(), lowering.static(node, 1, "axes")
    axes = np.arange(2, len(x.axes)) if node.op == "GlobalAveragePool" else axes
    if axes is None or axes.tolist() not in ([-1], [len(x.axes) - 1]):
        raise Unsupported("it reduces along another axis than the channels")
    result = reduced(node, _COMBINE[node.op], x) if _COMBINE[node.op] else _mean(node, x)
    if node.attributes.get("keepdims", 1):
        return result
    return result.replace(axes=result.axes[:-1], channels=result.channels[..., 0])


def _norm(lowering: TokenLowering, node: Node) -> Tokens:
    """Lower a layer norm, an RMS norm, or ``Standardize``, which is a layer norm's first part."""
    x = lowering.tokens(node.inputs[0]).real()
    if len(node.outputs) > 1 or node.attributes.get("axis", -1) not in (-1, len(x.axes) - 1):
        raise Unsupported("it gives its statistics, or works along several axes")
    epsilon = real(node.attributes.get("epsilon", 1e-5))
    parameters = [lowering.operand(name) for name in node.inputs[1:] if name]
    if node.op == "Standardize":
        if not isinstance(given := parameters.pop(), np.ndarray) or given.size > 1:
            raise Unsupported("its epsilon is not one number")
        epsilon = given.reshape(())

    def combined(how: Callable[..., Expression], *operands: Operand) -> Tokens:
        result, expressions = lowering.aligned(node, operands)
        return result.replace(expression=how(*expressions))

    def centered() -> Tokens:
        """Subtract the mean anew for each use, which is quicker than to store the difference."""
        return x if mean is None else combined(subtract, x, mean)

    mean = None if node.op == "RMSNormalization" else _mean(node, x)
    first, x = centered(), centered()
    variance = _mean(node, first, multiply(first.expression, first.expression))
    deviation = apply("sqrt", add(variance.expression, epsilon))
    x = combined(multiply, x, variance.replace(expression=apply("divide", real(1), deviation)))
    for how, parameter in zip((multiply, add), parameters, strict=False):
        x = combined(how, x, parameter)
    return x


RULES: dict[str, Rule] = {
    **dict.fromkeys(_COMBINE, _reduce),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "Standardize"), _norm),
}
