"""The shapes of a graph's values as functions of its inputs' free axes.

Windows, reshapes and slices have a rule. Any other operator is asked for its shapes with each size
moved in turn, and must answer linearly. ONNX Runtime stays the authority: at the typical sizes,
each result has to be the one that it gives.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from recipemgr.engine.graph.evaluation import folded, is_foldable
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Graph
from recipemgr.engine.graph.shapes import ShapeInfo, TensorType
from recipemgr.engine.kernels.sizes import (
    SizeNeeded,
    Symbols,
    exact_quotient,
    is_symbolic,
    typical,
)
from recipemgr.engine.kernels.views import Array, Shape, ceil_div, slice_of

_STEP = 61  # by which a size is moved: a prime, so that a rounded quotient does not look linear
_Evaluate = Callable[[int], int]
_Operands = tuple[dict[str, TensorType], dict[str, Array]]


class SymbolicShapes(ShapeInfo):
    """What is known of a graph's values at inputs of symbolic shapes.

    A ``static`` value that holds sizes is an array of objects. Whatever else follows from shapes
    alone, such as a detector's anchors, is *derived* anew for each shape.

    Raises:
        SizeNeeded: If some shape is no simple function of the sizes.
    """

    def __init__(self, graph: Graph, inputs: Mapping[str, TensorType], symbols: Symbols) -> None:
        self._symbols, self._inferred, self.derived = symbols, {}, {}
        # A size that must equal an earlier one goes by that one's name, from where it arises.
        self._renamed: dict[int, int] = {}
        self._found: dict[object, list[TensorType]] = {}
        count = -1
        while count < len(self._renamed):
            count, self._derived = len(self._renamed), dict[str, Node]()
            self._learn_all(graph, {name: self._named(each) for name, each in inputs.items()})
        self._varying = [*filter(self.holds_sizes, self.static)]
        for size in (size for name in self._varying for size in self.static[name].flat):
            symbols.wanted(size)

    def _named(self, tensor: TensorType) -> TensorType:
        shape = []
        for size in tensor.shape:
            while size in self._renamed:
                size = self._renamed[size]
            if is_symbolic(size):
                self._symbols.wanted(size)
            shape.append(size)
        return tensor._replace(shape=tuple(shape))

    def at(self, evaluate: _Evaluate) -> ShapeInfo:
        """Give the same knowledge at one call's sizes."""
        info = ShapeInfo.__new__(ShapeInfo)
        info.graph, info.nodes = self.graph, self.nodes
        info.types = {name: tensor.at(evaluate) for name, tensor in self.types.items()}
        info.inputs = {name: info.types[name] for name in self.inputs}
        info.static = {name: self._value_at(name, evaluate) for name in self.static}
        info.derived = self.values_at(self._derived, evaluate)
        return info

    def varying(self, names: Collection[str]) -> list[str]:
        """Pick the values that follow from shapes alone, but differ from one call to the next."""
        return [name for name in (*self._varying, *self._derived) if name in names]

    def values_at(self, names: Collection[str], evaluate: _Evaluate) -> dict[str, Array]:
        """Compute ``varying`` values at one call's sizes."""
        found: dict[str, Array] = {}

        def value(name: str) -> Array:
            if name not in self._derived:
                return self._value_at(name, evaluate)
            if name not in found:
                node = self._derived[name]
                outputs = folded(node, {n: value(n) for n in node.reads}, self.graph.opset) or []
                if [x.shape for x in outputs] != [
                    self.types[n].at(evaluate).shape for n in node.outputs
                ]:
                    raise SizeNeeded(f"{name!r} does not have the shape that was expected")
                found.update(zip(node.outputs, outputs, strict=True))
            return found[name]

        return {name: value(name) for name in names}

    def _value_at(self, name: str, evaluate: _Evaluate) -> Array:
        value = self.value(name)
        if not self.holds_sizes(name):
            return value
        return np.array([*map(evaluate, value.flat)], self.types[name].dtype).reshape(value.shape)

    def _learn(self, node: Node) -> None:
        is_fixed = all(self.is_known(name) or name in self._derived for name in node.reads)
        super()._learn(node)
        if node.outputs[0] in self.static or not self.is_typed(node):
            return
        for name in node.outputs:
            self.types[name] = self._named(self.types[name])
        if is_fixed and is_foldable(node):
            self._derived |= dict.fromkeys(node.outputs, self.nodes.pop())

    def _evaluate(self, node: Node) -> list[tuple[np.dtype[Any], Array]] | None:
        if node.op in ("Shape", "Size") or not all(map(self.is_known, node.reads)):
            return super()._evaluate(node)
        if not any(map(self.holds_sizes, node.reads)):
            return super()._evaluate(node)
        values = [self.value(name) for name in node.inputs if name]
        usual = folded(node, {n: self._value_at(n, typical) for n in node.reads}, self.graph.opset)
        result = self._with_sizes(node, values) if usual and len(usual) == 1 else None
        if not usual or result is None or [*map(typical, result.flat)] != [*usual[0].flat]:
            return None
        return [(usual[0].dtype, result if is_symbolic(*result.flat) else usual[0])]

    def _with_sizes(self, node: Node, values: Sequence[Array]) -> Array | None:
        """Do the arithmetic that exporters write on shapes, or give None for any other."""
        if node.op == "Cast":
            return values[0]
        if node.op in _ARITHMETIC and self.types[node.inputs[0]].dtype.kind == "i":
            objects = (value.astype(object) for value in values)
            return np.asarray(np.frompyfunc(_ARITHMETIC[node.op], 2, 1)(*objects), object)
        moved = node.inputs[_MOVED.get(node.op, slice(0))]
        feeds, items = {name: self.value(name) for name in node.reads}, list[int]()
        for name in dict.fromkeys(moved):  # ONNX Runtime moves their numbers instead
            numbers = np.arange(feeds[name].size).reshape(feeds[name].shape) + len(items)
            items += feeds[name].ravel().tolist()
            feeds[name] = np.asarray(numbers)
        is_moving = moved and all(value.dtype != object for value in feeds.values())
        outputs = folded(node, feeds, self.graph.opset) if is_moving else None
        return np.asarray(np.array(items, object)[outputs[0]], object) if outputs else None

    def _infer(self, node: Node) -> list[TensorType]:
        types, data = self._operands(node)
        inputs = ((types.get(n), n in data and tuple(data[n].flat)) for n in node.inputs)
        if (key := (node.signature, *inputs)) not in self._found:
            self._found[key] = self._symbolic_types(node, types, data)
        return self._found[key]

    def _symbolic_types(
        self, node: Node, types: dict[str, TensorType], data: dict[str, Array]
    ) -> list[TensorType]:
        held = (size for name in filter(self.holds_sizes, data) for size in data[name].flat)
        axes = (size for tensor in types.values() for size in tensor.shape)
        sizes = [size for size in dict.fromkeys((*axes, *held)) if is_symbolic(size)]
        usual = self._inferred_from(node, *self._moved((types, data), ()))
        if not sizes or not usual:
            return usual
        if rule := _RULES.get(node.op):
            shapes = [rule(node, [types[name].shape for name in node.reads], data)] * len(usual)
        elif node.op == "Squeeze" and not node.input(1) and not node.attributes:
            raise SizeNeeded("which axes are squeezed depends on their sizes")
        else:
            shapes = self._linear_shapes(node, (types, data), sizes, usual)
        if [tuple(map(typical, shape)) for shape in shapes] != [tensor.shape for tensor in usual]:
            raise SizeNeeded(f"ONNX Runtime gives {node.name} another shape")
        for size in (size for shape in shapes for size in shape):
            self._symbols.require(size - 1)
        return [own._replace(shape=shape) for own, shape in zip(usual, shapes, strict=True)]

    def _moved(self, operands: _Operands, sizes: Collection[int]) -> _Operands:
        """Give operands their typical sizes, with some of them moved by a step."""

        def evaluate(size: int) -> int:
            return typical(size) + _STEP * (size in sizes)

        types, data = operands
        at_sizes = {name: tensor.at(evaluate) for name, tensor in types.items()}
        return at_sizes, {name: self._value_at(name, evaluate) for name in data}

    def _linear_shapes(
        self, node: Node, operands: _Operands, sizes: list[int], usual: Sequence[TensorType]
    ) -> list[Shape]:
        """Find how each axis of the outputs follows each size. Some can only move together."""
        shapes, left = (
            [list(tensor.shape) for tensor in usual],
            sorted(sizes, key=self._symbols.wanted),
        )
        while left:
            size = left[0]
            for group in ([size], [other for other in left if typical(other) == typical(size)]):
                if found := self._inferred_from(
                    node, *self._moved(operands, group), is_checked=False
                ):
                    break
            if [len(tensor.shape) for tensor in found] != [*map(len, shapes)]:
                raise SizeNeeded(f"{node.name} takes only one size")
            for other in group[1:]:
                self._symbols.require_equal(size, other)
                self._renamed[other] = size
            left = [other for other in left if other not in group]
            for shape, before, after in zip(shapes, usual, found, strict=True):
                for axis, change in enumerate(map(operator.sub, after.shape, before.shape)):
                    if change % _STEP:
                        raise SizeNeeded(f"the shape of {node.name} is not linear in its input's")
                    shape[axis] += change // _STEP * (size - typical(size))
        return [*map(tuple, shapes)]


