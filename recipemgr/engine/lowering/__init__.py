"""Lowering turns ONNX nodes into kernel steps. Each operator has a rule, which may refuse."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Unsupported, consumers_in
from recipemgr.engine.graph.shapes import ShapeInfo
from recipemgr.engine.kernels.formulas import DTYPES
from recipemgr.engine.lowering import elementwise, movement, padding, products, reductions
from recipemgr.engine.lowering.algebra import Quantized
from recipemgr.engine.lowering.context import Lowering, Segment
from recipemgr.engine.lowering.families import FAMILIES
from recipemgr.engine.lowering.stripes import Stripes

RULES = elementwise.RULES | movement.RULES | padding.RULES | products.RULES | reductions.RULES
RULES |= {op: rule for family in FAMILIES.values() for op, rule in family.rules.items()}

Part = Segment | list[Node]
"""A run of nodes: lowered, or left for ONNX Runtime."""

_LARGEST_TENSOR = 2**30  # bytes, so that an offset fits the 32 bits of a table
_STORE_THEIR_OPERANDS = ("Concat", "MatMul", *movement.KEEP_THE_MATRIX)  # if they need to
_LONGEST_FORMULA = 64  # nodes


def refusal(node: Node, info: ShapeInfo) -> str | None:
    """Say why the engine cannot run a node, if that shows without lowering it."""
    if node.op not in RULES:
        return "the engine has no such operator"
    if not info.is_typed(node):
        return "its shape is not known before the run"
    tensors = [info.types[n] for n in (*node.reads, *node.outputs) if not info.is_known(n)]
    if other := [tensor.dtype for tensor in tensors if tensor.dtype not in DTYPES]:
        return f"it works on {other[0]}"
    if not all(0 < tensor.nbytes < _LARGEST_TENSOR for tensor in tensors):
        return "a tensor is empty, or larger than 1 GiB"
    return None


def fusable_values(nodes: Sequence[Node], native: Collection[Node], info: ShapeInfo) -> set[str]:
    """Find the values that need no memory, as all of their uses end in the same kernel."""
    consumers = consumers_in(nodes)
    fusable: set[str] = set()
    # For each node, the last node of the formula that it is fused into, and the distance to that.
    ends: dict[Node, tuple[Node, int]] = {}
    for node in reversed(nodes):
        name, ends[node] = node.outputs[0], (node, 0)
        users = consumers.get(name, [])
        if node not in native or name in info.graph.outputs or not set(users) <= set(native):
            continue
        uses = [user.op for user in users for read in user.inputs if read == name]
        if len(uses) == 1 and uses[0] in _STORE_THEIR_OPERANDS:
            fusable.add(name)
        elif users and all(_can_fuse(user, name, info) for user in users):
            found, distance = {ends[u][0] for u in users}, 1 + max(ends[u][1] for u in users)
            if len(found) == 1 and distance < _LONGEST_FORMULA:
                fusable.add(name)
                ends[node] = found.pop(), distance
    return fusable


def _can_fuse(user: Node, name: str, info: ShapeInfo) -> bool:
    same_shape = info.types[user.outputs[0]].shape == info.types[name].shape
    return user.op in elementwise.RULES and same_shape


def lower(
    lowering: Lowering, nodes: Sequence[Node], native: Collection[Node]
) -> tuple[list[Part], dict[Node, str]]:
    """Lower the ``native`` nodes, and leave the others for ONNX Runtime.

    Return the parts in order, and why rules refused any nodes. If one did, the parts cannot run.
    """
    runs = [list(run) for _, run in itertools.groupby(nodes, native.__contains__)]
    info, parts, refused = lowering.info, list[Part](), {}
    outside, stripes = set(info.inputs), Stripes(lowering, _apply_rule)
    for run, following in itertools.pairwise([*runs, []]):
        if run[0] not in native:
            outside.update(name for node in run for name in node.outputs)
            parts.append(run)
            continue
        lowering.segment = Segment()
        parts.append(lowering.segment)
        for node in run:
            try:
                stripes.lower(node)
            except Unsupported as reason:
                refused[node] = str(reason)
        for name in (*consumers_in(following), *info.graph.outputs):
            stripes.join(name)
            if name in lowering.values and name not in outside:
                lowering.segment.exports[name] = lowering.view(name)
                outside.add(name)
    return parts, refused


def _apply_rule(lowering: Lowering, node: Node) -> None:
    result = RULES[node.op](lowering, node)
    values = result if isinstance(result, list) else [result]
    for name, value in zip(node.outputs, values, strict=True):
        shape = value.codes.shape if isinstance(value, Quantized) else value.shape
        if shape != lowering.shape(name):
            raise Unsupported("its inputs do not fit together")
        lowering.values[name] = value
