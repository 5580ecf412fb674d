"""Operators that combine along an axis: norms, softmax, global pools, and attention's products."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.kernels.elementwise import Combine, Reduction
from recipemgr.engine.kernels.formulas import (
    Expression,
    Producer,
    Work,
    apply,
    substituted,
    views_in,
)
from recipemgr.engine.kernels.views import Array, Layout, Shape, View, computed, constant
from recipemgr.engine.lowering.algebra import (
    add,
    divide,
    dynamic_params,
    multiply,
    real,
    subtract,
    without_factor,
)
from recipemgr.engine.lowering.context import Lowering, Value, layout_of
from recipemgr.engine.lowering.elementwise import Rule
from recipemgr.engine.lowering.movement import reshaped


@dataclass(eq=False)
class _Reduced(Producer):
    lowering: Lowering
    shape: Shape
    layout: Layout
    reduction: Reduction

    def work(self, expression: Expression, output: View) -> Work:
        return self.lowering.elementwise(output, self.layout, expression, self.reduction)


def reduce(
    lowering: Lowering, combine: Combine, x: Expression, axes: Collection[int]
) -> Expression:
    """Combine ``x``, which must have no producer, along ``axes``. They stay, with a size of 1.

    Axes that are evenly spaced in memory go together. Rows go first, as vectors then stay whole.
    """
    layout, shape = layout_of(x), x.shape

    def as_view(tensor: View | Array) -> View:
        return (tensor if isinstance(tensor, View) else constant(tensor)).broadcast(shape)

    x = substituted(x, as_view)
    views = views_in(x)
    wanted = [axis for axis in layout.rows + layout.columns if axis in axes and shape[axis] != 1]
    if not wanted:
        return x
    run = wanted[:1]
    for axis in wanted[1:]:
        if any(view.strides[run[-1]] != view.strides[axis] * shape[axis] for view in views):
            break
        run.append(axis)
    length = math.prod(shape[axis] for axis in run)
    left = tuple(1 if axis in run else size for axis, size in enumerate(shape))

    def with_run_last(view: View) -> View:
        strides = (*view.strides, view.strides[run[-1]])
        return dataclasses.replace(view, shape=(*left, length), strides=strides)

    kept = Layout(
        (*run, *(a for a in layout.rows if a not in run)),
        tuple(a for a in layout.columns if a not in run),
    )
    reduction = Reduction(combine, substituted(x, with_run_last), length)
    result: Expression = lowering.defer(_Reduced(lowering, left, kept, reduction))
    return result if run == wanted else reduce(lowering, combine, lowering.store(result), axes)


def _mean(lowering: Lowering, x: Expression, axes: Collection[int]) -> Expression:
    count = math.prod(x.shape[axis] for axis in axes)
    x, factor = without_factor(x)
    return mean_of(reduce(lowering, "add", x, axes), count, factor)


def mean_of(sums: Expression, count: int, factor: Array) -> Expression:
    """Divide and scale sums. A count may be symbolic, so none is combined with other constants."""
    return multiply(
        multiply(sums, computed(operator.truediv, (1,), (count,), (), np.float32)), factor
    )


def _floats(lowering: Lowering, node: Node) -> Expression:
    if lowering.dtype(node.inputs[0]) != np.float32 or lowering.info.is_known(node.inputs[0]):
        raise Unsupported("it works on integers or on a constant")
    return lowering.materialized(node.inputs[0])


def _reduce(lowering: Lowering, node: Node) -> Value:
    x, shape = _floats(lowering, node), lowering.shape(node.outputs[0])
    rank = len(x.shape)
    if node.op.startswith("Global"):
        axes = set(range(2, rank))
    else:
        axes = {int(axis) % rank for axis in lowering.static(node, 1, "axes", ())}
        if not axes and not node.attributes.get("noop_with_empty_axes"):
            axes = set(range(rank))
    combine = _COMBINE[node.op]
    result = reduce(lowering, combine, x, axes) if combine else _mean(lowering, x, axes)
    return result if result.shape == shape else reshaped(lowering, lowering.store(result), shape)


_COMBINE: dict[str, Combine | None] = {
    "GlobalAveragePool": None,
    "GlobalMaxPool": "maximum",
    "ReduceMax": "maximum",
    "ReduceMean": None,
    "ReduceMin": "minimum",
    "ReduceSum": "add",
}


def _softmax(lowering: Lowering, node: Node) -> Value:
    x = _floats(lowering, node)
    rank = len(x.shape)
    if lowering.info.graph.opset < 13:
        axes = list(range(node.attributes.get("axis", 1) % rank, rank))
    else:
        axes = [node.attributes.get("axis", -1) % rank]
    largest = lowering.store(reduce(lowering, "at_least", x, axes))
    powers = lowering.store(apply("exp", subtract(x, largest)))
    return multiply(powers, lowering.store(divide(real(1), reduce(lowering, "add", powers, axes))))


def _layer_norm(lowering: Lowering, node: Node) -> Value:
    if len(node.outputs) > 1:
        raise Unsupported("it gives its statistics")
    lowering.check_broadcast(node, node.inputs)
    x = _floats(lowering, node)
    weight, *bias = (lowering.materialized(name) for name in node.inputs[1:] if name)
    axes = range(len(x.shape))[node.attributes.get("axis", -1) :]
    if node.op == "LayerNormalization":
        x = subtract(x, lowering.store(_mean(lowering, x, axes)))
    variance = add(
        _mean(lowering, multiply(x, x), axes), real(node.attributes.get("epsilon", 1e-5))
    )
    normalized = multiply(x, lowering.store(divide(real(1), apply("sqrt", variance))))
    scaled = multiply(normalized, weight)
    return add(scaled, bias[0]) if bias else scaled


def _quantize_dynamically(lowering: Lowering, node: Node) -> list[Value]:
    x = _floats(lowering, node)
    axes = range(len(x.shape))

    def scalar(expression: Expression, dtype: DTypeLike) -> View:
        return reshaped(lowering, lowering.store(expression, dtype), ())

    least, most = reduce(lowering, "at_most", x, axes), reduce(lowering, "at_least", x, axes)
    params = dynamic_params(least, most, scalar)
    return [params.quantize(x), params.scale, params.zero_point]


def multiply_activations(lowering: Lowering, node: Node) -> Value:
    """Lower a ``MatMul`` of two activations, as a sum along an axis of a broadcast product.

    Vectors lie along whichever axis of the result is contiguous in its operand.
    """
    shape = lowering.shape(node.outputs[0])
    shapes = [lowering.shape(name) for name in node.inputs]
    if lowering.dtype(node.outputs[0]) != np.float32 or min(map(len, shapes)) < 2:
        raise Unsupported("it is not a product of float matrices")
    depth = shapes[0][-1]
    if depth != shapes[1][-2]:
        raise Unsupported("its operands do not fit")
    (left, left_factor), (right, right_factor) = (
        without_factor(
            lowering.expression(name) if name in lowering.fusable else lowering.materialized(name)
        )
        for name in node.inputs
    )
    rank = len(shape)
    rows, columns = rank - 2, rank - 1
    first = lowering.store(left).broadcast((*shape[:-1], depth))
    second = lowering.store(right).broadcast((*shape[:-2], depth, shape[-1]))
    second = second.transposed((*range(rows), columns, rows))

    # Both are now indexed by the batch, by an axis of the result, and by the depth.
    leader, own, other = first, rows, columns
    if first.strides[rows] != 4 and second.strides[rows] == 4:
        leader, own, other = second, columns, rows
    elif first.strides[rows] != 4 and shape[rows] != 1:
        leader = first = lowering.copy(first, Layout((*range(rows), columns), (rows,)))
    run = [axis for axis in leader.layout().columns if axis != columns and shape[axis] != 1]
    batch_columns = [axis for axis in run[:-1] if run[-1] == rows]
    batch_rows = [axis for axis in range(rows) if axis not in batch_columns]
    layout = Layout((*batch_rows, other), (*batch_columns, own))

    def spread(view: View, missing: int) -> View:
        strides = (*view.strides[:missing], 0, *view.strides[missing:])
        return dataclasses.replace(view, shape=(*shape, depth), strides=strides)

    terms = apply("multiply", spread(first, columns), spread(second, rows))
    product = lowering.defer(_Reduced(lowering, shape, layout, Reduction("add", terms, depth)))
    return multiply(product, real(left_factor * right_factor))


RULES: dict[str, Rule] = {
    **dict.fromkeys(_COMBINE, _reduce),
    "DynamicQuantizeLinear": _quantize_dynamically,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _layer_norm,
    "Softmax": _softmax,
}
