"""Padding with a constant, where it cannot become part of a convolution's window."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from recipemgr.engine.graph.constants import along
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.kernels.formulas import Expression, apply
from recipemgr.engine.kernels.views import Array, Shape, View
from recipemgr.engine.lowering.algebra import Quantized, as_integers
from recipemgr.engine.lowering.context import Lowering, Value
from recipemgr.engine.lowering.elementwise import Rule


def padded(
    lowering: Lowering, view: View, before: Sequence[int], shape: Shape, filling: View | Array
) -> View:
    """Copy ``view`` into a tensor of ``shape``, with so many elements ``before`` it on each axis.

    It reads what lies around the view as if that were the padding, and then masks it out.
    """
    moved = int(np.dot(before, view.strides))
    grown = View(view.buffer, view.dtype, shape, view.strides, view.offset - moved)
    is_integer = view.dtype.kind != "f" and isinstance(filling, np.ndarray)
    result: Expression = grown
    for axis, (first, size) in enumerate(zip(before, view.shape, strict=True)):
        places = np.arange(shape[axis]) - first
        if not (is_inside := (places >= 0) & (places < size)).all():
            mask = along(is_inside.astype(np.int32), axis, len(shape))
            result = apply("where", mask, result, as_integers(filling) if is_integer else filling)
    if result is grown:
        return grown
    reach = int(np.dot(np.abs(before) + np.abs(np.subtract(shape, view.shape)), view.strides))
    output = lowering.store(result, view.dtype, view.layout())
    for part in lowering.segment.steps[-1].work:
        part[:] = [call._replace(reach=call.reach + reach) for call in part]
    return output


def _pad(lowering: Lowering, node: Node) -> Value:
    name, shape = node.inputs[0], lowering.shape(node.outputs[0])
    if node.attributes.get("mode", b"constant") != b"constant" or lowering.info.is_known(name):
        raise Unsupported("it pads a constant, or pads with something other than a constant")
    pads, before = lowering.static(node, 1, "pads"), np.zeros(len(shape), int)
    before[lowering.static(node, 3, default=slice(None))] = pads[: len(pads) // 2]
    filling = np.asarray(lowering.static(node, 2, "value", 0), lowering.dtype(name)).reshape(())
    value = lowering.value(name)
    if isinstance(value, Quantized) and value.grid.is_uniform and filling == 0:
        codes = lowering.store(value.codes, value.grid.dtype)
        zero_point = np.asarray(value.grid.zero_point)
        return Quantized(padded(lowering, codes, before.tolist(), shape, zero_point), value.grid)
    return padded(lowering, lowering.view(name), before.tolist(), shape, filling)


RULES: dict[str, Rule] = {"Pad": _pad}
