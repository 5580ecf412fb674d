"""From a model to an ONNX graph with marks, through either of torch's two exporters."""

from __future__ import annotations

import contextlib
import inspect
import io
import itertools
import logging
import os
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import onnxscript.optimizer
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from recipemgr.export import failures, graph_edits
from recipemgr.export.dynamic_axes_check import Inputs, Limits
from recipemgr.export.signature import Axes, FlatModel
from recipemgr.model.calling import tensors_in

_OLDEST_DYNAMO_OPSET = 18


class Request(NamedTuple):
    """What to trace. ``folder`` is for temporary files."""

    flat: FlatModel
    inputs: Inputs
    axes: Mapping[str, Axes]
    opset: int
    folder: Path


Exporter = Callable[[Request], tuple[ir.Model, Limits]]


def exporters(model: nn.Module) -> list[Exporter]:
    """In the order to try them. The newer one takes long to fail on these two kinds of model."""
    if is_detector(model) or any(isinstance(module, nn.RNNBase) for module in model.modules()):
        return [with_torchscript, with_dynamo]
    return [with_dynamo, with_torchscript]


def is_detector(model: nn.Module) -> bool:
    homes = (type(module).__module__ for module in model.modules())
    return any(home.startswith("torchvision.models.detection") for home in homes)


def traced(exporter: Exporter, request: Request) -> tuple[ir.Model, Limits]:
    with _quiet():
        try:
            model, limits = exporter(request)
            _keep_weight_names(model.graph)
            onnxscript.optimizer.optimize_ir(model)
            _adopt_lost_constants(model.graph)
        except Exception as error:  # the model's own code runs too, and may raise anything
            raise failures.explained(error, request.opset) from error
    return model, limits


def with_dynamo(request: Request) -> tuple[ir.Model, Limits]:
    flat, inputs, axes, opset, _ = request
    shapes = [axes[name] or None for name in inputs]
    program = torch.onnx.export(
        flat,
        ([tensor.clone() for tensor in inputs.values()],),
        dynamic_shapes=(shapes,) if any(shapes) else None,
        opset_version=max(opset, _OLDEST_DYNAMO_OPSET),
        dynamo=True,
        optimize=False,
        verbose=False,
    )
    assert program is not None and program.exported_program is not None
    exported = program.exported_program
    ranges = {str(size): bounds for size, bounds in exported.range_constraints.items()}
    given = exported.graph.find_nodes(op="placeholder")[-len(inputs) :]
    limits = {
        label: (float(bounds.lower), float(bounds.upper))
        for name, node in zip(inputs, given, strict=True)
        for axis, label in axes[name].items()
        if (bounds := ranges.get(str(node.meta["val"].shape[axis]))) is not None
    }
    return program.model, limits


def with_torchscript(request: Request) -> tuple[ir.Model, Limits]:
    flat, inputs, axes, opset, folder = request
    torch.onnx.export(
        _Watched(flat).eval(),
        tuple(tensor.clone() for tensor in inputs.values()),
        str(path := folder / "traced.onnx"),
        input_names=list(inputs),
        dynamic_axes={name: axes[name] for name in inputs},
        opset_version=opset,
        dynamo=False,
        do_constant_folding=False,  # it would rename the weights
        autograd_inlining=False,
    )
    return ir.load(path), {}


class _Watched(nn.Module):
    def __init__(self, flat: FlatModel) -> None:
        super().__init__()
        self.model, self._forward = flat.model, flat.forward

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with _NoValueReads(tensors):
            return tuple(self._forward(tensors))


class _NoValueReads(TorchFunctionMode):
    """Stops a model that reads what depends on its inputs' values, which a trace would freeze."""

    _READS = ("__bool__", "__int__", "__index__", "__float__", "item", "tolist", "numpy")

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._dependent = WeakIdKeyDictionary(dict.fromkeys(inputs))

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        sources = args[:1] if name == "to" or name.endswith("_as") else (args, kwargs)
        depends = any(tensor in self._dependent for tensor in tensors_in(sources))
        if depends and name in self._READS:
            _refuse_unless_from_torch()
        result = func(*args, **(kwargs or {}))
        # While tracing, sizes are tensors too.
        is_size = name in ("size", "numel", "__len__") or isinstance(result, torch.Size)
        if depends and not is_size and not name.startswith("new_") and not name.endswith("_like"):
            changed = args[0] if name == "__setitem__" else result
            self._dependent.update(dict.fromkeys(tensors_in(changed)))
        return result


def _refuse_unless_from_torch() -> None:
    """Its own layers read only to validate, as a recurrent one does with packed sequences."""
    frames = list(traceback.walk_stack(inspect.currentframe()))
    names = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    relays = ("recipemgr.", "torch.overrides", "torch._tensor")
    reader = next(itertools.dropwhile(lambda name: name.startswith(relays), names))
    if reader.partition(".")[0] != "torch":
        raise failures.reads_values(failures.place_in(reversed(frames)))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporters, which log their internals and print the graph when they fail."""
    print(end="", flush=True)  # or what the program has printed so far could be lost
    with contextlib.ExitStack() as undo:
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.enter_context(contextlib.redirect_stdout(io.StringIO()))
        undo.enter_context(contextlib.redirect_stderr(io.StringIO()))
        sink = undo.enter_context(tempfile.TemporaryFile())
        for descriptor in (1, 2):  # the older one prints from C++
            undo.callback(os.close, original := os.dup(descriptor))
            undo.callback(os.dup2, original, descriptor)
            os.dup2(sink.fileno(), descriptor)
        yield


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


def _adopt_lost_constants(graph: ir.Graph) -> None:
    """Store again each constant that the optimizer displaced by another of the same name."""
    for node in graph.all_nodes():
        for position, value in enumerate(node.inputs):
            if value is not None and value.graph is None:
                tensor = graph_edits.constant(value)
                assert tensor is not None
                node.replace_input_with(position, graph_edits.stored(node, str(value.name), tensor))
