"""How each operator acts on tokens. A rule that refuses a node leaves it to the postlude."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from onnx import helper

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.kernels.formulas import Apply, Expression, apply
from recipemgr.engine.kernels.int8 import takes_signed_activations
from recipemgr.engine.kernels.views import Array, round_up
from recipemgr.engine.lowering import algebra
from recipemgr.engine.lowering.algebra import QuantParams, add, clip, multiply, real, subtract
from recipemgr.engine.lowering.elementwise import OF_FLOATS, OF_NUMBERS, clipped
from recipemgr.engine.tokens.axes import (
    PICKED,
    Axes,
    broadcast,
    channel_axis,
    channel_shape,
    has_stand_in,
    regrouped,
    shape_of,
    token_factors,
)
from recipemgr.engine.tokens.context import Operand, TokenLowering, permuted
from recipemgr.engine.tokens.kernels.formulas import UNROLL, TotalKernel
from recipemgr.engine.tokens.sizes import MOVES, moved
from recipemgr.engine.tokens.sources import Product, Reduction, Result, width_of
from recipemgr.engine.tokens.values import FLOAT, Tokens

Rule = Callable[[TokenLowering, Node], Tokens | list[Tokens]]
_BOOL, _BYTES = np.dtype(np.bool_), (np.uint8, np.int8)

# Minimax fits of GELU(x) = x (1/2 + x P(x^2)) up to the limit, lowest power first, for INT8 models.
# Each is off by at most 2.2e-4, where a step of the quantizer after it is some hundredths.
_GELU_LIMIT = 4
_GELU_FITS = {
    b"none": (0.39787071, -0.064555046, 8.7639852e-3, -8.1224921e-4, 4.777035e-5, -1.5891563e-6,
              2.2594706e-8),
    b"tanh": (0.39771408, -0.064597498, 8.819083e-3, -8.2455286e-4, 4.8942712e-5, -1.6411399e-6,
              2.3477055e-8),
}  # fmt: skip


def _floats(lowering: TokenLowering, node: Node) -> tuple[Tokens, list[Expression]]:
    operands = [lowering.operand(name) for name in node.inputs if name]
    if any(isinstance(x, Tokens) and x.dtype != FLOAT for x in operands):
        raise Unsupported("it works on integers")
    return lowering.aligned(node, operands)


def _divide(left: Expression, right: Expression) -> Expression:
    """Multiply by the reciprocal of what all channels share, as a division takes far longer."""
    if width_of(right) == 1 < width_of(left) and not isinstance(right, np.ndarray):
        return multiply(left, apply("divide", real(1), right))
    if isinstance(right, np.ndarray) and (np.abs(np.log(np.abs(right) + 1e-38)) < 60).all():
        return multiply(left, real(1 / right))
    return algebra.divide(left, right)


def _quick_gelu(x: Expression, fit: Sequence[float]) -> Expression:
    x = apply("at_least", x, real(-_GELU_LIMIT))
    inside = apply("at_most", x, real(_GELU_LIMIT))
    square = apply("multiply", inside, inside)
    series: Expression = real(fit[-1])
    for coefficient in reversed(fit[:-1]):
        series = apply("add", apply("multiply", square, series), real(coefficient))
    return apply("multiply", x, apply("add", apply("multiply", inside, series), real(0.5)))


def arithmetic(lowering: TokenLowering, node: Node) -> Tokens:
    result, operands = _floats(lowering, node)
    if node.op == "Clip":
        return result.replace(expression=clipped(node, operands))
    if node.op == "Gelu" and lowering.is_quantized:
        fit = _GELU_FITS[node.attributes.get("approximate", b"none")]
        return result.replace(expression=_quick_gelu(operands[0], fit))
    function = _divide if node.op == "Div" else OF_FLOATS.get(node.op) or OF_NUMBERS[node.op]
    dtype = _BOOL if node.op in ("Equal", "Greater", "IsNaN", "Less") else FLOAT
    return result.replace(expression=function(*operands, **node.attributes), dtype=dtype)


def where(lowering: TokenLowering, node: Node) -> Tokens:
    operands = list(map(lowering.operand, node.inputs))
    if not any(not isinstance(x, str) and x.dtype == FLOAT for x in operands[1:]):
        raise Unsupported("it works on integers")
    result, expressions = lowering.aligned(node, operands, [_BOOL])
    return result.replace(expression=apply("where", *expressions))


def _identity(lowering: TokenLowering, node: Node) -> Tokens:
    if len(node.outputs) > 1 or lowering.static(node, 2) or node.inputs[0] not in lowering.values:
        raise Unsupported("it drops values, or gives its mask")
    return lowering.values[node.inputs[0]]


def _cast(lowering: TokenLowering, node: Node) -> Tokens:
    x, wanted = (
        lowering.values[node.inputs[0]],
        helper.tensor_dtype_to_np_dtype(node.attributes["to"]),
    )
    if wanted == x.dtype:
        return x
    if wanted == FLOAT:
        return x.replace(expression=algebra.to_float(x.expression), dtype=FLOAT)
    if x.dtype != FLOAT or wanted != np.uint8:
        raise Unsupported(f"it casts to {wanted}")
    # What a float outside the type's range becomes is not defined.
    inside = apply("truncate", clip(x.real().expression, real(0), real(255)))
    return x.replace(expression=apply("to_integer", inside), dtype=wanted, params=None)


def _with_params(
    lowering: TokenLowering, node: Node, x: Tokens
) -> tuple[Tokens, Expression, QuantParams]:
    """Align a quantizer's or a dequantizer's input with its scale and zero point."""
    if node.attributes.get("block_size") or node.attributes.get("output_dtype"):
        raise Unsupported("it has a scale for each block, or a type of its own")
    trailing = len(x.axes) - 1 - node.attributes.get("axis", 1) % max(len(x.axes), 1)

    def along_axis(name: str) -> Tokens | Array:
        source = lowering.graph.producers.get(name)
        if source and source.op == "Expand" and lowering.graph.is_constant(source.inputs[0]):
            name = source.inputs[0] if lowering.graph.constant(source.inputs[0]).size == 1 else name
        value = lowering.operand(name)
        if isinstance(value, str):
            raise Unsupported("its scale comes from outside the tokens")
        if isinstance(value, np.ndarray):
            return value.reshape(() if value.size == 1 else (-1, *[1] * trailing))
        ones = trailing if value.axes else 0
        channels = value.channels.reshape(value.channels.shape + (1,) * ones)
        return value.replace(axes=value.axes + ((),) * ones, channels=channels)

    default = np.zeros((), np.uint8 if node.op == "QuantizeLinear" else x.dtype)
    scale, zero = (
        along_axis(node.inputs[1]),
        along_axis(node.inputs[2]) if node.input(2) else default,
    )
    if zero.dtype not in _BYTES or scale.dtype != FLOAT:
        raise Unsupported("it is not between float32 and bytes")
    if isinstance(scale, np.ndarray) and not np.isfinite(scale).all():
        raise Unsupported("its scale is not finite")
    result, (values, *params) = lowering.aligned(node, [x, scale, zero])
    return result, values, QuantParams(zero.dtype, *params)


def _quantize(lowering: TokenLowering, node: Node) -> Tokens:
    x = lowering.values.get(node.inputs[0])
    if x is None or x.dtype != FLOAT:
        raise Unsupported("it quantizes something else than tokens of floats")
    result, values, params = _with_params(lowering, node, x.real())
    if x.params and x.params.same_as(params):
        return x.replace(dtype=params.dtype, params=None)
    return result.replace(
        expression=params.rounded(_divide(values, params.scale)), dtype=params.dtype
    )


def _dequantize(lowering: TokenLowering, node: Node) -> Tokens:
    if node.inputs[0] not in lowering.values:
        raise Unsupported("it dequantizes something else than tokens")
    result, codes, params = _with_params(lowering, node, lowering.values[node.inputs[0]])
    result = result.replace(expression=codes, params=params)
    return result if params.is_uniform else result.real()


def _reduced(node: Node, combine: str, x: Tokens, terms: Expression | None = None) -> Tokens:
    """Reduce along the last axis. ``terms`` takes the place of the tensor's own expression."""
    if not x.axes or token_factors(x.axes[-1:]) or x.dtype != FLOAT:
        raise Unsupported("it reduces over tokens, or reduces integers")
    # The kernel takes whole steps of channels, so the last is repeated, or in a sum left out.
    length = x.channels.shape[-1]
    places = np.arange(round_up(length, UNROLL))
    channels = x.channels.take(places, axis=-1, mode="clip")
    terms, groups = (
        permuted(node, x.expression if terms is None else terms, channels),
        x.channels.size // length,
    )
    if combine == "add" and length % UNROLL:
        terms = apply("where", np.tile(places < length, groups), terms, real(0))
    reduction = Reduction(groups, node=node, operands=[terms], combine=combine)
    return Tokens.in_order(reduction.view(), (*x.axes[:-1], ()), is_whole=x.is_whole)


