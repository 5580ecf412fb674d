"""Linear layers, in float or INT8."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from recipemgr.engine.costs import suits_int16
from recipemgr.engine.graph.layers import WeightLayer
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.kernels.formulas import Apply, Expression, apply
from recipemgr.engine.kernels.int8 import takes_signed_activations
from recipemgr.engine.kernels.views import Array, View
from recipemgr.engine.lowering import algebra
from recipemgr.engine.lowering.algebra import QuantParams, add, multiply, real, subtract
from recipemgr.engine.tokens.axes import (
    channel_axis,
)
from recipemgr.engine.tokens.context import Rule, TokenLowering, permuted
from recipemgr.engine.tokens.kernels.dots import LENGTH, SHORTEST, Arithmetic
from recipemgr.engine.tokens.rules.arithmetic import divide
from recipemgr.engine.tokens.rules.reductions import reduced
from recipemgr.engine.tokens.sources import Product, width_of
from recipemgr.engine.tokens.values import BYTES, FLOAT, Tokens


def linear(lowering: TokenLowering, node: Node) -> Tokens:
    """Lower a product with constant weights, and any bias."""
    layer, x = lowering.layers.get(node), lowering.tokens(node.inputs[0])
    if layer is None or node.attributes.get("transA") or not x.axes:
        raise Unsupported("its weights are not a constant matrix")
    if x.axes[-1] != channel_axis(layer.inputs) or x.channels.size != layer.inputs:
        raise Unsupported("its input is not one vector for each token")
    if layer.is_integer and (lowering.target.dot is None or layer.inputs == 1):
        raise Unsupported("this CPU has no instruction for products of bytes")
    if layer.is_integer:
        result = _integer_sums(lowering, node, x)
    else:
        result = _float_product(lowering, node, x := x.real())
    axes = (*x.axes[:-1], channel_axis(layer.channels))
    if node.op == "MatMulInteger":
        return Tokens.in_order(result, axes, dtype=np.dtype(np.int32), is_whole=x.is_whole)
    result = multiply(result, real(node.attributes.get("alpha", 1)))
    bias, beta = lowering.static(node, 2), real(node.attributes.get("beta", 1))
    if bias is not None and beta:
        if any(size > 1 for size in bias.shape[:-1]):
            raise Unsupported("its bias is not by channel")
        result = add(result, real(bias * beta).ravel())
    return Tokens.in_order(result, axes, is_whole=x.is_whole)


def _float_product(lowering: TokenLowering, node: Node, x: Tokens) -> Expression:
    """Multiply by float weights. Among INT8 layers, 16-bit integers do, at twice the speed."""
    layer, inputs = lowering.layers[node], permuted(node, x.expression, x.channels)
    if lowering.is_quantized and suits_int16(layer.shape, lowering.target):
        steps = np.linalg.norm(layer.weights(), axis=1).clip(min=SHORTEST) / real(LENGTH)
        if np.isfinite(steps).all():
            squares = reduced(node, "add", x, multiply(x.expression, x.expression)).expression
            step = multiply(
                apply("at_least", apply("sqrt", squares), real(SHORTEST)), real(1 / LENGTH)
            )
            codes = apply("to_integer", divide(inputs, step))
            words = np.rint(layer.weights() / steps[:, None]).astype(np.int16)
            sums = _product(node, layer, codes, "INT16", lambda: words)
            return multiply(algebra.to_float(sums), multiply(step, steps))
    return _product(node, layer, inputs, "float", layer.weights)


def _product(
    node: Node,
    layer: WeightLayer,
    inputs: Expression,
    arithmetic: Arithmetic,
    weights: Callable[[], Array],
) -> View:
    dtype = np.float32 if arithmetic == "float" else np.int32
    return Product(
        layer.channels,
        node=node,
        operands=[inputs],
        dtype=dtype,
        weights=weights,
        arithmetic=arithmetic,
    ).view()


def _integer_sums(lowering: TokenLowering, node: Node, x: Tokens) -> Expression:
    """Multiply the codes, take off what their zero point adds, and apply any scale."""
    layer, params = lowering.layers[node], x.params
    if params is None:
        given = lowering.operand(node.inputs[2]) if node.input(2) else np.zeros((), x.dtype)
        if isinstance(given, str) or x.dtype not in BYTES:
            raise Unsupported("its input does not have a single zero point")
        zero = given.expression if isinstance(given, Tokens) else given.ravel()
        if width_of(zero) > 1:
            raise Unsupported("its input does not have a single zero point")
        params = QuantParams(x.dtype, real(1), zero)
    # Slots hold unsigned codes, of which an instruction for signed ones sees 128 less.
    shift = np.array(128 * (params.dtype == np.int8), np.int32)
    key = id(x.expression), x.channels.tobytes()
    if key not in lowering.shared:
        codes = permuted(node, x.expression, x.channels)
        is_ready = isinstance(codes, Apply) and not shift  # only a formula stores bytes
        lowering.shared[key] = x, codes if is_ready else apply("add", codes, shift)
    codes = lowering.shared[key][1]
    product = _product(node, layer, codes, "INT8", layer.weights)
    shift = np.array(shift - 128 * takes_signed_activations(lowering.target), np.int32)
    zero = algebra.as_integers(params.zero_point)
    if isinstance(zero, np.ndarray):
        sums = subtract(product, np.asarray((zero + shift) * layer.totals))
    else:
        sums = subtract(product, apply("multiply", add(zero, shift), layer.totals))
    if layer.offsets is not None:
        steps = algebra.to_float(subtract(x.expression, zero))
        total = reduced(node, "add", x.replace(dtype=FLOAT), steps).expression
        offsets = layer.offsets.astype(np.int32).ravel()
        sums = add(sums, apply("multiply", apply("to_integer", total), offsets))
    if x.params is None:
        return sums
    return multiply(algebra.to_float(sums), multiply(params.scale, layer.scale))


RULES: dict[str, Rule] = dict.fromkeys(("Gemm", "MatMul", "MatMulInteger"), linear)
