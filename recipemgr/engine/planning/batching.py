"""Running a batch in pieces, where that changes no result.

Small planes fill their vectors from the batch, so a plan takes several images at once. Large ones
would then leave the caches, so they go a few at a time. Threads take whole pieces if they can, as
nothing then passes between their caches.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.shapes import ShapeInfo, TensorType
from recipemgr.engine.kernels.sizes import larger
from recipemgr.engine.kernels.views import ceil_div
from recipemgr.engine.lowering import RULES, elementwise
from recipemgr.engine.plans import ExecutionPlan

_LARGEST_STORED = 2**21  # the bytes that a piece's largest tensor should take at most
_LEAST_A_THREAD = 2**20  # less than this for each thread is not worth waking it
_NORMS = ("Softmax", "LayerNormalization", "RMSNormalization")
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_BROADCASTING = (*elementwise.RULES, *_NORMS, "Expand", "Gemm", "MatMul", "MatMulInteger")
# The pieces may differ in the shape that these are given.
_TAKE_A_SHAPE = ("Reshape", "Expand", "Resize")

Inputs = Mapping[str, TensorType]


class BatchPlan(NamedTuple):
    """How a call at one set of input shapes runs.

    Attributes:
        pieces: For each piece of the batch, its plan and the images that it takes.
        threads: How many pieces run at once.
    """

    pieces: list[tuple[ExecutionPlan, slice]]
    threads: int = 1


def in_pieces(
    inputs: Inputs,
    sizes: Sequence[int],
    plan: Callable[[Inputs, int], ExecutionPlan | None],
    threads: int = 1,
) -> BatchPlan | None:
    """Plan each size of piece for its share of the threads. With no sizes, the batch is whole."""
    at_once = threads if len(sizes) >= threads else 1
    wanted = {size: resized(inputs, size) for size in sizes} or {0: inputs}
    plans = {}
    for size, piece in wanted.items():
        if (own := plan(piece, threads // at_once)) is None:
            return None
        if not sizes or not own.stages:
            return BatchPlan([(own, slice(None))])
        plans[size] = own
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return BatchPlan([(plans[end - start], slice(start, end)) for start, end in ends], at_once)


def batch_of(inputs: Inputs) -> int:
    """Give the size of the first axis if all inputs have the same, or else 0."""
    sizes = {(*tensor.shape, 0)[0] for tensor in inputs.values()}
    return sizes.pop() if len(sizes) == 1 else 0


def largest_stored(info: ShapeInfo) -> int:
    """Estimate the bytes of the largest tensor that a layer reads."""
    stored = (info.types.get(node.inputs[0]) for node in info.nodes if _reads_from_memory(node))
    largest = functools.reduce(larger, dict.fromkeys(t.size for t in stored if t), 0)
    return largest * (1 if info.graph.quantized else 4)


def piece_sizes(batch: int, largest: int, threads: int) -> list[int]:
    """Cut a batch so that each piece stays in the caches, and each thread gets as many.

    The list is empty if it stays whole.
    """
    count = ceil_div(largest, _LARGEST_STORED)
    if largest >= threads * _LEAST_A_THREAD:
        count = ceil_div(count, threads) * threads
    count = min(count, batch)
    return [ceil_div(batch - number, count) for number in range(count)] if count > 1 else []


def _reads_from_memory(node: Node) -> bool:
    """Tell whether a node's input is stored. Those of other nodes are mostly fused away."""
    return node.op.startswith(("Conv", "Gemm", "MatMul")) or node.op.endswith("Pool")


def resized(inputs: Inputs, size: int) -> Inputs:
    return {name: t._replace(shape=(size, *t.shape[1:])) for name, t in inputs.items()}


def is_piece(piece: ShapeInfo, whole: ShapeInfo) -> bool:
    """Tell whether every tensor has the batch as its first axis, and no node works along that."""
    size, batch = batch_of(piece.inputs), batch_of(whole.inputs)
    if piece.nodes != whole.nodes or any(map(whole.is_known, whole.graph.outputs)):
        return False
    for node in whole.nodes:
        if not (whole.is_typed(node) and piece.is_typed(node)) or _may_mix_images(node, whole):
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
