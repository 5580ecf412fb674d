"""Small questions about an ONNX graph, and small changes to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

Operand = ir.Value | Tensor | Sequence[int] | float | None

END = 2**62  # of a slice that goes on to the end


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


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that read what ``value`` holds, which Shape nodes do not."""
    return [user for user in value.consumers() if user.op_type != "Shape"]


def sole_user(value: ir.Value) -> ir.Node | None:
    """The only node that reads ``value``, if there is just one."""
    users = readers(value)
    return users[0] if len(users) == 1 and not value.is_graph_output() else None


def constant(value: ir.Value | None) -> Tensor | None:
    known = None if value is None else ir.convenience.get_const_tensor(value)
    return None if known is None else torch.from_numpy(np.array(known.numpy()))


def rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def stored(node: ir.Node, name: str, tensor: Tensor) -> ir.Value:
    """A new initializer in the graph of ``node``, called ``name`` if that is free."""
    assert node.graph is not None
    while name in node.graph.initializers:
        name += f"_{len(node.graph.initializers)}"
    value = ir.val(name, const_value=ir.tensor(tensor.contiguous().numpy(), name=name))
    value.dtype, value.shape = value.const_value.dtype, ir.Shape(tensor.shape)  # type: ignore[union-attr]
    node.graph.register_initializer(value)
    return value


def before(node: ir.Node, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
    """The output of a new node, which goes in front of ``node``. Inputs may be constants."""
    values = [
        given
        if given is None or isinstance(given, ir.Value)
        else stored(node, "constant", torch.as_tensor(given))
        for given in inputs
    ]
    new = ir.node(op_type, values, attributes)
    node.prepend(new)
    return new.outputs[0]


def sizes(node: ir.Node, value: ir.Value, start: int, stop: int = END) -> ir.Value:
    """``value.shape[start:stop]``, computed in front of ``node``."""
    return before(node, "Slice", before(node, "Shape", value), [start], [stop])


def reshaped(node: ir.Node, value: ir.Value, *parts: Operand) -> ir.Value:
    """``value`` in the shape that ``parts`` make together."""
    return before(node, "Reshape", value, before(node, "Concat", *parts, axis=0))


def extreme(node: ir.Node, op_type: str, value: ir.Value, axis: int) -> ir.Value:
    """A ReduceMax or ReduceMin along one axis, which is an input of theirs from opset 18 on."""
    assert node.graph is not None
    if node.graph.opset_imports[""] < 18:
        return before(node, op_type, value, axes=[axis])
    return before(node, op_type, value, [axis])


def replace(node: ir.Node, value: ir.Value) -> None:
    """Remove ``node``, and give its users ``value``."""
    old = node.outputs[0]
    if value.type is None:
        value.type, value.shape = old.type, old.shape
    old.replace_all_uses_with(value, replace_graph_outputs=True)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
