"""Why a layer gains nothing from its zeros, in words for a profile."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from onnx import numpy_helper

from recipemgr.engine import costs
from recipemgr.engine.graph.layers import WeightLayer
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Graph, tensors_in
from recipemgr.engine.graph.shapes import ShapeInfo
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Array, Shape
from recipemgr.engine.lowering import RULES
from recipemgr.engine.plans import Planner

TOO_FEW_ZEROS = "not enough zeros to be faster in the engine"
_MANY_COLUMNS = 2**14
_SOME_ZEROS = 0.25


def sparsity_of(node: Node, planner: Planner) -> float | None:
    """Measure the fraction of zeros in a node's weights, or return None if it has no weights."""
    if node in planner.layers:
        return planner.layers[node].sparsity
    weights = _weights_of(node, planner.graph)
    size = sum(matrix.size for matrix in weights)
    return 1 - sum(int(np.count_nonzero(matrix)) for matrix in weights) / size if size else None


def _weights_of(node: Node, graph: Graph) -> list[Array]:
    """List the constant matrices that a node multiplies by, in its subgraphs too."""
    is_product = node.op.startswith(("Conv", "Gemm", "MatMul"))
    if not is_product and (node.op in RULES or node.op.startswith("Gather")):
        return []
    arrays = [graph.constant(name) for name in node.reads if graph.is_constant(name)]
    arrays += map(numpy_helper.to_array, tensors_in([node.proto]))
    return [array for array in arrays if sum(size > 1 for size in array.shape) > 1]


def why_in_runtime(
    node: Node, planner: Planner, refused: Mapping[Node, str], info: ShapeInfo | None
) -> str:
    """Say why ONNX Runtime runs a node with weights. Without ``info``, that holds for any input."""
    if node in planner.layers:
        positions = (
            planner.layers[node].positions(info)
            if info and info.is_typed(node)
            else (_MANY_COLUMNS,)
        )
        return refused.get(node) or _why_no_faster(planner.layers[node], positions, planner.target)
    if node.op in ("If", "Loop", "Scan"):
        return f"the layers lie in a subgraph of {node.op}, which the engine does not enter"
    if node.op not in RULES:
        return f"the engine has no kernel for {node.op}"
    if not planner.graph.is_constant(node.input(1)):
        return "its weights are its first operand, and the engine takes them only as the second"
    dtype = planner.graph.constant(node.inputs[1]).dtype
    if dtype not in (np.float32, np.int8, np.uint8):
        return f"its weights are {dtype}, and the engine runs only float32 and INT8"
    return refused[node]


def _why_no_faster(layer: WeightLayer, positions: Shape, target: Target) -> str:
    def is_faster(positions: Shape) -> bool:
        allowed = (1 - costs.LEAST_SAVING) * costs.runtime_cycles(layer, positions, target)
        return costs.engine_cycles(layer, positions, target) < allowed

    if layer.is_integer and target.dot is None:
        return "this CPU has no instruction for products of bytes"
    if layer.is_depthwise:
        return "a depthwise layer gains nothing from zeros, so it runs where its neighbours do"
    if is_faster(positions):
        return "it saves too little time to repay moving tensors into the engine and back"
    if is_faster((_MANY_COLUMNS,)):
        return f"its zeros would pay on more pixels or tokens than these {math.prod(positions)}"
    return TOO_FEW_ZEROS


def how_in_engine(family: str, layer: WeightLayer | None) -> str:
    """Name a node's kernel, and say why it does not suit the layer's zeros or its integers."""
    if layer and layer.is_quantized and not layer.is_integer:
        return f"{family}: less their zero point, its weights do not fit int8"
    if layer and layer.sparsity > _SOME_ZEROS and family.startswith("dense"):
        return f"{family}: its zeros are too few or too scattered to skip at this size"
    return family
