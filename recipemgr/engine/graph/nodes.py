"""One operator of a graph, and its value where all of its inputs are known."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx

from recipemgr.engine.kernels.views import Array

# What exporters use to work out shapes and to prepare weights.
_FOLDABLE = frozenset(
    """Abs Add And Cast CastLike Ceil Clip Concat Constant ConstantOfShape Div Equal Expand Flatten
    Floor Gather Greater GreaterOrEqual Identity Less LessOrEqual Max Min Mod Mul Neg Not Or Pow
    QuantizeLinear Range Reciprocal ReduceProd Reshape Round Slice Split Sqrt Squeeze Sub Tile
    Transpose Trilu Unsqueeze Where""".split()  # noqa: SIM905
)


class Node:
    """An operator with its inputs, outputs and attributes.

    Attributes:
        op: Its type, with its domain in front unless that is ONNX's own.
        inputs: Their names, with ``""`` for one that is omitted.
        reads: Every value that it needs, once each, including those that its subgraphs read.
    """

    def __init__(self, proto: onnx.NodeProto) -> None:
        self.proto = proto
        is_standard = proto.domain in ("", "ai.onnx")
        self.op: str = proto.op_type if is_standard else f"{proto.domain}.{proto.op_type}"
        self.inputs: tuple[str, ...] = tuple(proto.input)
        self.outputs: tuple[str, ...] = tuple(filter(None, proto.output))
        self.name: str = proto.name or next(iter(self.outputs), self.op)
        self.attributes: dict[str, Any] = {
            attribute.name: onnx.helper.get_attribute_value(attribute)
            for attribute in proto.attribute
        }
        self.reads: tuple[str, ...] = tuple(dict.fromkeys(_reads(proto)))
        self._evaluator: Any = None

    def input(self, number: int) -> str:
        return self.inputs[number] if number < len(self.inputs) else ""

    @functools.cached_property
    def signature(self) -> tuple[str | bytes | bool, ...]:
        """Equal for nodes that do the same to their inputs."""
        attributes = (attribute.SerializeToString() for attribute in self.proto.attribute)
        return self.op, *attributes, *map(bool, self.proto.output)

    def rewired(
        self, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None
    ) -> Node:
        proto = onnx.NodeProto()
        proto.CopyFrom(self.proto)
        if inputs is not None:
            proto.input[:] = inputs
        if outputs is not None:
            proto.output[:] = outputs
            proto.name = ""  # names must differ
        return Node(proto)

    def folded(self, inputs: Sequence[Array], opset: int) -> list[Array] | None:
        """Compute the outputs from the values of ``reads``. None leaves that to the run."""
        if self.op not in _FOLDABLE:
            return None
        from onnx.reference import ReferenceEvaluator  # slow to import, and many files need none

        try:
            self._evaluator = self._evaluator or ReferenceEvaluator(self.proto, {"": opset})
            with np.errstate(all="ignore"):
                outputs = self._evaluator.run(None, dict(zip(self.reads, inputs, strict=True)))
        except Exception:  # whatever numpy makes of inputs that do not fit
            return None
        return [np.asarray(output) for output in outputs]


def make_node(op: str, inputs: Sequence[str], output: str, **attributes: Any) -> Node:
    return Node(onnx.helper.make_node(op, inputs, [output], **attributes))


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """Yield a node's inputs, and what its branches and loops take from outside."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            own = {value.name for value in (*graph.input, *graph.initializer)}
            own.update(name for inner in graph.node for name in inner.output)
            used = [name for inner in graph.node for name in _reads(inner)]
            used += [value.name for value in graph.output]
            yield from (name for name in used if name not in own)
