"""Operators that become part of an expression."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from recipemgr.engine.graph.constants import along
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.patterns import fused_forms
from recipemgr.engine.graph.reading import Graph, Unsupported
from recipemgr.engine.kernels.formulas import Expression, apply
from recipemgr.engine.kernels.views import View
from recipemgr.engine.lowering.algebra import (
    Quantized,
    QuantParams,
    add,
    clip,
    divide,
    multiply,
    real,
    subtract,
    to_float,
)
from recipemgr.engine.lowering.context import Lowering, Value

Rule = Callable[[Lowering, Node], Value | list[Value]]
_BYTES = (np.uint8, np.int8)


def _sigmoid(x: Expression) -> Expression:
    return divide(real(1), add(apply("exp", multiply(x, real(-1))), real(1)))


def _hard_sigmoid(x: Expression, alpha: float = 0.2, beta: float = 0.5) -> Expression:
    return clip(add(multiply(x, real(alpha)), real(beta)), real(0), real(1))


def _leaky(x: Expression, slope: Expression) -> Expression:
    return apply("where", apply("less", x, real(0)), apply("multiply", x, slope), x)


def _gelu(x: Expression, approximate: bytes = b"none") -> Expression:
    if approximate == b"tanh":
        cubic = multiply(x, add(multiply(multiply(x, x), real(0.044715)), real(1)))
        step = apply("tanh", multiply(cubic, real(math.sqrt(2 / math.pi))))
    else:
        step = apply("erf", multiply(x, real(math.sqrt(0.5))))
    return multiply(x, add(multiply(step, real(0.5)), real(0.5)))


def _power(x: Expression, exponent: Expression) -> Expression:
    power = exponent.item() if isinstance(exponent, np.ndarray) and exponent.size == 1 else None
    if power not in (0.5, 1, 2, 3, 4) or len(exponent.shape) > len(x.shape):
        raise Unsupported("only the powers 0.5 and 1 to 4 are built in")
    return apply("sqrt", x) if power == 0.5 else functools.reduce(multiply, [x] * int(power))


def _bounded(by_constant: str, by_tensor: str) -> Callable[..., Expression]:
    def bounded(*operands: Expression) -> Expression:
        x, *bounds = sorted(operands, key=lambda operand: isinstance(operand, np.ndarray))
        for bound in bounds:
            x = apply(by_constant if isinstance(bound, np.ndarray) else by_tensor, x, bound)
        return x

    return bounded


# Functions of floats. Each takes the node's inputs, and its attributes as keywords.
OF_FLOATS: dict[str, Callable[..., Expression]] = {
    "Abs": functools.partial(apply, "absolute"),
    "Div": divide,
    "Erf": functools.partial(apply, "erf"),
    "Exp": functools.partial(apply, "exp"),
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: multiply(x, _hard_sigmoid(x, 1 / 6)),
    "IsNaN": lambda x: apply("unequal", x, x),
    "LeakyRelu": lambda x, alpha=0.01: _leaky(x, real(alpha)),
    "Max": _bounded("at_least", "maximum"),
    "Min": _bounded("at_most", "minimum"),
    "Mul": multiply,
    "Neg": lambda x: multiply(x, real(-1)),
    "Pow": _power,
    "PRelu": _leaky,
    "Reciprocal": lambda x: divide(real(1), x),
    "Relu": lambda x: clip(x, real(0), None),
    "Round": functools.partial(apply, "round"),
    "Sigmoid": _sigmoid,
    "Sqrt": functools.partial(apply, "sqrt"),
    "Sum": lambda *operands: functools.reduce(add, operands),
    "Tanh": functools.partial(apply, "tanh"),
}
# The same, of 32-bit integers too.
OF_NUMBERS: dict[str, Callable[..., Expression]] = {
    "Add": add,
    "Sub": subtract,
    "Equal": functools.partial(apply, "equal"),
    "Greater": lambda left, right: apply("less", right, left),
    "Less": functools.partial(apply, "less"),
}


def _arithmetic(lowering: Lowering, node: Node) -> Value:
    dtype = lowering.dtype(node.inputs[0])
    if dtype != np.float32 and (dtype != np.int32 or node.op in OF_FLOATS):
        raise Unsupported(f"it works on {dtype}")
    lowering.check_broadcast(node, node.inputs)
    function = OF_FLOATS.get(node.op) or OF_NUMBERS[node.op]
    return function(*lowering.operands(node), **node.attributes)


def _product(lowering: Lowering, node: Node) -> Value:
    """Lower a product. A SiLU that turns a layer's sums into bytes needs few digits."""
    graph = lowering.info.graph
    silu = next((form for form in fused_forms(node, graph) if form.op == "Swish"), None)
    layer = silu and lowering.layers.get(graph.producers.get(silu.inputs[0], node))
    if not (silu and layer and layer.is_integer and _is_only_quantized(graph, node.outputs[0])):
        return _arithmetic(lowering, node)
    (x,) = lowering.operands(silu)
    return multiply(x, add(multiply(apply("quick_tanh_of_half", x), real(0.5)), real(0.5)))


