"""Operators that only move elements. Most become another view of the same memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.kernels.formulas import producer_in
from recipemgr.engine.kernels.views import Layout, Shape, View, allocate
from recipemgr.engine.lowering.algebra import Quantized, QuantParams
from recipemgr.engine.lowering.context import Lowering, Value, layout_of
from recipemgr.engine.lowering.elementwise import Rule, grid_of


def _rearranged(lowering: Lowering, node: Node, move: Callable[[View], View]) -> Value:
    """Apply ``move`` to the view of the node's first input. Quantized values stay bytes."""
    value = lowering.value(node.inputs[0])
    if isinstance(value, Quantized) and value.grid.is_uniform:
        return Quantized(move(lowering.store(value.codes, value.grid.dtype)), value.grid)
    return move(lowering.view(node.inputs[0]))


def reshaped(lowering: Lowering, view: View, shape: Shape) -> View:
    in_order = Layout((), tuple(range(len(view.shape))))
    result = view.reshaped(shape) or lowering.copy(view, in_order).reshaped(shape)
    assert result
    return result


def _reshape(lowering: Lowering, node: Node) -> Value:
    lowering.static(node, 1)
    shape = lowering.shape(node.outputs[0])
    if lowering.info.types[node.inputs[0]].size != lowering.info.types[node.outputs[0]].size:
        raise Unsupported("its shape does not fit its input")
    return _rearranged(lowering, node, lambda view: reshaped(lowering, view, shape))


def _transpose(lowering: Lowering, node: Node) -> Value:
    rank = len(lowering.shape(node.inputs[0]))
    axes = node.attributes.get("perm", range(rank)[::-1])
    if sorted(axes) != list(range(rank)):
        raise Unsupported("its axes do not fit its input")
    return _rearranged(lowering, node, lambda view: view.transposed(axes))


def _expand(lowering: Lowering, node: Node) -> Value:
    lowering.static(node, 1)
    return _rearranged(lowering, node, lambda view: view.broadcast(lowering.shape(node.outputs[0])))


def _slice(lowering: Lowering, node: Node) -> Value:
    starts, ends = lowering.static(node, 1, "starts"), lowering.static(node, 2, "ends")
    axes = lowering.static(node, 3, "axes", range(len(starts)))
    steps = lowering.static(node, 4, default=[1] * len(starts))
    if min(steps, default=1) < 1:
        raise Unsupported("it steps backwards")

    def sliced(view: View) -> View:
        for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
            view = view.sliced(int(axis), slice(*map(int, bounds)))
        return view

    return _rearranged(lowering, node, sliced)


def _split(lowering: Lowering, node: Node) -> list[Value]:
    lowering.static(node, 1)
    axis = node.attributes.get("axis", 0)
    parts = _parts([lowering.shape(name)[axis] for name in node.outputs])
    return [_rearranged(lowering, node, lambda view: view.sliced(axis, part)) for part in parts]  # noqa: B023


def _parts(sizes: list[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _gather(lowering: Lowering, node: Node) -> Value:
    axis, index = node.attributes.get("axis", 0), lowering.static(node, 1)
    size = lowering.shape(node.inputs[0])[axis]
    if index.size != 1 or not -size <= index.item() < size:
        raise Unsupported("it takes more than one position, or one out of range")
    position, shape = index.item() % size, lowering.shape(node.outputs[0])
    part = slice(position, position + 1)
    return _rearranged(
        lowering, node, lambda view: reshaped(lowering, view.sliced(axis, part), shape)
    )


def _concat(lowering: Lowering, node: Node) -> Value:
    """Make each input some rows of the output. One that is not stored yet is written there."""
    shape, grid = lowering.shape(node.outputs[0]), _grid_after(lowering, node)
    axis = node.attributes["axis"] % len(shape)
    first = lowering.expression(node.inputs[0])
    rows, columns = layout_of(first)
    if axis in columns and any(shape[row] > 1 for row in rows):
        raise Unsupported("it joins along pixels or tokens, not channels")
    layout = Layout(
        rows if axis in rows else (*rows, axis), tuple(other for other in columns if other != axis)
    )
    output = allocate(shape, grid.dtype if grid else lowering.dtype(node.outputs[0]), layout)
    parts = _parts([lowering.shape(name)[axis] for name in node.inputs])
    for name, part in zip(node.inputs, parts, strict=True):
        if part.start == part.stop:
            continue
        value = lowering.value(name)
        producer = producer_in(lowering.expression(name))
        is_direct = name in lowering.fusable and (not producer or producer.layout == layout)
        if grid and isinstance(value, Quantized) and value.grid.same_as(grid):
            piece = value.codes if is_direct else lowering.store(value.codes, grid.dtype)
        else:
            piece = lowering.expression(name) if is_direct else lowering.materialized(name)
            piece = grid.quantize(piece) if grid else piece
        lowering.write(piece, output.sliced(axis, part), layout)
    return Quantized(output, grid) if grid else output


def _grid_after(lowering: Lowering, node: Node) -> QuantParams | None:
    """Find how the node's only user quantizes it, so that the node can do that itself."""
    graph, output = lowering.info.graph, node.outputs[0]
    users = graph.consumers.get(output, [])
    if output in graph.outputs or [user.op for user in users] != ["QuantizeLinear"]:
        return None
    is_plain = lowering.info.is_typed(users[0]) and all(map(graph.is_constant, users[0].reads[1:]))
    grid = grid_of(lowering, users[0]) if is_plain else None
    return grid if grid and grid.is_uniform else None


def _resize(lowering: Lowering, node: Node) -> Value:
    """Lower nearest-neighbour upsampling by two, in which each pixel becomes two by two."""
    source, shape = lowering.shape(node.inputs[0]), lowering.shape(node.outputs[0])
    scales, attributes = lowering.static(node, 2, default=np.empty(0)), node.attributes
    position = attributes.get("coordinate_transformation_mode", b"half_pixel")
    rounding = attributes.get("nearest_mode", b"round_prefer_floor")
    if (
        lowering.info.graph.opset < 11
        or attributes.get("mode", b"nearest") != b"nearest"
        or (position, rounding)
        not in ((b"asymmetric", b"floor"), (b"half_pixel", b"round_prefer_floor"))
        or (scales % 1).any()
        or len(source) != 4
        or shape != (*source[:2], 2 * source[2], 2 * source[3])
    ):
        raise Unsupported("only nearest upsampling by two is built in")

    def doubled(view: View) -> View:
        batch, channels, height, width = source
        strides = (*view.strides[:3], 0, view.strides[3], 0)
        spread = View(
            view.buffer, view.dtype, (batch, channels, height, 2, width, 2), strides, view.offset
        )
        return reshaped(lowering, lowering.copy(spread, Layout((1,), (0, 2, 3, 4, 5))), shape)

    return _rearranged(lowering, node, doubled)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    "Concat": _concat,
    "Expand": _expand,
    "Gather": _gather,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
}