def _of_naturals(operation: Callable[[int, int], int]) -> Callable[[int, int], int]:
    """Restrict a division to where Python's rounding is that of ONNX."""

    def restricted(number: int, divisor: int) -> int:
        if number < 0 or divisor < 1:
            raise SizeNeeded("a negative size is divided")
        return operation(number, divisor)

    return restricted


_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _of_naturals(operator.floordiv),
    "Mod": _of_naturals(operator.mod),
    "Equal": lambda a, b: a <= b <= a,
}
# The inputs whose elements an operator only moves.
_MOVED = dict.fromkeys(("Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"), slice(1))
_MOVED |= {"Concat": slice(None), "Transpose": slice(1), "Where": slice(1, 3)}


def _window(node: Node, shapes: Sequence[Shape], _: Mapping[str, Array]) -> Shape:
    (batch, channels, *sizes), attributes = shapes[0], node.attributes
    is_pool, mode, rank = (
        node.op.endswith("Pool"),
        attributes.get("auto_pad", b"NOTSET"),
        len(sizes),
    )
    kernel = attributes["kernel_shape"] if is_pool else shapes[1][2:]
    strides, dilations = (attributes.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads, outputs = (
        attributes.get("pads", [0] * 2 * rank) if mode == b"NOTSET" else [0] * 2 * rank,
        [],
    )
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        room = size + sum(pads[axis::rank]) - (kernel[axis] - 1) * dilations[axis] - 1
        steps = ceil_div(room, stride) if attributes.get("ceil_mode") else room // stride
        if mode.startswith(b"SAME"):
            steps = (size - 1) // stride
        elif room < 0 or (attributes.get("ceil_mode") and steps * stride >= size + pads[axis]):
            raise SizeNeeded("runtimes differ on a window that lies beyond its input")
        outputs.append(steps + 1)
    return (batch, channels if is_pool else shapes[1][0], *outputs)


def _reshape(node: Node, shapes: Sequence[Shape], data: Mapping[str, Array]) -> Shape:
    old, new = shapes[0], data[node.inputs[1]].tolist()
    new = [old[axis] if size == 0 else size for axis, size in enumerate(new)]
    if -1 in new:
        new[new.index(-1)] = exact_quotient(math.prod(old), -math.prod(new)) or 0
    if math.prod(new) != math.prod(old):
        raise SizeNeeded("a reshape fits only some sizes")
    return tuple(new)


def _flatten(node: Node, shapes: Sequence[Shape], _: Mapping[str, Array]) -> Shape:
    axis = node.attributes.get("axis", 1)
    return math.prod(shapes[0][:axis]), math.prod(shapes[0][axis:])


def _slice(node: Node, shapes: Sequence[Shape], data: Mapping[str, Array]) -> Shape:
    shape = list(shapes[0])
    starts, ends, axes, steps = (
        data[node.inputs[number]].tolist() if node.input(number) else node.attributes.get(name, [])
        for number, name in enumerate(("starts", "ends", "axes", "steps"), start=1)
    )
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        if step < 0 and is_symbolic(shape[axis], start, end):
            raise SizeNeeded("a slice steps backwards")
        part = slice(start, end, step)
        shape[axis] = slice_of(shape[axis], part)[1] if step > 0 else len(range(shape[axis])[part])
    return tuple(shape)


_RULES: dict[str, Callable[[Node, Sequence[Shape], Mapping[str, Array]], Shape]] = {
    **dict.fromkeys(("AveragePool", "Conv", "ConvInteger", "LpPool", "MaxPool"), _window),
    "Flatten": _flatten,
    "Reshape": _reshape,
    "Slice": _slice,
}