def _mean(node: Node, x: Tokens, terms: Expression | None = None) -> Tokens:
    total = _reduced(node, "add", x, terms)
    return total.replace(expression=multiply(total.expression, real(1 / x.channels.shape[-1])))


_COMBINE = {
    "GlobalAveragePool": "",
    "ReduceMax": "at_least",
    "ReduceMean": "",
    "ReduceMin": "at_most",
    "ReduceSum": "add",
}


def _reduce(lowering: TokenLowering, node: Node) -> Tokens:
    x, axes = lowering.tokens(node.inputs[0]).real(), lowering.static(node, 1, "axes")
    axes = np.arange(2, len(x.axes)) if node.op == "GlobalAveragePool" else axes
    if axes is None or axes.tolist() not in ([-1], [len(x.axes) - 1]):
        raise Unsupported("it reduces along another axis than the channels")
    result = _reduced(node, _COMBINE[node.op], x) if _COMBINE[node.op] else _mean(node, x)
    if node.attributes.get("keepdims", 1):
        return result
    return result.replace(axes=result.axes[:-1], channels=result.channels[..., 0])


def _norm(lowering: TokenLowering, node: Node) -> Tokens:
    """Lower a layer norm, an RMS norm, or ``Standardize``, which is a layer norm's first part."""
    x = lowering.tokens(node.inputs[0]).real()
    if len(node.outputs) > 1 or node.attributes.get("axis", -1) not in (-1, len(x.axes) - 1):
        raise Unsupported("it gives its statistics, or works along several axes")
    epsilon = real(node.attributes.get("epsilon", 1e-5))
    parameters = [lowering.operand(name) for name in node.inputs[1:] if name]
    if node.op == "Standardize":
        if not isinstance(given := parameters.pop(), np.ndarray) or given.size > 1:
            raise Unsupported("its epsilon is not one number")
        epsilon = given.reshape(())

    def combined(how: Callable[..., Expression], *operands: Operand) -> Tokens:
        result, expressions = lowering.aligned(node, operands)
        return result.replace(expression=how(*expressions))

    def mean_square(x: Tokens) -> Tokens:
        return _mean(node, x, multiply(x.expression, x.expression))

    if node.op == "RMSNormalization":
        variance = mean_square(x)
    else:
        mean = _mean(node, x)
        if lowering.is_quantized:  # which saves a pass, and loses digits that INT8 has no use for
            excess = combined(subtract, mean_square(x), combined(multiply, mean, mean))
            variance = excess.replace(expression=clip(excess.expression, real(0), None))
        else:
            variance = mean_square(combined(subtract, x, mean))
        x = combined(subtract, x, mean)  # anew, which is quicker than to store the difference
    deviation = apply("sqrt", add(variance.expression, epsilon))
    x = combined(multiply, x, variance.replace(expression=apply("divide", real(1), deviation)))
    for how, parameter in zip((multiply, add), parameters, strict=False):
        x = combined(how, x, parameter)
    return x


