"""The nodes that multiply by constant weights, each seen as one matrix."""

from __future__ import annotations

import math
import weakref

import numpy as np

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Graph, Unsupported
from recipemgr.engine.kernels import packing
from recipemgr.engine.kernels.packing import Blocking, Encoding, Packed
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Array

CONVOLUTIONS = ("Conv", "ConvInteger")
_INTEGER_OPERATORS = ("ConvInteger", "MatMulInteger")
_OPERATORS = (*CONVOLUTIONS, "Gemm", "MatMul", "MatMulInteger")


class WeightLayer:
    """A convolution or a Linear.

    Attributes:
        shape: That of the weights: output channels, input channels of a group, then any taps.
        is_quantized: Whether ONNX Runtime would multiply bytes.
        is_integer: Whether the engine does. The weights less their zero point must fit int8.
        scale: The scale of integer weights: one, or one for each output channel.
        totals: The sum of the integer weights of each output channel.
        entries: For each encoding that suits the layer, how many entries it would pack into.
    """

    def __init__(self, node: Node, graph: Graph) -> None:
        self.node, self._graph = node, graph
        self.groups: int = node.attributes.get("group", 1)
        source = graph.producers.get(node.inputs[0])
        self.is_quantized = node.op in _INTEGER_OPERATORS or (
            node.inputs[1] in graph.quantized and _is_per_tensor_dequantizer(source, graph)
        )
        weights, self.scale = self._read()
        self.shape, self.is_integer = weights.shape, weights.dtype == np.int8
        if not weights.size or self.groups < 1 or self.channels % self.groups:
            raise Unsupported("its weights are empty, or do not divide into its groups")
        self.is_depthwise = (
            node.op in CONVOLUTIONS and 1 < self.groups == self.channels and self.shape[1] == 1
        )
        nonzero = self._as_matrix(weights != 0)
        self.sparsity = 1 - int(np.count_nonzero(nonzero)) / nonzero.size
        if self.is_integer:
            self.totals: Array = weights.reshape(self.channels, -1).sum(axis=1, dtype=np.int32)
        self.entries = {
            encoding: packing.count_entries(nonzero, encoding)
            for encoding in packing.ENCODINGS
            if encoding.is_integer == self.is_integer
            and self.channels // self.groups % encoding.rows == 0
        }
        self._packed: weakref.WeakValueDictionary[object, Packed] = weakref.WeakValueDictionary()

    @property
    def channels(self) -> int:
        return int(self.shape[0])

    @property
    def inputs(self) -> int:
        """How many inputs each output depends on: the channels of a group times the taps."""
        return math.prod(self.shape[1:])

    def weights(self) -> Array:
        return self._read()[0]

    def packed(self, encoding: Encoding, blocking: Blocking, target: Target) -> Packed:
        """The packed weights. Plans share them, and they are freed with the last such plan."""
        packed = self._packed.get((encoding, blocking, target))
        if packed is None:
            matrix = self._as_matrix(self.weights())
            packed = packing.pack(matrix, self.groups, encoding, blocking, target)
            self._packed[encoding, blocking, target] = packed
        return packed

    def channels_and_taps(self, encoding: Encoding) -> tuple[Array, Array]:
        """The input channel and the tap of each column of the packed matrix, group by group."""
        order = self._as_matrix(np.arange(self.inputs).reshape(1, *self.shape[1:]))[0]
        order = np.pad(order, (0, -self.inputs % encoding.adjacent))
        channel, tap = np.divmod(order, self.inputs // self.shape[1])
        first_channels = np.arange(self.groups)[:, None] * self.shape[1]
        return (first_channels + channel).ravel(), np.tile(tap, self.groups)

    def _as_matrix(self, weights: Array) -> Array:
        """A row for each output channel. In INT8, a block4 pattern's channels are neighbours."""
        rows, channels = weights.shape[:2]
        if self.is_integer and channels % 4 == 0:
            weights = weights.reshape(rows, channels // 4, 4, -1).swapaxes(2, 3)
        return weights.reshape(rows, -1)

    def _read(self) -> tuple[Array, Array]:
        """The weights with their output channels first, as int8 if they can be, and their scale."""
        node, graph, one = self.node, self._graph, np.ones((), np.float32)
        is_by_rows = node.op in CONVOLUTIONS or node.attributes.get("transB")
        if self.is_quantized and node.op not in _INTEGER_OPERATORS:
            weights, scale = graph.integers_and_scale(node.inputs[1])
        else:
            weights, scale = graph.constant(node.inputs[1]), one
        if weights.ndim < 3 if node.op in CONVOLUTIONS else weights.ndim != 2:
            raise Unsupported("its weights are not one matrix")
        if not is_by_rows:
            weights, scale = weights.T, scale.T
        if node.op in _INTEGER_OPERATORS:
            weights = _less_zero_point(weights, node.input(3), graph)
        if self.is_quantized and scale.size in (1, *scale.shape[:1]) and _fits_int8(weights):
            return weights.astype(np.int8, copy=False), scale.ravel()
        if self.is_quantized and node.op not in _INTEGER_OPERATORS:
            weights = weights.astype(np.float32) * scale
        if weights.dtype != np.float32:
            raise Unsupported("its weights fit neither float32 nor int8")
        return weights, one


def _less_zero_point(weights: Array, name: str, graph: Graph) -> Array:
    if name and not graph.is_constant(name):
        raise Unsupported("the zero point of its weights is not constant")
    zero = graph.constant(name) if name else np.zeros(1)
    if zero.size not in (1, len(weights)):
        raise Unsupported("the zero point of its weights is not by output channel")
    by_channel = zero.reshape(-1, *[1] * (weights.ndim - 1))
    return np.subtract(weights, by_channel, dtype=np.int16) if zero.any() else weights


def _fits_int8(weights: Array) -> bool:
    return (
        weights.dtype == np.int8 or -128 <= weights.min(initial=0) <= weights.max(initial=0) < 128
    )


def _is_per_tensor_dequantizer(node: Node | None, graph: Graph) -> bool:
    if node is None or node.op != "DequantizeLinear":
        return False
    grid = [graph.constants.get(name) for name in node.inputs[1:] if name]
    return all(part and math.prod(part.shape) == 1 for part in grid) and all(
        zero and zero.dtype in (np.uint8, np.int8) for zero in grid[1:]
    )


def find_layers(graph: Graph) -> tuple[dict[Node, WeightLayer], dict[Node, str]]:
    """The layers that the engine can run, and why it cannot run the others."""
    layers, refused = {}, {}
    for node in graph.nodes:
        if node.op in _OPERATORS and graph.is_constant(node.inputs[1]):
            try:
                layers[node] = WeightLayer(node, graph)
            except Unsupported as reason:
                refused[node] = str(reason)
    return layers, refused
