"""One operator of a graph, in the fixed form that planning works with."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import onnx


class Node:
    """An operator with its inputs, outputs and attributes. Values go by their names.

    Attributes:
        op: Its type, with its domain in front unless that is ONNX's own.
        inputs: Their names, with ``""`` for one that is omitted.
        captured: The values that its branches or its loop's body read from outside.
        reads: Every value that it needs, once each.
        is_standard: Whether it is one of ONNX's own operators, and has no subgraph.
    """

    def __init__(self, proto: onnx.NodeProto) -> None:
        subgraphs = [attribute.g for attribute in proto.attribute if attribute.HasField("g")]
        self.proto, self.captured = proto, tuple(n for g in subgraphs for n in _captured_by(g))
        is_onnx = proto.domain in ("", "ai.onnx")
        self.op: str = proto.op_type if is_onnx else f"{proto.domain}.{proto.op_type}"
        self.inputs: tuple[str, ...] = tuple(proto.input)
        self.outputs: tuple[str, ...] = tuple(filter(None, proto.output))
        self.name: str = proto.name or next(iter(self.outputs), self.op)
        self.attributes: dict[str, Any] = {
            attribute.name: onnx.helper.get_attribute_value(attribute)
            for attribute in proto.attribute
        }
        self.reads = tuple(dict.fromkeys(filter(None, (*self.inputs, *self.captured))))
        self.is_standard = is_onnx and not subgraphs

    @property
    def is_repeatable(self) -> bool:
        """Tell whether it always gives the same outputs for the same inputs."""
        return not self.op.startswith(("Random", "Bernoulli", "Multinomial", "Dropout"))

    def input(self, number: int) -> str:
        return self.inputs[number] if number < len(self.inputs) else ""

    @functools.cached_property
    def signature(self) -> bytes:
        """The node with numbers for names, which is equal for nodes that do the same thing."""
        inputs = [name and f"in{number}" for number, name in enumerate(self.inputs)]
        outputs = [name and f"out{number}" for number, name in enumerate(self.proto.output)]
        nameless = onnx.NodeProto(
            op_type=self.proto.op_type,
            domain=self.proto.domain,
            input=inputs,
            output=outputs,
            attribute=self.proto.attribute,
        )
        return bytes(nameless.SerializeToString())

    def rewired(
        self, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None
    ) -> Node:
        """Copy the node, with other inputs or outputs."""
        proto = onnx.NodeProto()
        proto.CopyFrom(self.proto)
        if inputs is not None:
            proto.input[:] = inputs
        if outputs is not None:
            proto.output[:] = outputs
            proto.name = ""  # names must differ
        return Node(proto)


def _captured_by(graph: onnx.GraphProto) -> list[str]:
    nodes = [*map(Node, graph.node)]
    own = {value.name for value in (*graph.input, *graph.initializer)}
    own.update(name for node in nodes for name in node.outputs)
    used = [*(name for node in nodes for name in node.reads), *(out.name for out in graph.output)]
    return [name for name in used if name not in own]


def make_node(op: str, inputs: Sequence[str], output: str, **attributes: Any) -> Node:
    return Node(onnx.helper.make_node(op, inputs, [output], **attributes))
