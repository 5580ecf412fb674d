"""What is known of a graph's values before any call: sizes, shapes, and which values are equal."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from recipemgr.engine.graph.evaluation import folded
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Graph, Unsupported, consumers_in
from recipemgr.engine.kernels.views import Array
from recipemgr.engine.tokens.axes import Axes, has_stand_in, regrouped, shape_of, token_factors

_SMALL = 64  # no tensor that holds a shape has more elements
Dimensions = tuple[int | None, ...]


def _slice(x: Array, *bounds: Array | None) -> Array:
    starts, ends, axes, steps = (*bounds, None, None)[:4]
    assert starts is not None
    assert ends is not None
    parts = [slice(None)] * x.ndim
    for number, axis in enumerate(range(len(starts)) if axes is None else axes):
        step = 1 if steps is None else int(steps[number])
        if step < 1:
            raise Unsupported("it steps backwards")
        parts[axis] = slice(int(starts[number]), int(ends[number]), step)
    return x[tuple(parts)]


def moved(node: Node, x: Array, operands: Sequence[Array | None]) -> Array:
    """Do what one of ``MOVES`` does to ``x``. Old opsets give the operands as attributes."""
    given = [*operands] or [
        np.array(node.attributes[name]) if name in node.attributes else None
        for name in (("starts", "ends", "axes") if node.op == "Slice" else ("axes",))
    ]
    if node.op == "Slice":
        return _slice(x, *given)
    if given[0] is None:
        raise Unsupported("the axes that it squeezes depend on the call")
    if node.op == "Gather":
        return np.asarray(np.take(x, given[0], node.attributes.get("axis", 0)))
    axes = tuple(given[0].ravel().tolist())
    return np.squeeze(x, axes) if node.op == "Squeeze" else np.expand_dims(x, axes)


MOVES = ("Gather", "Slice", "Squeeze", "Unsqueeze")


def _with_stand_ins(node: Node, inputs: Sequence[Any]) -> Array | None:
    """Compute what holds whichever sizes the stand-ins have. Their sums, for one, do not."""
    x, *others = inputs
    if node.op == "Concat":
        return np.asarray(np.concatenate(inputs, node.attributes["axis"]))
    if node.op == "Mul":
        return np.asarray(x * others[0])
    if node.op == "Where":
        return np.asarray(np.where(x, *others))
    if node.op == "Div":
        return np.asarray(x // others[0]) if others[0].all() and not (x % others[0]).any() else None
    if any(other is not None and has_stand_in(other) for other in others):
        return None
    if node.op == "Equal":
        return np.asarray(x == others[0]) if (others[0] <= 0).all() else None
    if node.op == "Reshape":
        return np.reshape(x, others[0]) if others[0].all() else None
    if node.op == "Cast":
        return np.asarray(x) if node.attributes["to"] == onnx.TensorProto.INT64 else None
    if node.op == "Squeeze" and not others and not node.attributes:
        return np.asarray(np.squeeze(x))
    return moved(node, x, others) if node.op in MOVES else None


class Unknown(NamedTuple):
    """One of the ``length`` sizes in a value of the prelude."""

    name: str
    at: int
    length: int


class Sizes:
    """The arithmetic on shapes that exporters write around each ``Reshape``.

    Attributes:
        of_shapes: The outputs of the ``Shape`` nodes that read the body's tensors.
        guesses: What some sizes from outside the body are taken to be. Each call checks them.
    """

    def __init__(self, graph: Graph, shapes: Mapping[str, Dimensions]) -> None:
        self._graph, self._shapes = graph, shapes
        self.of_shapes: dict[str, Array] = {}
        self.guesses: dict[Unknown, int] = {}
        self._known: dict[str, Array] = {}
        self._first_equal: dict[str, str] = {}
        self._first_by_key: dict[Hashable, str] = {}

    def value(self, name: str) -> Array | None:
        """Give a small value that follows from constants and the body's shapes, or else None."""
        graph = self._graph
        if name in self.of_shapes:
            return self.of_shapes[name]
        if graph.is_constant(name):
            return np.asarray(graph.constant(name))
        if name not in self._known and (node := self._source(name)):
            result = self._computed(node)
            if result is not None and result.size <= _SMALL:
                self._known[name] = result
        return self._known.get(name)

    def _source(self, name: str) -> Node | None:
        """Give a value's node, unless that is a layer: the way back through those is too long."""
        node = self._graph.producers.get(name)
        return None if node and node.op.startswith(("Conv", "Gemm", "MatMul")) else node

    def _computed(self, node: Node) -> Array | None:
        inputs: list[Array | None] = []
        for name in node.inputs:
            inputs.append(self.value(name) if name else None)
            if name and inputs[-1] is None:
                return None
        given = [x for x in inputs if x is not None]
        if len(node.outputs) > 1 or not given or max(x.size for x in given) > _SMALL:
            return None
        if node.op == "Shape" and not node.attributes:
            return np.array(given[0].shape, np.int64)
        try:
            if node.op in (*MOVES, "Concat") or any(map(has_stand_in, given)):
                return _with_stand_ins(node, inputs)
        except (Unsupported, IndexError, ValueError):  # ONNX Runtime says what is wrong with it
            return None
        values = dict(zip(filter(None, node.inputs), given, strict=True))
        outputs = folded(node, values, self._graph.opset)
        return outputs[0] if outputs else None

    def reshaped(self, axes: Axes, node: Node) -> Axes:
        """Give the axes after a ``Reshape``, guessing any size that comes from the prelude."""
        entries = self._entries(node.inputs[1])
        unknown = list(dict.fromkeys(entry for entry in entries if isinstance(entry, Unknown)))
        old, total = shape_of(axes), math.prod(shape_of(axes))
        if not node.attributes.get("allowzero"):
            entries = [old[at] if e == 0 and at < len(old) else e for at, e in enumerate(entries)]
        factors = [factor.size for factor in token_factors(axes)]
        for sizes in itertools.combinations(factors, len(unknown)):
            guess = dict(zip(unknown, sizes, strict=True))
            shape = [guess[entry] if isinstance(entry, Unknown) else entry for entry in entries]
            rest = total // max(abs(math.prod(shape)), 1)
            if -1 in shape:
                shape[shape.index(-1)] = rest
            elif unknown:
                guess[unknown[-1]] *= rest
                shape[entries.index(unknown[-1])] *= rest
            if (result := regrouped(axes, shape)) is not None:
                self.guesses |= guess
                return result
        raise Unsupported("it splits the tokens, or its shape depends on the data")

    def _entries(self, name: str) -> list[int | Unknown]:
        """List a shape's sizes. Those from outside the body are unknown until they are guessed."""
        if (value := self.value(name)) is not None:
            return list(value.ravel().tolist())
        node = self._graph.producers.get(name)
        if node and node.op == "Concat":
            return [entry for part in node.inputs for entry in self._entries(part)]
        first, length = self.first_equal(name), (*self._shapes.get(name, ()), None)[0] or 1
        sizes = (Unknown(first, at, length) for at in range(length))
        return [self.guesses.get(size, size) for size in sizes]

    def first_equal(self, name: str) -> str:
        """Name the first value seen that is computed as this one is. Exporters repeat masks."""
        if name not in self._first_equal:
            node, key = self._source(name), self._content(name)
            if key is None and node and is_repeatable(node) and not node.captured:
                inputs = (self.first_equal(each) if each else "" for each in node.inputs)
                key = (node.signature, node.outputs.index(name), *inputs)
            self._first_equal[name] = self._first_by_key.setdefault(key or name, name)
        return self._first_equal[name]

    def _content(self, name: str) -> Hashable:
        constant = self._graph.constants.get(name)
        is_small = constant is not None and math.prod(constant.shape) <= _SMALL
        value = self.value(name) if is_small or not self._graph.is_constant(name) else None
        return None if value is None else (value.dtype, value.shape, value.tobytes())