def _quantize_dynamically(lowering: TokenLowering, node: Node) -> list[Tokens]:
    """Its range is that of all tokens, so a phase ends here."""
    x = lowering.tokens(node.inputs[0]).real()
    if PICKED in token_factors(x.axes):
        raise Unsupported("its range is that of the picked tokens alone")
    flat = x.replace(axes=(channel_axis(x.channels.size),), channels=x.channels.ravel())

    def extreme(combine: str) -> Expression:
        own = [_reduced(node, combine, flat).expression]
        kernel = TotalKernel(combine)
        return Result(1, node=node, operands=own, of_all_tokens=own, kernel=kernel).view()

    lowering.mixes_tokens = True
    params = algebra.dynamic_params(extreme("at_most"), extreme("at_least"))
    codes = params.rounded(_divide(x.expression, params.scale))
    return [
        x.replace(expression=codes, dtype=params.dtype),
        Tokens.in_order(params.scale, ()),
        Tokens.in_order(params.zero_point, (), dtype=params.dtype),
    ]


def linear(lowering: TokenLowering, node: Node) -> Tokens:
    layer, x = lowering.layers.get(node), lowering.tokens(node.inputs[0])
    if layer is None or node.attributes.get("transA") or not x.axes:
        raise Unsupported("its weights are not a constant matrix")
    if x.axes[-1] != channel_axis(layer.inputs) or x.channels.size != layer.inputs:
        raise Unsupported("its input is not one vector for each token")
    if layer.is_integer and (lowering.target.dot is None or layer.inputs == 1):
        raise Unsupported("this CPU has no instruction for products of bytes")
    if layer.is_integer:
        result = _integer_sums(lowering, node, x)
    else:
        x = x.real()
        inputs = [permuted(node, x.expression, x.channels)]
        result = Product(layer.channels, node=node, operands=inputs, layer=layer).view()
    axes = (*x.axes[:-1], channel_axis(layer.channels))
    if node.op == "MatMulInteger":
        return Tokens.in_order(result, axes, dtype=np.dtype(np.int32), is_whole=x.is_whole)
    result = multiply(result, real(node.attributes.get("alpha", 1)))
    bias, beta = lowering.static(node, 2), real(node.attributes.get("beta", 1))
    if bias is not None and beta:
        if any(size > 1 for size in bias.shape[:-1]):
            raise Unsupported("its bias is not by channel")
        result = add(result, real(bias * beta).ravel())
    return Tokens.in_order(result, axes, is_whole=x.is_whole)


