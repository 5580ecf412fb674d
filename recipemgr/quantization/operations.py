"""The adds, cats and pools that a ``forward`` writes as functions, and a name for each input."""

from __future__ import annotations

from collections import Counter
from typing import Any, Literal

from torch import fx, nn

from recipemgr.model.layers import class_names
from recipemgr.quantization.tracing import in_place

Operation = Literal["add", "cat", "pool", "max", "relu", "softmax", "passive", "not_data", "other"]

_POOLS = [f"{a}{p}_pool{n}d" for a in ("", "adaptive_") for p in ("avg", "max") for n in (1, 2, 3)]
_NOISE = ("rand_like", "randn_like", "zeros_like", "ones_like", "new_zeros", "new_ones")
_BY_NAME: dict[str, Operation] = {
    **dict.fromkeys(("add", "iadd"), "add"),
    **dict.fromkeys(("cat", "concat", "concatenate"), "cat"),
    **dict.fromkeys(_POOLS, "pool"),
    **dict.fromkeys(("max_pool1d", "max_pool2d", "max_pool3d"), "max"),
    **dict.fromkeys(("relu", "relu_", "relu6"), "relu"),
    **dict.fromkeys(("softmax", "log_softmax"), "softmax"),
    **dict.fromkeys(("flatten", "view", "reshape", "contiguous", "dropout"), "passive"),
    **dict.fromkeys(("size", "dim", "numel", *_NOISE), "not_data"),
}


def operation_of(node: fx.Node) -> Operation:
    if node.op not in ("call_function", "call_method"):
        return "other"
    name = getattr(node.target, "__name__", node.target)
    if node.target is in_place:
        name, target = node.args[:2]
        # Rounding makes a copy, so a later reader of the target would miss the change.
        if isinstance(target, fx.Node) and any(user > node for user in target.users):
            return "other"
    elif name == "getattr":
        return "not_data" if node.args[1] in ("shape", "ndim", "dtype", "device") else "other"
    elif name == "mean":
        axes: Any = node.kwargs.get("dim", node.args[1] if len(node.args) > 1 else None)
        numbers = isinstance(axes, (list, tuple)) and all(type(axis) is int for axis in axes)
        return "pool" if numbers and sorted(axes) in ([2, 3], [-2, -1]) else "other"
    return _BY_NAME.get(str(name), "other")


def operands_of(node: fx.Node) -> list[Any]:
    """The inputs of an add, cat or pool. A list that was not traced item by item is one."""
    args = list(node.args[1:] if node.target is in_place else node.args)
    args += [node.kwargs[key] for key in ("input", "other", "tensors") if key in node.kwargs]
    operation = operation_of(node)
    if operation == "cat" and isinstance(args[0], (list, tuple)):
        return list(args[0])
    return args[: {"add": 2, "cat": 1, "pool": 1, "max": 1}.get(operation, 0)]


def name_operands(graph: fx.Graph, module: nn.Module) -> dict[fx.Node, list[str]]:
    """Names such as ``add0_bn2``, after the child that each operand last went through.

    Unlike a node's own name, they are the same in training and in evaluation.
    """
    latest: dict[fx.Node, fx.Node | None] = {}
    taken: Counter[str] = Counter()
    names: dict[fx.Node, list[str]] = {}
    for node in graph.nodes:
        sources = [source for given in node.all_input_nodes if (source := latest[given])]
        latest[node] = node if _is_landmark(node, module) else max(sources, default=None)
        for position, operand in enumerate(operands_of(node)):
            source = latest[operand] if isinstance(operand, fx.Node) else None
            child = str(source.target).replace(".", "_") if source else "input"
            name = f"{operation_of(node)}{position}_{child}"
            taken[name] += 1
            names.setdefault(node, []).append(name + f"_again{taken[name]}" * (taken[name] > 1))
    return names


def _is_landmark(node: fx.Node, module: nn.Module) -> bool:
    # A dropout is often called in training only.
    is_child = node.op == "call_module"
    return is_child and "_DropoutNd" not in class_names(module.get_submodule(str(node.target)))
