"""From a model to the bytes of an ONNX file, through torch's dynamo exporter."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Mapping

import onnx
import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common as passes
from torch import Tensor

from recipemgr.errors import UserError
from recipemgr.export import fusion, graph_edits, qdq
from recipemgr.export.markers import DOMAIN, Markers
from recipemgr.export.signature import Axes, FlatModel

NATIVE_OPSET = 18  # the oldest that the exporter writes


def traced(
    flat: FlatModel, inputs: Mapping[str, Tensor], axes: Mapping[str, Axes], opset: int
) -> ir.Model:
    """Trace the model to an ONNX graph. ``axes`` has the inputs first, then the outputs."""
    shapes = [axes[name] or None for name in inputs]
    try:
        with _quiet():
            program = torch.onnx.export(
                flat,
                ([tensor.clone() for tensor in inputs.values()],),
                dynamic_shapes=(shapes,) if any(shapes) else None,
                opset_version=max(opset, NATIVE_OPSET),
                dynamo=True,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise _untraceable(error) from error
    assert program is not None
    model: ir.Model = program.model
    _keep_weight_names(model.graph)
    with _quiet():
        onnxscript.optimizer.optimize_ir(model)
    return model


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter, which logs its internals and prints the graph when it fails."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


def _untraceable(error: BaseException) -> UserError:
    while error.__cause__ is not None and not isinstance(error, UserError):
        error = error.__cause__
    if isinstance(error, UserError):
        return UserError(str(error))
    reason = " ".join(str(error).strip().splitlines()[:2])[:400]
    return UserError(f"torch.onnx cannot export this model: {type(error).__name__}: {reason}")


def _keep_weight_names(graph: ir.Graph) -> None:
    """Name weights as the model does, and transpose them now: the optimizer would rename them."""
    for value in list(graph.initializers.values()):
        name = str(value.name).removeprefix("model.")
        if name not in graph.initializers:
            value.name = name
        user = graph_edits.sole_user(value)
        if user is None or user.op_type != "Transpose" or graph_edits.rank(value) != 2:
            continue
        if list(graph_edits.attribute(user, "perm", (1, 0))) == [1, 0] and len(value.uses()) == 1:
            assert value.const_value is not None
            value.const_value = ir.tensor(value.const_value.numpy().T.copy(), name=value.name)
            value.shape = user.outputs[0].shape
            graph_edits.replace(user, value)


def finished(
    model: ir.Model, marks: Markers, axes: Mapping[str, Axes], storage: qdq.Storage, opset: int
) -> onnx.ModelProto:
    graph = model.graph
    passes.ClearMetadataAndDocStringPass()(model)  # stack traces, with the user's paths
    for value in ir.convenience.create_value_mapping(graph).values():
        value.metadata_props.clear()
    fusion.fuse(graph, marks)
    passes.RemoveUnusedNodesPass()(model)
    _free_names(graph, marks)
    qdq.lower(graph, marks, storage)
    graph.opset_imports.pop(DOMAIN, None)
    for clean_up in (
        passes.RemoveUnusedNodesPass(),
        passes.DeduplicateInitializersPass(size_limit=1),
        passes.OutputFixPass(),
    ):
        clean_up(model)
    _name_interface(graph, axes)
    passes.NameFixPass()(model)
    proto = ir.to_proto(model)
    del proto.graph.value_info[:]  # runtimes infer them
    return proto if opset >= NATIVE_OPSET else _downgraded(proto, opset)


def _free_names(graph: ir.Graph, marks: Markers) -> None:
    """Rename the float weights, so that the quantized ones can have their names."""
    for name in {weight.name for weight in marks.weights} & graph.initializers.keys():
        graph.initializers[name].name = f"{name}_float"


def _name_interface(graph: ir.Graph, axes: Mapping[str, Axes]) -> None:
    for value, (name, own) in zip((*graph.inputs, *graph.outputs), axes.items(), strict=True):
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
                raise UserError(
                    f"the model's code fixes axis {axis} of {name} at {sizes[axis]}, so it cannot "
                    "vary: pass dynamic_batch=False, or leave it out of dynamic_axes"
                )
        value.shape = ir.Shape(sizes)


def _downgraded(proto: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    try:
        return onnx.version_converter.convert_version(proto, opset)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        reason = str(error).rpartition("failed: ")[2]
        raise UserError(
            f"this model cannot be written in opset {opset} ({reason}): use {NATIVE_OPSET}"
        ) from error
