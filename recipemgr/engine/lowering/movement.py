"""Operators that only move elements. Most become another view of the same memory."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable

import numpy as np

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.kernels.formulas import (
    Apply,
    Expression,
    Producer,
    apply,
    in_order,
    producer_in,
)
from recipemgr.engine.kernels.geometry import grid_offsets
from recipemgr.engine.kernels.views import Array, Layout, Shape, View, allocate
from recipemgr.engine.lowering.algebra import Quantized, QuantParams
from recipemgr.engine.lowering.context import Lowering, Value, layout_of
from recipemgr.engine.lowering.elementwise import Rule, grid_of

_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
KEEP_THE_MATRIX = (*_RESHAPES, "Transpose")
"""The operators that may only rename the axes of a kernel's result."""


def rearranged(lowering: Lowering, node: Node, move: Callable[[View], View]) -> Value:
    """Apply ``move`` to the view of the node's first input. Quantized values stay bytes."""
    value = lowering.value(node.inputs[0])
    lowering.unfused.add(node.inputs[0])
    if isinstance(value, Quantized) and value.grid.is_uniform:
        return Quantized(move(lowering.store(value.codes, value.grid.dtype)), value.grid)
    return move(lowering.view(node.inputs[0]))


def _fused(lowering: Lowering, node: Node, move: Callable[[View], View | None]) -> Value | None:
    """Give other axes to a kernel's result that is not stored yet, so that more can be fused.

    That works if ``move`` leaves the rows and the columns of the result as they are.
    """
    value = lowering.value(node.inputs[0])
    if node.inputs[0] not in lowering.fusable or isinstance(value, Quantized):
        return None
    if not (old := producer_in(value)):
        return None
    probe = allocate(old.shape, np.float32, old.layout)
    if not (result := move(probe)):
        return None
    layout, matrix = result.layout(), probe.matrix(old.layout)
    order = layout.rows + layout.columns
    if matrix is None or result.matrix(layout) != matrix:
        return None

    def moved(tensor: View | Array) -> View | Array | None:
        if isinstance(tensor, View):
            return move(tensor.broadcast(old.shape))
        tensor = tensor.reshape((1,) * (len(old.shape) - tensor.ndim) + tensor.shape)
        sizes = [tensor.shape[axis] for axis in old.layout.rows]
        if not tensor.size == math.prod(sizes) == matrix.shape[0]:
            return None
        by_row = tensor.transpose(old.layout.rows + old.layout.columns)
        sizes = [result.shape[axis] if axis in layout.rows else 1 for axis in order]
        return by_row.reshape(sizes).transpose(np.argsort(order))

    new: dict[int, Expression] = {}
    for part in in_order(value):
        own: Expression | None = part
        if isinstance(part, Apply):
            own = apply(part.operation, *(new[id(argument)] for argument in part.arguments))
        elif isinstance(part, Producer):
            own = part.moved(result.shape, layout)
        elif isinstance(part, np.ndarray | View):
            own = (
                part.reshape(()) if isinstance(part, np.ndarray) and part.size == 1 else moved(part)
            )
        if own is None:
            return None
        new[id(part)] = own
    return new[id(value)]


def reshaped(lowering: Lowering, view: View, shape: Shape) -> View:
    one_row = Layout((), tuple(range(len(view.shape))))
    result = view.reshaped(shape) or lowering.copy(view, one_row).reshaped(shape)
    assert result
    return result


def _reshape(lowering: Lowering, node: Node) -> Value:
    lowering.static(node, 1)
    shape = lowering.shape(node.outputs[0])
    if lowering.info.types[node.inputs[0]].size != lowering.info.types[node.outputs[0]].size:
        raise Unsupported("its shape does not fit its input")
    fused = _fused(lowering, node, lambda view: view.reshaped(shape))
    return fused or rearranged(lowering, node, lambda view: reshaped(lowering, view, shape))


def _transpose(lowering: Lowering, node: Node) -> Value:
    rank = len(lowering.shape(node.inputs[0]))
    axes = node.attributes.get("perm", range(rank)[::-1])
    if sorted(axes) != list(range(rank)):
        raise Unsupported("its axes do not fit its input")
    move = operator.methodcaller("transposed", axes)
    return _fused(lowering, node, move) or rearranged(lowering, node, move)


def _expand(lowering: Lowering, node: Node) -> Value:
    lowering.static(node, 1)
    return rearranged(lowering, node, lambda view: view.broadcast(lowering.shape(node.outputs[0])))