def is_repeatable(node: Node) -> bool:
    """Tell whether a node always gives the same outputs for the same inputs."""
    return not node.op.startswith(("Random", "Bernoulli", "Multinomial", "Dropout"))


def inferred_shapes(graph: Graph) -> dict[str, Dimensions]:
    """Find the shapes that ONNX's inference can tell, with None for each size that may vary."""
    nodes, constants = [*graph.quantized.values(), *graph.nodes], graph.constants
    inputs = [value for value in graph.skeleton.graph.input if value.name not in constants]
    small = []
    for name in consumers_in(nodes).keys() & constants.keys():
        if math.prod(constants[name].shape) <= _SMALL:
            small.append(numpy_helper.from_array(graph.constant(name), name))
        else:
            dtype = helper.np_dtype_to_tensor_dtype(constants[name].dtype)
            inputs.append(helper.make_tensor_value_info(name, dtype, constants[name].shape))
    body = helper.make_graph([node.proto for node in nodes], "shapes", inputs, [], small)
    model = helper.make_model(body, opset_imports=graph.skeleton.opset_import)
    found = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    types = {value.name: value.type.tensor_type for value in (*found.input, *found.value_info)}
    return {
        name: tuple(size.dim_value if size.dim_value > 0 else None for size in tensor.shape.dim)
        for name, tensor in types.items()
        if tensor.HasField("shape")
    }


def ancestors(graph: Graph, names: Sequence[str], given: Container[str] = ()) -> list[Node]:
    """List, in the graph's order, the nodes that compute ``names`` from the values given."""
    needed, found = set(names), []
    for node in reversed(graph.nodes):
        if any(name in needed and name not in given for name in node.outputs):
            found.append(node)
            needed.update(node.reads)
    return found[::-1]
