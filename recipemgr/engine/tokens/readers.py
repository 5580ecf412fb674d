"""Which tokens of the body's result the nodes after it read, where the graph shows that."""

from __future__ import annotations

from collections.abc import Collection, Container
from typing import NamedTuple

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Graph
from recipemgr.engine.tokens.context import TokenLowering
from recipemgr.engine.tokens.values import Tokens


class Reader(NamedTuple):
    """A node reads the tokens at ``positions``, and of those only where ``mask`` is ``when``."""

    positions: slice = slice(None)
    mask: str = ""
    when: bool = True

    @classmethod
    def at(cls, position: int) -> Reader:
        return cls(slice(position, position + 1 or None))


def reader_of(lowering: TokenLowering, node: Node, name: str, dependent: Container[str]) -> Reader:
    """Tell which tokens a node reads of a tensor: all of them, unless it shows otherwise.

    A mask that is ``dependent`` on the body shows nothing, as it is not known beforehand.
    """
    if (reader := pooling_reader(lowering, node)) and reader.mask not in dependent:
        return reader
    x = lowering.values[name]
    given = [lowering.constant(each) for each in node.inputs[1:]]
    numbers = [int(each.item()) for each in given if each is not None and each.size == 1]
    if name != node.inputs[0] or len(numbers) < len(given) or not _is_batch_first(lowering, x):
        return Reader()
    if node.op == "Gather" and node.attributes.get("axis", 0) in (1, -2):
        return Reader.at(numbers[0])
    if node.op == "Slice" and numbers[2:] in ([1], [-2], [1, 1], [-2, 1]):
        return Reader(slice(*numbers[:2]))
    return Reader()


def pooling_reader(lowering: TokenLowering, node: Node) -> Reader | None:
    """Recognize the masking of tokens just before they are pooled, by a product or a ``Where``."""
    graph, inside = lowering.graph, [name for name in node.inputs if name in lowering.values]
    users = {user.op for user in graph.consumers.get(node.outputs[0], ())}
    if node.op not in ("Mul", "Where") or len(inside) != 1 or not users:
        return None
    if not users <= {"ReduceMax", "ReduceMean", "ReduceSum"}:
        return None
    if not _is_batch_first(lowering, lowering.values[inside[0]]):
        return None
    mask = next(name for name in node.inputs if name not in inside)
    if graph.is_constant(mask) or (node.op == "Where" and mask != node.inputs[0]):
        return None
    if node.op == "Mul":
        return Reader(mask=_before(graph, mask, ("Cast", "Expand")))
    return Reader(mask=_before(graph, mask, ("Expand",)), when=inside[0] == node.inputs[1])


def _is_batch_first(lowering: TokenLowering, x: Tokens) -> bool:
    return len(x.axes) == 3 and x.axes[:2] == lowering.token_axes and not x.scores


def _before(graph: Graph, name: str, ops: Collection[str]) -> str:
    """Look back through operators that make no zero of anything else, to a smaller mask."""
    while (node := graph.producers.get(name)) and node.op in ops:
        name = node.inputs[0]
    return name