def _slice(lowering: Lowering, node: Node) -> Value:
    starts, ends = lowering.static(node, 1, "starts"), lowering.static(node, 2, "ends")
    axes = lowering.static(node, 3, "axes", range(len(starts)))
    steps = lowering.static(node, 4, default=[1] * len(starts))
    if min(steps, default=1) < 1:
        raise Unsupported("it steps backwards")

    def sliced(view: View) -> View:
        for axis, *bounds in zip(
            *(np.asarray(x).tolist() for x in (axes, starts, ends, steps)), strict=True
        ):
            view = view.sliced(axis, slice(*bounds))
        return view

    return rearranged(lowering, node, sliced)


def _split(lowering: Lowering, node: Node) -> list[Value]:
    lowering.static(node, 1)
    axis = node.attributes.get("axis", 0)
    parts = _parts([lowering.shape(name)[axis] for name in node.outputs])
    return [rearranged(lowering, node, lambda view: view.sliced(axis, part)) for part in parts]  # noqa: B023


def _parts(sizes: list[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _gather(lowering: Lowering, node: Node) -> Value:
    """Lower a gather of evenly spaced positions, which are another view."""
    source, shape = lowering.shape(node.inputs[0]), lowering.shape(node.outputs[0])
    axis, index = node.attributes.get("axis", 0) % len(source), lowering.static(node, 1)
    if not -source[axis] <= int(index.min()) <= int(index.max()) < source[axis]:
        raise Unsupported("it takes a position that is out of range")
    index = np.asarray(index % int(source[axis]) if (index < 0).any() else index)
    first = int(index.flat[0])
    steps = [int(index.take(min(1, n - 1), a).flat[0]) - first for a, n in enumerate(index.shape)]
    is_even = np.array_equal(index.ravel() - first, grid_offsets(index.shape, steps))
    if not is_even or min(steps, default=0) < 0:
        raise Unsupported("the positions that it takes are not evenly spaced")

    def gathered(view: View) -> View:
        before, (stride, *after) = view.strides[:axis], view.strides[axis:]
        strides = (*before, *(step * stride for step in steps), *after)
        return View(view.buffer, view.dtype, shape, strides, view.offset + first * stride)

    return rearranged(lowering, node, gathered)


def _concat(lowering: Lowering, node: Node) -> Value:
    """Make each input a part of the output. One that is not stored yet is written there.

    The parts are some rows or else runs of columns, each of which overwrites the spill of the last.
    """
    shape, grid = lowering.shape(node.outputs[0]), _grid_after(lowering, node)
    axis = node.attributes["axis"] % len(shape)
    first = lowering.expression(node.inputs[0])
    rows, columns = layout_of(first)
    if axis in columns and any(shape[row] != 1 for row in rows):
        rows, columns = rows + columns[: columns.index(axis)], columns[columns.index(axis) :]
    elif axis not in rows:
        rows, columns = (*rows, axis), tuple(other for other in columns if other != axis)
    layout = Layout(rows, columns)
    output = allocate(shape, grid.dtype if grid else lowering.dtype(node.outputs[0]), layout)
    parts = _parts([lowering.shape(name)[axis] for name in node.inputs])
    for name, part in zip(node.inputs, parts, strict=True):
        if part.start == part.stop:
            continue
        value = lowering.value(name)
        producer = producer_in(lowering.expression(name))
        place = output.sliced(axis, part)
        fits = not producer or (_agree(producer, layout) and place.matrix(producer.layout))
        is_direct = name in lowering.fusable and fits
        lowering.unfused.update([] if fits else [name])
        if grid and isinstance(value, Quantized) and value.grid.same_as(grid):
            piece = value.codes if is_direct else lowering.store(value.codes, grid.dtype)
        else:
            piece = lowering.expression(name) if is_direct else lowering.materialized(name)
            piece = grid.quantize(piece) if grid else piece
        lowering.write(piece, place, layout)
    return Quantized(output, grid) if grid else output


def _agree(producer: Producer, layout: Layout) -> bool:
    """Tell whether a producer has that layout, but for the axes of size 1."""
    ours, theirs = (
        [[axis for axis in axes if producer.shape[axis] != 1] for axes in own]
        for own in (producer.layout, layout)
    )
    return ours == theirs


def _grid_after(lowering: Lowering, node: Node) -> QuantParams | None:
    """Find how the node's only user quantizes it, so that the node can do that itself."""
    graph, output = lowering.info.graph, node.outputs[0]
    users = graph.consumers.get(output, [])
    if output in graph.outputs or [user.op for user in users] != ["QuantizeLinear"]:
        return None
    is_plain = lowering.info.is_typed(users[0]) and all(map(graph.is_constant, users[0].reads[1:]))
    grid = grid_of(lowering, users[0]) if is_plain else None
    return grid if grid and grid.is_uniform else None


RULES: dict[str, Rule] = {
    **dict.fromkeys(_RESHAPES, _reshape),
    "Concat": _concat,
    "Expand": _expand,
    "Gather": _gather,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
}
