"""The passes that tidy a model on onnx-ir, before the engine fixes its nodes."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from recipemgr.engine.graph.overflow import remove_guard


def tidy(model: ir.Model) -> None:
    """Inline functions, undo the guard against overflow, sort the nodes and drop unused ones."""
    if model.functions:
        InlinePass()(model)
    graph = model.graph
    for node in graph:
        remove_guard(node)
    graph.sort()
    # onnx-ir's own pass also drops optional outputs, which changes what a batch norm computes.
    for node in reversed(graph):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            graph.remove(node, safe=True)


def captured_by(node: ir.Node) -> list[str]:
    """Name the values of the node's own graph that its subgraphs read."""
    subgraphs = [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
    inner = (each for graph in subgraphs for each in graph.all_nodes())
    used = [value for each in inner for value in each.inputs]
    used += [value for graph in subgraphs for value in graph.outputs]
    return [value.name for value in used if value and value.name and value.graph is node.graph]
