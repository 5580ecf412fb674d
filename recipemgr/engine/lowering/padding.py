"""Padding with a constant, where it cannot become part of a convolution's window."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.kernels.formulas import Expression, apply
from recipemgr.engine.kernels.geometry import SlidingWindow
from recipemgr.engine.kernels.sizes import is_symbolic
from recipemgr.engine.kernels.views import Array, Shape, View, computed, offset_of
from recipemgr.engine.lowering.algebra import Quantized, as_integers
from recipemgr.engine.lowering.context import Lowering, Value
from recipemgr.engine.lowering.elementwise import Rule


def padded(
    lowering: Lowering, view: View, before: Sequence[int], shape: Shape, filling: View | Array
) -> View:
    """Copy ``view`` into a tensor of ``shape``, with so many elements ``before`` it on each axis.

    It reads what lies around the view as if that were the padding, and then masks it out.
    """
    moved = offset_of(before, view.strides)
    grown = View(view.buffer, view.dtype, shape, view.strides, view.offset - moved)
    is_integer = view.dtype.kind != "f" and isinstance(filling, np.ndarray)
    result: Expression = grown
    for axis, (first, size) in enumerate(zip(before, view.shape, strict=True)):
        after = shape[axis] - first - size
        if any(is_symbolic(margin) or margin > 0 for margin in (first, after)):
            line = tuple(n if other == axis else 1 for other, n in enumerate(shape))
            mask = computed(_inside, (), (first, size, shape[axis]), line, np.int32)
            result = apply("where", mask, result, as_integers(filling) if is_integer else filling)
    if result is grown:
        return grown
    margins = [abs(a) + abs(b - c) for a, b, c in zip(before, shape, view.shape, strict=True)]
    reach = offset_of(margins, view.strides)
    output = lowering.store(result, view.dtype, view.layout())
    for part in lowering.segment.steps[-1].work:
        part[:] = [call._replace(reach=call.reach + reach) for call in part]
    return output


def _inside(first: int, size: int, length: int) -> Array:
    places = np.arange(length) - first
    return (places >= 0) & (places < size)


def with_padding_copied(
    lowering: Lowering, images: View, window: SlidingWindow, filling: View | Array
) -> tuple[View, SlidingWindow]:
    """Give a copy of the images that has the window's padding, and the window on that."""
    shape = (*images.shape[:2], *window.padded_inputs)
    images = padded(lowering, images, (0, 0, *window.pads), shape, filling)
    return images, replace(window, inputs=shape[2:], pads=(0,) * len(window.pads))


def _pad(lowering: Lowering, node: Node) -> Value:
    name, shape = node.inputs[0], lowering.shape(node.outputs[0])
    if node.attributes.get("mode", b"constant") != b"constant" or lowering.info.is_known(name):
        raise Unsupported("it pads a constant, or pads with something other than a constant")
    pads, before = lowering.static(node, 1, "pads"), np.zeros(len(shape), object)
    before[lowering.static(node, 3, default=slice(None))] = pads[: len(pads) // 2]
    filling = np.asarray(lowering.static(node, 2, "value", 0), lowering.dtype(name)).reshape(())
    value = lowering.value(name)
    if isinstance(value, Quantized) and value.grid.is_uniform and filling == 0:
        codes = lowering.store(value.codes, value.grid.dtype)
        zero_point = np.asarray(value.grid.zero_point)
        return Quantized(padded(lowering, codes, before.tolist(), shape, zero_point), value.grid)
    return padded(lowering, lowering.view(name), before.tolist(), shape, filling)


RULES: dict[str, Rule] = {"Pad": _pad}