def _is_only_quantized(graph: Graph, name: str) -> bool:
    """Tell whether all users round a value, perhaps after dividing it by each channel's scale."""
    return name not in graph.outputs and all(
        user.op == "QuantizeLinear"
        or (user.op == "Div" and _is_only_quantized(graph, user.outputs[0]))
        for user in graph.consumers.get(name, [])
    )


def _where(lowering: Lowering, node: Node) -> Value:
    return apply("where", *lowering.operands(node))


def clipped(node: Node, operands: Sequence[Expression], is_float: bool = True) -> Expression:
    """Apply a ``Clip``. A bound that it omits is the largest finite float, and no infinity."""
    given, largest = iter(operands), np.finfo(np.float32).max
    x = next(given)
    low, high = (
        next(given)
        if node.input(number)
        else real(node.attributes.get(name, end))
        if is_float
        else None
        for number, name, end in ((1, "min", -largest), (2, "max", largest))
    )
    return clip(x, low, high)


def _clip(lowering: Lowering, node: Node) -> Value:
    return clipped(node, lowering.operands(node), lowering.dtype(node.inputs[0]) == np.float32)


def _identity(lowering: Lowering, node: Node) -> Value:
    if len(node.outputs) > 1 or lowering.static(node, 2, default=False):
        raise Unsupported("it drops values, or gives its mask")
    name = node.inputs[0]
    return lowering.value(name) if name in lowering.fusable else lowering.materialized(name)


def _cast(lowering: Lowering, node: Node) -> Value:
    source, wanted = lowering.dtype(node.inputs[0]), lowering.dtype(node.outputs[0])
    (x,) = lowering.operands(node)
    if source == wanted or (wanted == np.int32 and source != np.float32):
        return x
    if wanted == np.float32:
        return to_float(x)
    if wanted == np.bool_:
        return apply("unequal", x, np.zeros((), source))
    if wanted != np.int32:
        raise Unsupported(f"it wraps {source} around into {wanted}")
    return apply("to_integer", apply("truncate", x))


def _batch_norm(lowering: Lowering, node: Node) -> Value:
    if len(node.outputs) > 1 or node.attributes.get("training_mode"):
        raise Unsupported("it is in training mode")
    shape = lowering.shape(node.inputs[0])
    parameters = [lowering.static(node, number) for number in range(1, 5)]
    if any(parameter.shape != shape[1:2] for parameter in parameters):
        raise Unsupported("its parameters are not by channel")
    weight, bias, mean, variance = (along(p, 1, len(shape)) for p in parameters)
    factor = real(weight / np.sqrt(variance + node.attributes.get("epsilon", 1e-5)))
    return add(multiply(lowering.operands(node)[0], factor), real(bias - mean * factor))


def grid_of(lowering: Lowering, node: Node) -> QuantParams:
    """Read the scale and zero point of a ``QuantizeLinear`` or a ``DequantizeLinear``."""
    codes = node.outputs[0] if node.op == "QuantizeLinear" else node.inputs[0]
    dtype, shape = lowering.dtype(codes), lowering.shape(codes)
    if dtype not in _BYTES or node.attributes.get("block_size"):
        raise Unsupported("it is not to bytes, or has a scale for each block")
    axis = node.attributes.get("axis", 1)

    def spread(name: str) -> Expression:
        parameter = lowering.value(name) if lowering.info.is_known(name) else lowering.view(name)
        assert isinstance(parameter, np.ndarray | View)
        if parameter.size == 1:
            return parameter.reshape(()) if isinstance(parameter, np.ndarray) else parameter.first()
        if not -len(shape) <= axis < len(shape) or parameter.shape != (shape[axis],):
            raise Unsupported("its scale does not fit its axis")
        if isinstance(parameter, np.ndarray):
            return along(parameter, axis, len(shape))
        view = parameter.reshaped((shape[axis], *[1] * (len(shape) - 1 - axis % len(shape))))
        assert view
        return view

    zero_point = spread(node.inputs[2]) if node.input(2) else np.zeros((), dtype)
    return QuantParams(dtype, spread(node.inputs[1]), zero_point)


def _quantize(lowering: Lowering, node: Node) -> Value:
    if lowering.dtype(node.inputs[0]) != np.float32:
        raise Unsupported("it quantizes integers")
    grid, value = grid_of(lowering, node), lowering.value(node.inputs[0])
    if isinstance(value, Quantized) and value.grid.same_as(grid):
        is_free = node.inputs[0] in lowering.fusable
        return value.codes if is_free else lowering.store(value.codes, grid.dtype)
    return grid.quantize(lowering.operands(node)[0])


def _dequantize(lowering: Lowering, node: Node) -> Value:
    grid = grid_of(lowering, node)
    return Quantized(lowering.operands(node)[0], grid)


RULES: dict[str, Rule] = {
    **dict.fromkeys((*OF_FLOATS, *OF_NUMBERS), _arithmetic),
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Clip": _clip,
    "DequantizeLinear": _dequantize,
    "Dropout": _identity,
    "Identity": _identity,
    "Mul": _product,
    "QuantizeLinear": _quantize,
    "Where": _where,
}
