"""The passes that tidy a model, before the engine fixes its nodes."""

from __future__ import annotations

import graphlib
from collections.abc import Sequence

import onnx

from recipemgr.engine.graph.nodes import Node
from recipemgr.errors import require


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Put each function's body in the place of its calls."""
    if not model.functions:
        return model
    # Importing onnx-ir takes 0.2 s and 40 MB. The onnx package's inliner drops default attributes.
    ir = require("onnx_ir", "engine")
    inliner = require("onnx_ir.passes.common", "engine").InlinePass()
    result: onnx.ModelProto = ir.to_proto(inliner(ir.from_proto(model)).model)
    return result


def in_order(nodes: Sequence[Node]) -> Sequence[Node]:
    """Sort the nodes so that each follows those that it reads, unless they already do."""
    places = {name: place for place, node in enumerate(nodes) for name in node.outputs}
    sources = [[places[name] for name in node.reads if name in places] for node in nodes]
    if all(max(own, default=-1) < place for place, own in enumerate(sources)):
        return nodes
    return [nodes[n] for n in graphlib.TopologicalSorter(dict(enumerate(sources))).static_order()]


def needed_for(outputs: Sequence[str], nodes: Sequence[Node]) -> list[Node]:
    """Drop the nodes that no output depends on."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.reads)
    return kept[::-1]
