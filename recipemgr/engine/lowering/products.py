"""Convolutions and Linear layers: their inputs, scales and biases. A family gives their sums."""

from __future__ import annotations

import numpy as np

from recipemgr.engine.graph.constants import along
from recipemgr.engine.graph.layers import CONVOLUTIONS, WeightLayer
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.kernels.formulas import (
    Expression,
)
from recipemgr.engine.kernels.views import (
    Array,
    View,
)
from recipemgr.engine.lowering.algebra import (
    Quantized,
    add,
    multiply,
    real,
    to_float,
)
from recipemgr.engine.lowering.context import Lowering, Value
from recipemgr.engine.lowering.elementwise import Rule
from recipemgr.engine.lowering.families import ranked
from recipemgr.engine.lowering.family import Activations
from recipemgr.engine.lowering.reductions import multiply_activations


def _layer(lowering: Lowering, node: Node) -> Value:
    layer = lowering.layers.get(node)
    if layer is None and node.op == "MatMul":
        return multiply_activations(lowering, node)
    if layer is None:
        raise Unsupported("its weights are not constant")
    if layer.is_integer and lowering.target.dot is None:
        raise Unsupported("this CPU has no instruction for products of bytes")
    x, rank = _activations(lowering, layer), len(lowering.shape(node.outputs[0]))
    axis = 1 if node.op in CONVOLUTIONS else rank - 1
    sums = _sums(lowering, layer, x, axis)
    if layer.is_integer and x.scale is None:
        return sums
    scale = real(1) if x.scale is None else real(x.scale * along(layer.scale, axis, rank))
    return _scaled_with_bias(lowering, layer, sums, scale, axis)


def _activations(lowering: Lowering, layer: WeightLayer) -> Activations:
    node, name = layer.node, layer.node.inputs[0]
    value, dtype = lowering.value(name), lowering.dtype(name)
    if not layer.is_integer:
        return Activations(lowering.expression(name), dtype)
    if isinstance(value, Quantized):
        dtype, scale, zero_point = value.grid
        return Activations(value.codes, dtype, np.asarray(zero_point), np.asarray(scale))
    zero = lowering.materialized(node.inputs[2]) if node.input(2) else np.zeros((), dtype)
    if dtype == np.float32 or not isinstance(zero, View | np.ndarray) or zero.size != 1:
        raise Unsupported("its input does not have a single zero point")
    return Activations(value, dtype, zero.reshape(()) if isinstance(zero, np.ndarray) else zero)


def _scaled_with_bias(
    lowering: Lowering, layer: WeightLayer, sums: Expression, scale: Array, axis: int
) -> Expression:
    node, graph, rank = layer.node, lowering.info.graph, len(sums.shape)
    name = node.input(2)
    alpha, beta = (real(node.attributes.get(factor, 1)) for factor in ("alpha", "beta"))
    if name and node.op in CONVOLUTIONS and lowering.static(node, 2).shape != (layer.channels,):
        raise Unsupported("its bias is not by channel")
    if layer.is_integer and name in graph.quantized and alpha == beta == 1:
        steps, unit = graph.integers_and_scale(name)
        is_same_unit = steps.shape == (layer.channels,) and np.all(
            abs(unit.ravel() - scale.ravel()) <= 1e-6 * abs(scale.ravel())
        )
        # A bias in the units of the sums is added to them exactly.
        if is_same_unit:
            sums, name = add(sums, along(steps.astype(np.int32), axis, rank)), ""
    result = multiply(to_float(sums) if layer.is_integer else sums, real(scale * alpha))
    if not name or beta == 0:  # which keeps a NaN in the bias out
        return result
    bias = lowering.materialized(name)
    if node.op in CONVOLUTIONS:
        return add(result, along(np.asarray(bias), axis, rank))
    lowering.check_broadcast(node, [name])
    return add(result, multiply(bias, beta))


def _sums(lowering: Lowering, layer: WeightLayer, x: Activations, axis: int) -> Expression:
    """Hand the layer to the cheapest family that takes it. ``axis`` is that of the channels."""
    if layer.node.op == "Gemm" and len(x.values.shape) != 2:
        raise Unsupported("its input is no matrix")
    if layer.node.attributes.get("transA"):
        x = x._replace(values=lowering.store(x.values, x.dtype).transposed((1, 0)))
    if x.values.shape[axis] != layer.groups * layer.shape[1]:
        raise Unsupported("its input does not fit its weights")
    for _, family in ranked(layer, layer.positions(lowering.info), lowering.target):
        if (sums := family.lower(lowering, layer, x)) is not None:
            return sums
    raise Unsupported("no family of kernels takes it")


RULES: dict[str, Rule] = dict.fromkeys((*CONVOLUTIONS, "Gemm", "MatMul", "MatMulInteger"), _layer)
