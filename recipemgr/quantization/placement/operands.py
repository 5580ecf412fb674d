"""The functions in a trace, and a name for each operand that can be rounded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import fx, nn

from recipemgr.model.layers import class_names
from recipemgr.quantization.operations import Position, operands_in, operation_named
from recipemgr.quantization.placement.tracing import NUMBER, outline, trace
from recipemgr.quantization.plan import Functions

_NOISE = ("rand_like", "randn_like", "zeros_like", "ones_like", "new_zeros", "new_ones")
_KINDS = {
    **dict.fromkeys(("relu", "relu_", "relu6"), "relu"),
    **dict.fromkeys(("softmax", "log_softmax"), "softmax"),
    **dict.fromkeys(("flatten", "view", "reshape", "contiguous", "dropout"), "passive"),
    **dict.fromkeys(("size", "dim", "numel", *_NOISE), "not_data"),
    "batch_norm": "norm",
}


def _name_of(node: fx.Node) -> str:
    is_function = node.op in ("call_function", "call_method")
    return str(getattr(node.target, "__name__", node.target)) if is_function else ""


def operation_of(node: fx.Node) -> str:
    """One of ``operation_named``, a kind as layers have, ``not_data`` or ``other``."""
    name = _name_of(node)
    if name == "getattr":
        return "not_data" if node.args[1] in ("shape", "ndim", "dtype", "device") else "other"
    return operation_named(name, node.args, node.kwargs) or _KINDS.get(name, "other")


def operands_of(node: fx.Node) -> list[Any]:
    return operands_in(operation_of(node), node.args, node.kwargs)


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


def functions_in(module: nn.Module, graphs: Iterable[tuple[bool, fx.Graph | None]]) -> Functions:
    """Where the named operands are, from traces of ``module`` in training mode or not."""
    found = Functions()
    for training, graph in graphs:
        if graph is None:
            continue
        names, position, tensors = name_operands(graph, module), Position(training), _tensors(graph)
        for node in graph.nodes:
            if node.op == "call_module":
                position.child = str(node.target)
                found.children += [position.child] * (position.child not in found.children)
            elif node in names:
                operands = [o if isinstance(o, fx.Node) else None for o in operands_of(node)]
                if key := position.next(operation_of(node), operands, tensors.__contains__):
                    found.operands[key] = names[node][0] if _takes_whole_list(node) else names[node]
    return found


def functions_for_call(module: nn.Module, args: Any, kwargs: Any) -> Functions:
    arguments = outline((args, kwargs), [])
    return functions_in(module, [(m, trace(module, arguments, m).graph) for m in (False, True)])


def _takes_whole_list(node: fx.Node) -> bool:
    items = node.args[0] if node.args else node.kwargs.get("tensors")
    return operation_of(node) == "cat" and isinstance(items, fx.Node) and items.op != "placeholder"


def _tensors(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that are not numbers, such as sizes, or arithmetic on numbers."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op == "placeholder":
            is_number = node.meta["outline"] == NUMBER
        elif operation_of(node) == "not_data":
            is_number = _name_of(node) not in _NOISE
        else:
            is_python = getattr(node.target, "__module__", "") in ("_operator", "math")
            is_number = is_python and found.isdisjoint(node.all_input_nodes)
        if not is_number:
            found.add(node)
    return found
