"""Small questions about an ONNX graph, and small changes to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor


def operand(node: ir.Node, position: int = 0) -> ir.Value:
    value = node.inputs[position]
    assert value is not None
    return value


def optional(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types else None


def sole_user(value: ir.Value) -> ir.Node | None:
    """The only node that reads ``value``, if there is just one. Shape nodes do not count."""
    users = [user for user in value.consumers() if user.op_type != "Shape"]
    return users[0] if len(users) == 1 and not value.is_graph_output() else None


def constant(value: ir.Value | None) -> Tensor | None:
    known = None if value is None else ir.convenience.get_const_tensor(value)
    return None if known is None else torch.from_numpy(np.array(known.numpy()))


def rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def stored(graph: ir.Graph, name: str, tensor: Tensor) -> ir.Value:
    """A new initializer, called ``name`` if that is free."""
    while name in graph.initializers:
        name += "_"
    value = ir.val(name, const_value=ir.tensor(tensor.contiguous().numpy(), name=name))
    value.dtype, value.shape = value.const_value.dtype, ir.Shape(tensor.shape)  # type: ignore[union-attr]
    graph.register_initializer(value)
    return value


def before(
    node: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any
) -> ir.Value:
    """The output of a new node, which goes in front of ``node``."""
    new = ir.node(op_type, inputs, attributes)
    node.prepend(new)
    return new.outputs[0]


def replace(node: ir.Node, value: ir.Value) -> None:
    """Remove ``node``, and give its users ``value``."""
    old = node.outputs[0]
    if value.type is None:
        value.type, value.shape = old.type, old.shape
    old.replace_all_uses_with(value, replace_graph_outputs=True)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
