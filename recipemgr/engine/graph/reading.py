"""From an ONNX file to a graph whose constant parts are worked out."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from recipemgr.engine.graph import passes, rewriting
from recipemgr.engine.graph.constants import Constant, along
from recipemgr.engine.graph.evaluation import folded
from recipemgr.engine.graph.expansions import with_fusions_expanded
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.overflow import guarded_if_needed, without_guards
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

    def __init__(self, proto: onnx.ModelProto) -> None:
        _refuse_rare_forms(proto)
        model = passes.inlined(proto)
        versions = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        self.opset: int = max(versions, default=0)
        if self.opset < _OLDEST_OPSET:
            raise Unsupported(f"the file's opset is older than {_OLDEST_OPSET}")
        arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self.outputs = [value.name for value in model.graph.output]
        inputs = {value.name for value in model.graph.input}
        nodes = without_guards(passes.in_order([*map(Node, model.graph.node)]), arrays, inputs)
        self._initializers = list(arrays)
        self.skeleton = _skeleton(model, passes.needed_for(self.outputs, nodes))

        nodes = list(map(Node, self.skeleton.graph.node))
        nodes = with_fusions_expanded(nodes, arrays, self.skeleton.graph, self.opset)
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
            elif is_constant and (outputs := folded(node, arrays, self.opset)):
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
            wider = np.dtype(f"i{2 * codes.itemsize}")
            codes = np.subtract(codes, along(zero[0], axis, codes.ndim), dtype=wider)
        return codes, along(scale, axis, codes.ndim)

    def original(self) -> onnx.ModelProto:
        """Rebuild the whole model, tidied, for ONNX Runtime on this CPU."""
        model = onnx.ModelProto()
        model.CopyFrom(self.skeleton)
        tensors = (numpy_helper.from_array(self.constant(n), n) for n in self._initializers)
        model.graph.initializer.extend(tensors)
        return guarded_if_needed(model)


def _skeleton(model: onnx.ModelProto, nodes: Sequence[Node]) -> onnx.ModelProto:
    """Copy a model with other nodes and no initializers. Any part of it would keep those alive."""
    graph, protos = model.graph, [node.proto for node in nodes]
    body = onnx.helper.make_graph(
        protos, graph.name, graph.input, graph.output, value_info=graph.value_info
    )
    return onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, graph=body)


def read_graph(path: Path) -> Graph:
    """Read a file that ONNX Runtime has accepted."""
    if path.suffix == ".ort":
        raise Unsupported("the file is in ONNX Runtime's own format")
    # Mapping the file saves the copy that `onnx.load` would make, and most of its time.
    model = onnx.ModelProto.FromString(np.memmap(path, mode="r").data)
    tensors = [*model.graph.initializer, *tensors_in(_all_nodes(model))]
    if sum(map(_nbytes, tensors)) > _LARGEST_MODEL:
        raise Unsupported("the weights take more than 2 GB")
    for tensor in filter(onnx.external_data_helper.uses_external_data, tensors):
        _load_external(tensor, path.parent)
    return Graph(model)


def _nbytes(tensor: onnx.TensorProto) -> int:
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _load_external(tensor: onnx.TensorProto, folder: Path) -> None:
    """Read the data where ONNX Runtime did. The onnx package refuses links, which caches use."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    with (folder / entries["location"]).open("rb") as file:
        file.seek(int(entries.get("offset", 0)))
        tensor.raw_data = file.read(int(entries.get("length", 0)) or _nbytes(tensor))
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _all_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for body in (model.graph, *model.functions) for node in body.node]


def _attributes_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.AttributeProto]:
    """Yield the attributes of the nodes, and of all the nodes in their subgraphs."""
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        yield attribute
        yield from _attributes_in(attribute.g.node)


def tensors_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    """Yield the tensors that the nodes hold as attributes, or in their subgraphs."""
    for attribute in _attributes_in(nodes):
        yield from [attribute.t] if attribute.HasField("t") else attribute.g.initializer


def _refuse_rare_forms(model: onnx.ModelProto) -> None:
    attributes = _attributes_in(_all_nodes(model))
    if model.graph.sparse_initializer or any(
        a.HasField("sparse_tensor") or a.g.sparse_initializer for a in attributes
    ):
        raise Unsupported("the file stores a tensor in ONNX's sparse format")
    for name, count in Counter(tensor.name for tensor in model.graph.initializer).most_common(1):
        if count > 1:
            raise Unsupported(f"the file has {count} initializers that are called {name!r}")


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
