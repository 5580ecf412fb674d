"""From a traced graph with marks to a file of standard operators."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from recipemgr.export.failures import AxisError, ExportError
from recipemgr.export.graph_edits import (
    attribute,
    before,
    constant,
    extreme,
    made_by,
    operand,
    replace,
    sole_user,
)
from recipemgr.export.int8 import folding, roundings, transposed
from recipemgr.export.int8.lowering import LoweringOptions, lower
from recipemgr.export.markers import ACTIVATION, DOMAIN, WEIGHT, Markers
from recipemgr.export.signature import Axes

_LARGEST_FILE = 2**31 - 2**26  # a protocol buffer holds 2 GiB, and the nodes need room too
_LONG_ROW = 64  # values, from which elementwise kernels run at their full speed


class Reference(NamedTuple):
    """The graph with no approximations, and an extra output for each entry of ``sites``."""

    path: Path
    sites: list[list[int]]


def arranged(model: ir.Model, marks: Markers) -> Markers:
    """Rearrange the graph for integer kernels. Returns the marks, with those that were added."""
    graph = model.graph
    marks = dataclasses.replace(marks, weights=[*marks.weights], roundings=[*marks.roundings])
    passes.ClearMetadataAndDocStringPass()(model)  # stack traces, with the user's paths
    for value in ir.convenience.create_value_mapping(graph).values():
        value.metadata_props.clear()
    for node in graph:
        if node.op_type == WEIGHT:
            node.resize_inputs(0)  # the float weight gives up its name
        elif node.op_type == "Mul":
            _reorder_gelu(node)
        elif node.op_type == "Softmax" and marks.weights and not marks.tensorrt:
            _spell_out_softmax(node)
    passes.RemoveUnusedNodesPass()(model)
    folding.fold(graph, marks)
    if not marks.tensorrt:
        transposed.to_convolutions(graph, marks)
    roundings.arrange(graph, marks)
    return marks


def _reorder_gelu(node: ir.Node) -> None:
    """ONNX Runtime makes one kernel of ``x * (erf + 1) * 0.5``, but not in torch's order."""
    halving = made_by(operand(node, 1), "Mul")
    if halving is None or sole_user(operand(node, 1)) is not node:
        return
    half, total = operand(halving), made_by(operand(halving, 1), "Add")
    if total and made_by(operand(total), "Erf") and constant(half) is not None:
        product = before(node, "Mul", operand(node), total.outputs[0])
        replace(node, before(node, "Mul", product, half))


def _spell_out_softmax(node: ir.Node) -> None:
    """Along an inner axis ONNX Runtime transposes it twice, which took a tenth of an INT8 YOLO."""
    scores, axis = operand(node), attribute(node, "axis", -1)
    if scores.shape is None or made_by(scores, ACTIVATION):  # rounded, it has an integer kernel
        return
    row = list(scores.shape)[axis:][1:]
    if math.prod(size if isinstance(size, int) else _LONG_ROW for size in row) >= _LONG_ROW:
        shifted = before(node, "Sub", scores, extreme(node, "ReduceMax", scores, axis))
        powers = before(node, "Exp", shifted)
        replace(node, before(node, "Div", powers, before(node, "ReduceSum", powers, [axis])))


def write_reference(
    model: ir.Model, marks: Markers, options: LoweringOptions, path: Path
) -> Reference:
    twin = model.clone()
    rounded = [n for n in twin.graph if n.op_type == ACTIVATION and attribute(n, "sites")]
    sites = [list(attribute(node, "sites")) for node in rounded]
    twin.graph.outputs.extend(node.outputs[0] for node in rounded)
    _lower(twin, marks, options._replace(guard="all", exact=True))
    passes.NameFixPass()(twin)
    _save(twin, path)
    return Reference(path, sites)


def write(
    model: ir.Model,
    marks: Markers,
    options: LoweringOptions,
    axes: Mapping[str, Axes],
    opset: int,
    path: Path,
) -> list[str]:
    """Returns the weights of the quantized layers that have no integer kernel."""
    float_layers = _lower(model, marks, options)
    _name_interface(model.graph, axes)
    passes.NameFixPass()(model)
    _save(model if model.opset_imports[""] == opset else _downgraded(model, opset), path)
    return float_layers


def _lower(model: ir.Model, marks: Markers, options: LoweringOptions) -> list[str]:
    passes.RemoveUnusedNodesPass()(model)
    float_layers = lower(model.graph, marks, options)
    model.graph.sort()
    model.opset_imports.pop(DOMAIN, None)
    passes.RemoveUnusedNodesPass()(model)
    passes.DeduplicateHashedInitializersPass()(model)  # a layer may be called twice
    passes.OutputFixPass()(model)
    return float_layers


def _name_interface(graph: ir.Graph, axes: Mapping[str, Axes]) -> None:
    interface = (*graph.inputs, *graph.outputs)
    if len(interface) != len(axes):
        raise ExportError("while it is traced, the model ignores an input or returns other tensors")
    for value, (name, own) in zip(interface, axes.items(), strict=True):
        if name in graph.initializers:
            graph.initializers[name].name = f"{name}_stored"
        value.name = name
        if value.shape is None:
            continue
        sizes = list(value.shape)
        for axis, label in own.items():
            if not isinstance(sizes[axis], int):
                sizes[axis] = ir.SymbolicDim(label)
            elif value.is_graph_input():
                raise AxisError(f"the model's code fixes axis {axis} of {name}", label)
        value.shape = ir.Shape(sizes)


def _downgraded(model: ir.Model, opset: int) -> ir.Model:
    for node in model.graph.all_nodes() if opset < 14 else ():
        node.attributes.pop("allowzero", None)  # it matters only to empty tensors
    _forget_shapes(model.graph)
    problem = "the weights take more than 2 GiB"
    if not _is_large(model):
        try:
            return ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), opset))
        except (RuntimeError, onnx.version_converter.ConvertError) as error:
            problem = str(error).rpartition("failed: ")[2]
    raise ExportError(
        f"this model cannot be written in opset {opset} ({problem}): use {model.opset_imports['']}"
    )


def _forget_shapes(graph: ir.Graph) -> None:
    """Runtimes infer them."""
    for node in graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.type = value.shape = None


def _is_large(model: ir.Model) -> bool:
    tensors = (value.const_value for value in model.graph.initializers.values())
    return sum(tensor.nbytes for tensor in tensors if tensor is not None) > _LARGEST_FILE


def _save(model: ir.Model, path: Path) -> None:
    _forget_shapes(model.graph)
    # An old opset is for an old runtime, which would refuse a new IR version.
    opset = onnx.helper.make_opsetid("", model.opset_imports[""])
    model.ir_version = onnx.helper.find_min_ir_version_for([opset])
    path.parent.mkdir(exist_ok=True)
    if _is_large(model):
        ir.save(model, path, "protobuf", external_data=f"{path.name}.data")
    else:
        ir.save(ir.external_data.load_to_model(model), path, "protobuf")