def _integer_sums(lowering: TokenLowering, node: Node, x: Tokens) -> Expression:
    """Multiply the codes, take off what their zero point adds, and apply any scale."""
    layer, params = lowering.layers[node], x.params
    if params is None:
        given = lowering.operand(node.inputs[2]) if node.input(2) else np.zeros((), x.dtype)
        if isinstance(given, str) or x.dtype not in _BYTES:
            raise Unsupported("its input does not have a single zero point")
        zero = given.expression if isinstance(given, Tokens) else given.ravel()
        if width_of(zero) > 1:
            raise Unsupported("its input does not have a single zero point")
        params = QuantParams(x.dtype, real(1), zero)
    # Slots hold unsigned codes, of which an instruction for signed ones sees 128 less.
    shift = np.array(128 * (params.dtype == np.int8), np.int32)
    key = id(x.expression), x.channels.tobytes()
    if key not in lowering.shared:
        codes = permuted(node, x.expression, x.channels)
        is_ready = isinstance(codes, Apply) and not shift  # only a formula stores bytes
        lowering.shared[key] = x, codes if is_ready else apply("add", codes, shift)
    codes = lowering.shared[key][1]
    product = Product(layer.channels, node=node, operands=[codes], dtype=np.int32, layer=layer)
    shift = np.array(shift - 128 * takes_signed_activations(lowering.target), np.int32)
    zero = algebra.as_integers(params.zero_point)
    if isinstance(zero, np.ndarray):
        sums = subtract(product.view(), np.asarray((zero + shift) * layer.totals))
    else:
        sums = subtract(product.view(), apply("multiply", add(zero, shift), layer.totals))
    if layer.offsets is not None:
        steps = algebra.to_float(subtract(x.expression, zero))
        total = _reduced(node, "add", x.replace(dtype=FLOAT), steps).expression
        offsets = layer.offsets.astype(np.int32).ravel()
        sums = add(sums, apply("multiply", apply("to_integer", total), offsets))
    if x.params is None:
        return sums
    return multiply(algebra.to_float(sums), multiply(params.scale, layer.scale))


