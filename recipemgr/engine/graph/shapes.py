"""What is known of each value once the shapes of the inputs are."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from recipemgr.engine.graph.evaluation import folded, output_shapes
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Graph
from recipemgr.engine.kernels.sizes import is_symbolic
from recipemgr.engine.kernels.views import Array, Shape

_SMALL = 64  # no input that decides a shape has more elements
_LARGEST_SAMPLE = 2**32  # bytes

# These broadcast, keep or rearrange their inputs' axes, which leaves no room for a difference
# between onnx's inference and ONNX Runtime. The shapes of all others are asked of ONNX Runtime.
_PLAINLY_SHAPED = frozenset(
    """Abs Add And BatchNormalization Cast Clip Concat DequantizeLinear Div DynamicQuantizeLinear
    Equal Erf Exp Flatten Gather Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual
    HardSigmoid HardSwish Identity IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log MatMul
    MatMulInteger Max Min Mod Mul Neg Not Or Pow QuantizeLinear Reciprocal Relu Reshape Round
    Sigmoid Softmax Sqrt Sub Sum Tanh Transpose Unsqueeze Where""".split()  # noqa: SIM905
)
# These have many different constants, which would only defeat the cache of inferred types.
_SHAPED_BY_SHAPES_ALONE = frozenset(("QuantizeLinear", "DequantizeLinear", "Conv", "Add", "Mul"))


class TensorType(NamedTuple):
    dtype: np.dtype[Any]
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def at(self, evaluate: Callable[[int], int]) -> TensorType:
        """Put in the values of any symbolic sizes."""
        return TensorType(self.dtype, tuple(map(evaluate, self.shape)))


class ShapeInfo:
    """What is known of a graph's values at given input shapes.

    Attributes:
        types: The type and shape of each value for which they are known before the run.
        static: The values that follow from shapes and constants alone.
        derived: Others of that kind, which a plan must take as inputs instead of as constants.
        nodes: Those that are left to run.
    """

    def __init__(self, graph: Graph, inputs: Mapping[str, TensorType]) -> None:
        self._inferred: dict[object, list[TensorType]] = {}  # models repeat themselves
        self.derived: dict[str, Array] = {}
        self._learn_all(graph, inputs)

    def _learn_all(self, graph: Graph, inputs: Mapping[str, TensorType]) -> None:
        self.graph, self.inputs = graph, inputs
        self.types = {name: TensorType(c.dtype, c.shape) for name, c in graph.constants.items()}
        for name, node in graph.quantized.items():
            self.types[name] = TensorType(np.dtype(np.float32), self.types[node.inputs[0]].shape)
        self.types |= inputs
        self.static: dict[str, Array] = {}
        self.nodes: list[Node] = []
        for node in graph.nodes:
            self._learn(node)

    def is_known(self, name: str) -> bool:
        return name in self.static or self.graph.is_constant(name)

    def value(self, name: str) -> Array:
        return self.static[name] if name in self.static else self.graph.constant(name)

    def holds_sizes(self, name: str) -> bool:
        """Tell whether a known value is an array of objects, of which some are symbolic sizes."""
        return name in self.static and self.static[name].dtype != self.types[name].dtype

    def is_typed(self, node: Node) -> bool:
        return node.outputs[0] in self.types

    def _learn(self, node: Node) -> None:
        types: list[TensorType] = []
        if all(name in self.types for name in node.reads):
            if values := self._evaluate(node):
                self.static.update(zip(node.outputs, (value for _, value in values), strict=True))
                types = [TensorType(dtype, value.shape) for dtype, value in values]
            else:
                types = self._infer(node)
        self.types.update(zip(node.outputs, types, strict=False))
        if node.outputs[0] not in self.static:
            self.nodes.append(node)

    def _evaluate(self, node: Node) -> list[tuple[np.dtype[Any], Array]] | None:
        """Compute the outputs with their types, if they follow from shapes and constants alone."""
        if node.op in ("Shape", "Size"):
            part = slice(node.attributes.get("start"), node.attributes.get("end"))
            tensor = self.types[node.inputs[0]]
            value = np.array(tensor.shape[part] if node.op == "Shape" else tensor.size, object)
            return [
                (np.dtype(np.int64), value if is_symbolic(*value.flat) else value.astype(np.int64))
            ]
        if not all(map(self.is_known, node.reads)):
            return None
        outputs = folded(node, {name: self.value(name) for name in node.reads}, self.graph.opset)
        return [(value.dtype, value) for value in outputs or ()]

    def _infer(self, node: Node) -> list[TensorType]:
        """Find the outputs' types. The list is empty unless the whole shape of each is known."""
        return self._inferred_from(node, *self._operands(node))

    def _operands(self, node: Node) -> tuple[dict[str, TensorType], dict[str, Array]]:
        """Give the types of what a node reads, and the values that its shapes may depend on."""
        types = {name: self.types[name] for name in node.reads}
        known = () if node.op in _SHAPED_BY_SHAPES_ALONE else filter(self.is_known, node.reads)
        return types, {name: self.value(name) for name in known if types[name].size <= _SMALL}

    def _inferred_from(
        self,
        node: Node,
        types: Mapping[str, TensorType],
        data: Mapping[str, Array],
        is_checked: bool = True,
    ) -> list[TensorType]:
        if not node.is_standard:
            return []
        inputs = ((types.get(n), n in data and data[n].tobytes()) for n in node.inputs)
        key = (node.signature, is_checked, *inputs)
        if key not in self._inferred:
            found = _by_inference(node, types, data, self.graph.opset)
            if found and is_checked and node.op not in _PLAINLY_SHAPED:
                found = _as_in_runtime(node, found, types, data, self.graph.opset)
            self._inferred[key] = found
        return self._inferred[key]


def _as_in_runtime(
    node: Node,
    inferred: Sequence[TensorType],
    types: Mapping[str, TensorType],
    data: Mapping[str, Array],
    opset: int,
) -> list[TensorType]:
    """Replace the inferred shapes by those that ONNX Runtime gives for inputs of zeros."""
    given = {name: tensor for name, tensor in types.items() if name not in data}
    if max(tensor.nbytes for tensor in (*given.values(), *inferred)) > _LARGEST_SAMPLE:
        return []
    zeros = {name: np.zeros(tensor.shape, tensor.dtype) for name, tensor in given.items()}
    shapes = output_shapes(node, zeros | dict(data), opset) or []
    return [own._replace(shape=shape) for own, shape in zip(inferred, shapes, strict=False)]


def _by_inference(
    node: Node, types: Mapping[str, TensorType], data: Mapping[str, Array], opset: int
) -> list[TensorType]:
    """Ask the onnx package, which knows whether the shapes depend on the data at all."""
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
    return [
        TensorType(
            helper.tensor_dtype_to_np_dtype(output.elem_type),
            tuple(dimension.dim_value for dimension in output.shape.dim),
        )
        for output in outputs
    ]
