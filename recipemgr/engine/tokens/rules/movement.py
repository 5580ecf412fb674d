"""Operators that only move elements. They change how a tensor is read, and cost nothing."""

from __future__ import annotations

import math

import numpy as np

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.kernels.formulas import apply
from recipemgr.engine.kernels.views import Array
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
from recipemgr.engine.tokens.context import Rule, TokenLowering, permuted
from recipemgr.engine.tokens.sizes import MOVES, moved
from recipemgr.engine.tokens.values import Tokens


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
    is_kept = all(1 in pair or pair[0] == pair[1] for pair in zip(shape.tolist(), old, strict=True))
    if has_stand_in(np.array(grown)) or not is_kept:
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
    **dict.fromkeys(("Flatten", "Reshape"), _reshape),
    **dict.fromkeys(MOVES, _move),
    "Concat": _concat,
    "Expand": _expand,
    "Split": _split,
    "Transpose": _transpose,
}