def _with_axes(x: Tokens, axes: Axes | None) -> Tokens:
    if axes is None or not x.is_whole:
        raise Unsupported("it splits the tokens, or may lack the batch")
    return x.replace(axes=axes, channels=x.channels.reshape(channel_shape(axes)))


def _reshape(lowering: TokenLowering, node: Node) -> Tokens:
    if (x := lowering.values.get(node.inputs[0])) is None:
        raise Unsupported("its shape depends on the data")
    if node.op == "Reshape":
        return _with_axes(x, lowering.sizes.reshaped(x.axes, node))
    shape, axis = shape_of(x.axes), node.attributes.get("axis", 1)
    return _with_axes(x, regrouped(x.axes, [math.prod(shape[:axis]), math.prod(shape[axis:])]))


def _transpose(lowering: TokenLowering, node: Node) -> Tokens:
    x = lowering.tokens(node.inputs[0])
    order = node.attributes.get("perm", range(len(x.axes))[::-1])
    if len(order) != len(x.axes):
        raise Unsupported("its axes do not fit its input")
    return x.replace(axes=tuple(x.axes[at] for at in order), channels=x.channels.transpose(order))


def _move(lowering: TokenLowering, node: Node) -> Tokens:
    """Lower one of ``MOVES``, provided that it leaves the tokens as they are."""
    x = lowering.tokens(node.inputs[0])
    operands = [lowering.static(node, number) for number in range(1, len(node.inputs))]
    axes = list(x.axes)
    if node.op == "Gather":
        along = [node.attributes.get("axis", 0)]
    elif (given := lowering.static(node, 3 if node.op == "Slice" else 1, "axes")) is not None:
        along = given.ravel().tolist()
    else:
        raise Unsupported("it does not name its axes")
    if node.op == "Gather" and axes[along[0]] == lowering.token_axes[1] and lowering.may_pick:
        return _pick(lowering, x, along[0] % len(axes), operands[0])
    if node.op != "Unsqueeze" and token_factors(axes[axis] for axis in along):
        raise Unsupported("it picks tokens")
    try:
        channels = moved(node, x.channels, operands)
    except (IndexError, ValueError) as error:
        raise Unsupported(f"its operands do not fit: {error}") from error
    if node.op == "Unsqueeze":
        for axis in sorted(axis % channels.ndim for axis in along):
            axes.insert(axis, ())
    elif node.op != "Slice":
        for axis in sorted((axis % len(x.axes) for axis in along), reverse=True):
            axes[axis : axis + 1] = [()] * (node.op == "Gather") * (channels.ndim - len(axes) + 1)
    return _with_channels(x, channels, tuple(axes))


