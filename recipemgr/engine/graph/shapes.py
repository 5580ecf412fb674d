"""What is known of each value once the shapes of the inputs are."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Graph
from recipemgr.engine.graph.runtime_shapes import runtime_shape
from recipemgr.engine.kernels.views import Array, Shape

_SMALL = 64  # no input that decides a shape has more elements


class TensorType(NamedTuple):
    dtype: np.dtype[Any]
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class ShapeInfo:
    """What is known of a graph's values at given input shapes.

    Attributes:
        types: The type and shape of each value for which they are known before the run.
        static: The values that follow from shapes and constants alone.
        nodes: Those that are left to run.
    """

    def __init__(self, graph: Graph, inputs: Mapping[str, TensorType]) -> None:
        self.graph, self.inputs = graph, inputs
        self.types = {name: TensorType(c.dtype, c.shape) for name, c in graph.constants.items()}
        for name, node in graph.quantized.items():
            self.types[name] = TensorType(np.dtype(np.float32), self.types[node.inputs[0]].shape)
        self.types |= inputs
        self.static: dict[str, Array] = {}
        self.nodes: list[Node] = []
        self._inferred: dict[object, list[TensorType]] = {}  # models repeat themselves
        for node in graph.nodes:
            self._learn(node)

    def is_known(self, name: str) -> bool:
        return name in self.static or self.graph.is_constant(name)

    def value(self, name: str) -> Array:
        return self.static[name] if name in self.static else self.graph.constant(name)

    def is_typed(self, node: Node) -> bool:
        return node.outputs[0] in self.types

    def _learn(self, node: Node) -> None:
        types: list[TensorType] = []
        if all(name in self.types for name in node.reads):
            if values := self._evaluate(node):
                self.static.update(zip(node.outputs, values, strict=True))
                types = [TensorType(value.dtype, value.shape) for value in values]
            else:
                types = self._infer(node)
        self.types.update(zip(node.outputs, types, strict=False))
        if node.outputs[0] not in self.static:
            self.nodes.append(node)

    def _evaluate(self, node: Node) -> list[Array] | None:
        if node.op == "Shape":
            part = slice(node.attributes.get("start"), node.attributes.get("end"))
            return [np.array(self.types[node.inputs[0]].shape[part], np.int64)]
        if node.op == "Size":
            return [np.array(self.types[node.inputs[0]].size, np.int64)]
        if all(map(self.is_known, node.reads)):
            return node.folded([self.value(name) for name in node.reads], self.graph.opset)
        return None

    def _infer(self, node: Node) -> list[TensorType]:
        """The outputs' types, or an empty list unless the whole shape of each is known."""
        if "." in node.op or any(a.HasField("g") for a in node.proto.attribute):
            return []
        data = {
            name: self.value(name)
            for name in node.reads
            if self.is_known(name)
            and self.types[name].size <= _SMALL
            and node.op not in _SHAPED_BY_SHAPES_ALONE
        }
        inputs = ((self.types.get(n), n in data and data[n].tobytes()) for n in node.inputs)
        key = (node.signature, *inputs)
        if key not in self._inferred:
            self._inferred[key] = _infer(node, self.types, data, self.graph.opset)
        return self._inferred[key]


# These have many different constants, which would only defeat the cache of inferred types.
_SHAPED_BY_SHAPES_ALONE = frozenset(("QuantizeLinear", "DequantizeLinear", "Conv", "Add", "Mul"))


def _infer(
    node: Node, types: Mapping[str, TensorType], data: Mapping[str, Array], opset: int
) -> list[TensorType]:
    inputs = {
        name: helper.make_tensor_type_proto(
            helper.np_dtype_to_tensor_dtype(types[name].dtype), types[name].shape
        )
        for name in node.reads
    }
    tensors = {name: numpy_helper.from_array(value) for name, value in data.items()}
    try:
        schema = onnx.defs.get_schema(node.op, opset)
        found = onnx.shape_inference.infer_node_outputs(schema, node.proto, inputs, tensors)
    except (
        onnx.defs.SchemaError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ):
        return []  # ONNX Runtime then runs the node, or says what is wrong with it
    outputs = [found.get(name, onnx.TypeProto()).tensor_type for name in node.outputs]
    dimensions = (dimension for output in outputs for dimension in output.shape.dim)
    if not all(output.elem_type and output.HasField("shape") for output in outputs):
        return []
    if not all(d.HasField("dim_value") and d.dim_value >= 0 for d in dimensions):
        return []
    input_shapes, inferred = {name: types[name].shape for name in node.reads}, []
    for output in outputs:
        sizes = tuple(dimension.dim_value for dimension in output.shape.dim)
        shape = runtime_shape(node, sizes, input_shapes, data)
        if shape is None:
            return []
        inferred.append(TensorType(helper.tensor_dtype_to_np_dtype(output.elem_type), shape))
    return inferred
