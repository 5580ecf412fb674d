"""Running a batch in pieces, where that changes no result.

Small planes fill their vectors from the batch, so a plan takes several images at once. Large ones
would then leave the caches, so they go a few at a time. Threads take whole pieces if they can, as
nothing then passes between their caches.
"""

from __future__ import annotations

import numpy as np

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.shapes import ShapeInfo, TensorType
from recipemgr.engine.kernels.views import ceil_div
from recipemgr.engine.lowering import RULES, elementwise

_LARGEST_STORED = 2**21  # the bytes that a piece's largest tensor should take at most
_LEAST_A_THREAD = 2**20  # less than this for each thread is not worth waking it
_NORMS = ("Softmax", "LayerNormalization", "RMSNormalization")
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_BROADCASTING = (*elementwise.RULES, *_NORMS, "Expand", "Gemm", "MatMul", "MatMulInteger")
# The pieces may differ in the shape that these are given.
_TAKE_A_SHAPE = ("Reshape", "Expand", "Resize")


def pieces(whole: ShapeInfo, threads: int) -> list[ShapeInfo]:
    """Cut the batch into pieces, and give the shapes of each. Equal pieces share one object."""
    sizes = {tensor.shape[:1] for tensor in whole.inputs.values()}
    if len(sizes) != 1 or sizes <= {(), (0,), (1,)} or not all(map(whole.is_typed, whole.nodes)):
        return [whole]
    ((batch,),) = sizes
    count = min(_wanted_pieces(whole, threads), batch)
    if count < 2:
        return [whole]
    counts = [len(part) for part in np.array_split(range(batch), count)]
    by_size = {size: ShapeInfo(whole.graph, _resized(whole, size)) for size in set(counts)}
    is_exact = all(_is_piece(piece, size, whole, batch) for size, piece in by_size.items())
    return [by_size[size] for size in counts] if is_exact else [whole]


def _wanted_pieces(whole: ShapeInfo, threads: int) -> int:
    """Count the pieces that keep each in the caches, rounded up to a multiple of the threads."""
    stored = (whole.types[node.inputs[0]] for node in whole.nodes if _reads_from_memory(node))
    largest = max((tensor.size for tensor in stored), default=0)
    largest *= 1 if whole.graph.quantized else 4
    count = ceil_div(largest, _LARGEST_STORED)
    return ceil_div(count, threads) * threads if largest >= threads * _LEAST_A_THREAD else count


def _reads_from_memory(node: Node) -> bool:
    """Tell whether a node's input is stored. Those of other nodes are mostly fused away."""
    return node.op.startswith(("Conv", "Gemm", "MatMul")) or node.op.endswith("Pool")


def _resized(whole: ShapeInfo, size: int) -> dict[str, TensorType]:
    return {name: t._replace(shape=(size, *t.shape[1:])) for name, t in whole.inputs.items()}


def _is_piece(piece: ShapeInfo, size: int, whole: ShapeInfo, batch: int) -> bool:
    """Tell whether every tensor has the batch as its first axis, and no node works along that."""
    if piece.nodes != whole.nodes or any(map(whole.is_known, whole.graph.outputs)):
        return False
    for node in whole.nodes:
        if not piece.is_typed(node) or _may_mix_images(node, whole):
            return False
        for name in node.outputs:
            shape = whole.types[name].shape
            if shape[:1] != (batch,) or piece.types[name].shape != (size, *shape[1:]):
                return False
        static = [] if node.op in _TAKE_A_SHAPE else [n for n in node.reads if n in whole.static]
        if not all(np.array_equal(whole.static[name], piece.static[name]) for name in static):
            return False
    return True


def _may_mix_images(node: Node, info: ShapeInfo) -> bool:
    """Tell whether one image's output may depend on the others, although all shapes fit."""
    if node.op not in RULES or node.attributes.get("training_mode"):
        return True
    if node.op in _BROADCASTING and not _broadcasts_by_image(node, info):
        return True
    rank = len(info.types[node.inputs[0]].shape)
    if node.op in _NORMS:
        return node.attributes.get("axis", -1) in (0, -rank) or rank < 2
    if node.op in _QUANTIZERS:
        return node.attributes.get("axis", 1) in (0, -rank)
    if node.op == "Gemm":
        return bool(node.attributes.get("transA")) or not info.is_known(node.inputs[1])
    if node.op == "Slice" and (steps := node.input(4)):
        return not info.is_known(steps) or bool((info.value(steps) < 0).any())
    if node.op == "Gather":
        return not info.is_known(node.inputs[0]) and node.attributes.get("axis", 0) in (0, -rank)
    return False


def _broadcasts_by_image(node: Node, info: ShapeInfo) -> bool:
    """Tell whether just the inputs that are cut have their first axis along the batch.

    A mask of tokens by tokens, for one, only seems to have a batch if there are as many images.
    """
    output = info.types[node.outputs[0]].shape
    has_weights = node.op.startswith(("Gemm", "MatMul"))
    for number, name in enumerate(node.inputs):
        if not name or (has_weights and number == 1 and info.is_known(name)):
            continue
        shape = info.types[name].shape
        meets_batch = len(shape) == len(output) and shape[0] == output[0]
        if meets_batch == info.is_known(name):
            return False
    return True