def _pick(lowering: TokenLowering, x: Tokens, axis: int, position: Array | None) -> Tokens:
    """Go on with one token of each sequence."""
    axes = [*x.axes[:axis], *x.axes[axis + 1 :]]
    if position is None or position.ndim or axes[:1] != [lowering.token_axes[0]] or not x.is_whole:
        raise Unsupported("it picks tokens")
    lowering.picked.add(int(position))
    return x.replace(axes=((*axes[0], PICKED), *axes[1:]), channels=x.channels.squeeze(axis))


def _split(lowering: TokenLowering, node: Node) -> list[Tokens]:
    x, axis = lowering.tokens(node.inputs[0]), node.attributes.get("axis", 0)
    if token_factors([x.axes[axis]]):
        raise Unsupported("it splits the tokens")
    sizes = lowering.static(node, 1, "split")
    if sizes is None:
        sizes = np.full(len(node.outputs), -(-x.channels.shape[axis] // len(node.outputs)))
    return [
        _with_channels(x, part, x.axes)
        for part in np.split(x.channels, np.cumsum(sizes)[:-1], axis)
    ]


def _with_channels(x: Tokens, channels: Array, axes: Axes) -> Tokens:
    """Make a tensor of ``channels``. Those of ``axes`` that have tokens stay as they are."""
    if not channels.size:
        raise Unsupported("its result is empty")
    pairs = zip(axes, channels.shape, strict=True)
    own = tuple(axis if token_factors([axis]) else channel_axis(size) for axis, size in pairs)
    return x.replace(axes=own, channels=channels)


def _expand(lowering: TokenLowering, node: Node) -> Tokens:
    x, shape = lowering.tokens(node.inputs[0]), lowering.sizes.value(node.inputs[1])
    if shape is None or len(shape) != len(x.axes):
        raise Unsupported("its shape depends on the call")
    old = shape_of(x.axes)
    grown = [size if before == 1 else 1 for size, before in zip(shape.tolist(), old, strict=True)]
    if has_stand_in(np.array(grown)):
        raise Unsupported("it repeats values for other tokens")
    axes = broadcast([x.axes, tuple(map(channel_axis, grown))])
    return x.replace(axes=axes, channels=np.broadcast_to(x.channels, channel_shape(axes)))


def _concat(lowering: TokenLowering, node: Node) -> Tokens:
    """Read every part for all of the result's channels, and keep the one that each is from."""
    parts = [lowering.tokens(name).real() for name in node.inputs]
    axis, first = node.attributes["axis"] % len(parts[0].axes), parts[0]
    others = {(*part.axes[:axis], *part.axes[axis + 1 :]) for part in parts}
    if len(others) > 1 or any(token_factors([part.axes[axis]]) for part in parts):
        raise Unsupported("it joins tokens")
    channels = np.concatenate([part.channels for part in parts], axis)
    owners = np.concatenate(
        [np.full_like(p.channels, n) for n, p in enumerate(parts)], axis
    ).ravel()
    picks = (
        permuted(node, part.expression, channels.ravel() * (owners == number))
        for number, part in enumerate(parts)
    )
    result = next(picks)
    for number, pick in enumerate(picks, start=1):
        result = apply("where", owners == number, pick, result)
    joined = _with_channels(first, channels, first.axes)
    return Tokens.in_order(result, joined.axes, dtype=first.dtype, is_whole=first.is_whole)


RULES: dict[str, Rule] = {
    **dict.fromkeys((*OF_FLOATS, *OF_NUMBERS, "Clip"), arithmetic),
    **dict.fromkeys(_COMBINE, _reduce),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "Standardize"), _norm),
    **dict.fromkeys(("Gemm", "MatMul", "MatMulInteger"), linear),
    **dict.fromkeys(("Dropout", "Identity"), _identity),
    **dict.fromkeys(("Flatten", "Reshape"), _reshape),
    **dict.fromkeys(MOVES, _move),
    "Cast": _cast,
    "Concat": _concat,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "Expand": _expand,
    "QuantizeLinear": _quantize,
    "Split": _split,
    "Transpose": _transpose,
    "Where": where,
}
