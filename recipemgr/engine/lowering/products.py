"""Convolutions and Linear layers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recipemgr.engine.graph.constants import along
from recipemgr.engine.graph.layers import CONVOLUTIONS, WeightLayer
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.kernels.formulas import (
    Expression,
    Producer,
    Work,
    apply,
    epilogue_of,
    views_in,
)
from recipemgr.engine.kernels.packing import Encoding
from recipemgr.engine.kernels.spmm import SpmmInput, blocking_for, spmm_work
from recipemgr.engine.kernels.views import (
    Array,
    Buffer,
    Layout,
    Shape,
    View,
    ceil_div,
    constant,
)
from recipemgr.engine.kernels.window import MOST_INTEGER_TAPS, Planes
from recipemgr.engine.lowering import sources
from recipemgr.engine.lowering.algebra import (
    Quantized,
    add,
    multiply,
    real,
    subtract,
    to_float,
)
from recipemgr.engine.lowering.context import Lowering, Value, layout_of
from recipemgr.engine.lowering.elementwise import Rule
from recipemgr.engine.lowering.reductions import multiply_activations
from recipemgr.engine.lowering.windows import image_layout, slide, window_of
from recipemgr.engine.planning.costs import cheapest_encoding


class _Activations(NamedTuple):
    """A layer's input. Floats have no zero point, and an integer operator's input no scale."""

    values: Expression
    dtype: np.dtype[np.generic]
    zero_point: View | Array | None = None
    scale: Array | None = None


@dataclass(eq=False)
class _Spmm(Producer):
    lowering: Lowering
    shape: Shape
    layout: Layout
    layer: WeightLayer
    encoding: Encoding
    source: SpmmInput

    def work(self, expression: Expression, output: View) -> Work:
        lowering, layer, target = self.lowering, self.layer, self.lowering.target
        epilogue = epilogue_of(expression, output, lowering.as_matrix(self.shape, self.layout))
        vectors = ceil_div(self.source.columns, target.lanes)
        threads = lowering.threads_for(2 * layer.entries[self.encoding] * max(vectors, 4))
        blocking = blocking_for(self.encoding, layer.channels, self.source.columns, threads, target)
        packed = layer.packed(self.encoding, blocking, target)
        lowering.packed.append(packed)
        lowering.overwritable[output.buffer] = _overwritable(expression, output, self.source)
        return spmm_work(self.source, packed, self.encoding, blocking, epilogue, threads, target)


def _overwritable(expression: Expression, output: View, source: SpmmInput) -> list[Buffer]:
    """The residuals that the output may replace: each element is read just where it is written."""
    views = views_in(expression)
    unlike = {
        view.buffer
        for view in views
        if View(output.buffer, view.dtype, view.shape, view.strides, view.offset) != output
    }
    return [view.buffer for view in views if view.buffer not in {source.matrix.buffer, *unlike}]


def _layer(lowering: Lowering, node: Node) -> Value:
    layer = lowering.layers.get(node)
    if layer is None and node.op == "MatMul":
        return multiply_activations(lowering, node)
    if layer is None:
        raise Unsupported("its weights are not constant")
    if layer.is_integer and lowering.target.dot is None:
        raise Unsupported("this CPU has no instruction for products of bytes")
    x, rank = _activations(lowering, layer), len(lowering.shape(node.outputs[0]))
    if node.op in CONVOLUTIONS:
        sums, axis = _convolve(lowering, layer, x), 1
    else:
        sums, axis = _linear(lowering, layer, x), rank - 1
    if layer.is_integer and x.scale is None:
        return sums
    scale = real(1) if x.scale is None else real(x.scale * along(layer.scale, axis, rank))
    return _scaled_with_bias(lowering, layer, sums, scale, axis)


def _activations(lowering: Lowering, layer: WeightLayer) -> _Activations:
    node, name = layer.node, layer.node.inputs[0]
    value, dtype = lowering.value(name), lowering.dtype(name)
    if not layer.is_integer:
        return _Activations(lowering.expression(name), dtype)
    if isinstance(value, Quantized):
        dtype, scale, zero_point = value.grid
        return _Activations(value.codes, dtype, np.asarray(zero_point), np.asarray(scale))
    zero = lowering.materialized(node.inputs[2]) if node.input(2) else np.zeros((), dtype)
    if dtype == np.float32 or not isinstance(zero, View | np.ndarray) or zero.size != 1:
        raise Unsupported("its input does not have a single zero point")
    return _Activations(value, dtype, zero.reshape(()) if isinstance(zero, np.ndarray) else zero)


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
        # A bias in the units of the sums is added to them exactly.
        if steps.shape == (layer.channels,) and np.allclose(unit.ravel(), scale.ravel(), 1e-6, 0):
            sums, name = add(sums, along(steps.astype(np.int32), axis, rank)), ""
    result = multiply(to_float(sums) if layer.is_integer else sums, real(scale * alpha))
    if not name:
        return result
    bias = lowering.materialized(name)
    if node.op in CONVOLUTIONS:
        return add(result, along(np.asarray(bias), axis, rank))
    lowering.check_broadcast(node, [name])
    return add(result, multiply(bias, beta))


def _linear(lowering: Lowering, layer: WeightLayer, x: _Activations) -> Expression:
    values = x.values
    if layer.node.attributes.get("transA"):
        values = lowering.store(values, x.dtype).transposed((1, 0))
    *tokens, width = values.shape
    if width != layer.inputs:
        raise Unsupported("its input does not fit its weights")
    # The tokens may be in any order, so they keep the one that they have.
    order = [axis for axes in layout_of(values) for axis in axes if axis < len(tokens)]
    layout = Layout((len(tokens),), tuple(order))
    encoding = cheapest_encoding(layer, math.prod(tokens), lowering.target)
    channels, _ = layer.channels_and_taps(encoding)
    source = sources.of_tokens(lowering, lowering.store(values, x.dtype, layout), layout, channels)
    spmm = _Spmm(lowering, (*tokens, layer.channels), layout, layer, encoding, source)
    return _centered(lowering, spmm, x)


def _convolve(lowering: Lowering, layer: WeightLayer, x: _Activations) -> Expression:
    window = window_of(lowering, layer.node, layer.shape[2:])
    batch, channels, *_ = x.values.shape
    if channels != layer.groups * layer.shape[1]:
        raise Unsupported("its input does not fit its weights")
    layout = image_layout(len(x.values.shape))
    images = lowering.store(x.values, x.dtype, layout)
    zero = constant(x.zero_point) if isinstance(x.zero_point, np.ndarray) else x.zero_point
    if layer.is_depthwise and window.taps <= MOST_INTEGER_TAPS:
        sums = slide(lowering, Planes(images, zero, layer.weights()), window)
        return apply("to_integer", sums) if layer.is_integer else sums

    columns = batch * math.prod(window.grid)
    encoding = cheapest_encoding(layer, columns, lowering.target)
    source = sources.of_images(lowering, images, window, *layer.channels_and_taps(encoding))
    shape = (batch, layer.channels, *window.grid)
    spmm = _Spmm(lowering, shape, layout, layer, encoding, source._replace(padding=zero))
    sums = _centered(lowering, spmm, x)
    if window.grid == window.outputs:
        return sums
    # Where padding does not keep the size, the edge is computed too, and then left out.
    view = lowering.store(sums, np.int32 if layer.is_integer else np.float32)
    for axis, size in enumerate(window.outputs, start=2):
        view = view.sliced(axis, slice(size))
    return view


def _centered(lowering: Lowering, spmm: _Spmm, x: _Activations) -> Expression:
    """The sums of integers, less what the input's zero point has added to them."""
    sums = lowering.defer(spmm)
    if x.zero_point is None:
        return sums
    totals = along(spmm.layer.totals, spmm.layout.rows[0], len(spmm.shape))
    # The kernel reads bytes as signed or unsigned, whichever its instruction takes.
    shift = 128 * ((x.dtype == np.int8) - (lowering.target.dot == "sdot"))
    if isinstance(x.zero_point, View):
        zero = add(x.zero_point.first(), np.array(shift, np.int32))
        return subtract(sums, apply("multiply", zero, totals))
    return subtract(sums, np.asarray((int(x.zero_point) + shift) * totals, np.int32))


RULES: dict[str, Rule] = dict.fromkeys((*CONVOLUTIONS, "Gemm", "MatMul", "MatMulInteger"), _layer)
