"""From an ONNX file to a graph whose constant parts are worked out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from onnx import numpy_helper

from recipemgr.engine.graph import rewriting
from recipemgr.engine.graph.constants import Constant, along
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.kernels.views import Array

_OLDEST_OPSET = 7  # the first that broadcasts as numpy does
_LARGEST_MODEL = 2**31 - 2**24  # regions go to ONNX Runtime as protocol buffers


class Unsupported(Exception):
    """Something that the engine leaves to ONNX Runtime. The message says why."""


class Graph:
    """A model that ONNX Runtime has accepted.

    Attributes:
        nodes: Those that depend on the inputs, in an order in which they can run.
        constants: The initializers, and what follows from them alone.
        quantized: For each constant that is stored as integers, its ``DequantizeLinear``.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        versions = (o.version for o in model.opset_import if o.domain in ("", "ai.onnx"))
        self.opset: int = max(versions, default=0)
        if self.opset < _OLDEST_OPSET or model.graph.sparse_initializer:
            raise Unsupported("the file is of too old an opset, or has sparse initializers")
        arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self._initializers = list(arrays)
        model.graph.ClearField("initializer")
        # Parse it anew, since clearing a field does not free the weights' memory.
        self.skeleton = onnx.ModelProto.FromString(model.SerializeToString())
        self.outputs = [value.name for value in self.skeleton.graph.output]

        nodes = rewriting.in_order(map(Node, self.skeleton.graph.node), self.outputs)
        nodes = rewriting.with_explicit_quantizers(nodes, arrays, self.opset)
        nodes, self.quantized = self._fold(nodes, arrays)
        self.nodes = rewriting.with_private_dequantizers(nodes, self.outputs)
        self.producers = {name: node for node in self.nodes for name in node.outputs}
        self.consumers = consumers_in(self.nodes)
        needed = {*self._initializers, *self.outputs, *self.consumers}
        needed.update(consumers_in(self.quantized.values()))
        self.constants = {name: Constant(array) for name, array in arrays.items() if name in needed}

    def _fold(
        self, nodes: Sequence[Node], arrays: dict[str, Array]
    ) -> tuple[list[Node], dict[str, Node]]:
        """Add constant results to ``arrays``. Give the nodes that are left, and ``quantized``."""
        left: list[Node] = []
        quantized: dict[str, Node] = {}
        for node in nodes:
            is_constant = all(name in arrays for name in node.reads)
            if is_constant and _is_plain_dequantizer(node, arrays):
                quantized[node.outputs[0]] = node
            elif node.op == "Transpose" and node.inputs[0] in quantized:
                dequantizer = quantized[node.inputs[0]]
                quantized[node.outputs[0]] = rewriting.transposed(dequantizer, node, arrays)
            elif is_constant and (
                outputs := node.folded([arrays[n] for n in node.reads], self.opset)
            ):
                arrays.update(zip(node.outputs, outputs, strict=True))
            else:
                left.append(node)
        return left, quantized

    def is_constant(self, name: str) -> bool:
        return name in self.constants or name in self.quantized

    def constant(self, name: str) -> Array:
        if name in self.constants:
            return self.constants[name].array()
        steps, scale = self.integers_and_scale(name)
        return steps.astype(np.float32) * scale

    def integers_and_scale(self, name: str) -> tuple[Array, Array]:
        """Return a quantized constant as integers less their zero point, and their scale."""
        node = self.quantized[name]
        codes, scale, *zero = (self.constant(name) for name in node.inputs if name)
        axis = node.attributes.get("axis", 1)
        if zero and zero[0].any():
            wider = np.promote_types(codes.dtype, np.int16)
            codes = np.subtract(codes, along(zero[0], axis, codes.ndim), dtype=wider)
        return codes, along(scale, axis, codes.ndim)

    def original(self) -> onnx.ModelProto:
        """Rebuild the model as it was read."""
        model = onnx.ModelProto()
        model.CopyFrom(self.skeleton)
        tensors = (numpy_helper.from_array(self.constant(n), n) for n in self._initializers)
        model.graph.initializer.extend(tensors)
        return model


def read_graph(path: Path) -> Graph:
    if path.suffix == ".ort":
        raise Unsupported("the file is in ONNX Runtime's own format")
    model = onnx.load(path, format="protobuf", load_external_data=False)
    size = sum(
        np.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for tensor in model.graph.initializer
    )
    if size > _LARGEST_MODEL:
        raise Unsupported("the weights take more than 2 GB")
    onnx.load_external_data_for_model(model, str(path.parent))
    return Graph(model)


def consumers_in(nodes: Iterable[Node]) -> dict[str, list[Node]]:
    consumers = defaultdict(list)
    for node in nodes:
        for name in node.reads:
            consumers[name].append(node)
    return dict(consumers)


def _is_plain_dequantizer(node: Node, arrays: dict[str, Array]) -> bool:
    """Tell whether it turns whole bytes into float32, with one scale or a vector of them."""
    if node.op != "DequantizeLinear" or node.attributes.get("block_size"):
        return False
    codes, scale, *zero = (arrays[name] for name in node.inputs if name)
    axis = node.attributes.get("axis", 1)
    lengths = {1, codes.shape[axis]} if -codes.ndim <= axis < codes.ndim else {1}
    return (
        codes.dtype.kind in "iu"
        and scale.dtype == np.float32
        and node.attributes.get("output_dtype", 0) in (0, onnx.TensorProto.FLOAT)
        and all(part.ndim <= 1 and part.size in lengths for part in (scale, *zero))
    )
