"""Where the tokens and the channels lie in a tensor whose batch size and length are not known.

An axis is a product of *factors*. The queries of some exporters have the shape ``[batch * heads,
length, depth]``: three axes and four factors, of which the heads and the depth are channels.

A size that only a call fixes has a *stand-in*, a large prime. Products of sizes are then plain
integers, and ``concrete`` reads from one what it is a product of.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.kernels.views import Array, Shape

STAND_INS = (1_000_003, 1_000_033)  # for the batch size, and for the length


class Factor(NamedTuple):
    kind: Literal["sequence", "position", "channel"]
    size: int


PICKED = Factor("position", 1)
"""What is left of the positions once one token of each sequence is picked, as a classifier does."""

Axis = tuple[Factor, ...]
Axes = tuple[Axis, ...]


def channel_axis(size: int) -> Axis:
    return (Factor("channel", size),) if size != 1 else ()


def shape_of(axes: Axes) -> Shape:
    return tuple(math.prod(factor.size for factor in axis) for axis in axes)


def channel_shape(axes: Axes) -> Shape:
    """Give the shape of one token's part of the tensor."""
    return tuple(math.prod(f.size for f in axis if f.kind == "channel") for axis in axes)


def token_factors(axes: Iterable[Axis]) -> list[Factor]:
    return [factor for axis in axes for factor in axis if factor.kind != "channel"]


def has_stand_in(sizes: Array) -> bool:
    is_integer = sizes.dtype == np.int64
    return is_integer and any(((sizes % each == 0) & (sizes != 0)).any() for each in STAND_INS)


def concrete(size: int, actual: Sequence[int]) -> int:
    """Put a call's batch size and length in the place of their stand-ins."""
    factor = 1
    for stand_in, number in zip(STAND_INS, actual, strict=True):
        while size and size % stand_in == 0:
            size, factor = size // stand_in, factor * number
    return size * factor


def regrouped(axes: Axes, shape: Sequence[int]) -> Axes | None:
    """Give the axes after a reshape, or None if that would split the tokens or does not fit."""
    left: list[Factor] = []
    for kind, run in itertools.groupby(itertools.chain(*axes), lambda factor: factor.kind):
        factors = list(run)
        left += channel_axis(math.prod(f.size for f in factors)) if kind == "channel" else factors
    result = []
    for size in shape:
        axis: list[Factor] = []
        while size != 1:
            if not left or size < 1:
                return None
            factor = left.pop(0)
            taken = math.gcd(size, factor.size) if factor.kind == "channel" else factor.size
            if size % taken or (taken < factor.size and size != taken):
                return None
            left[:0] = channel_axis(factor.size // taken)
            axis.append(factor._replace(size=taken))
            size //= taken
        if left[:1] == [PICKED]:
            axis.append(left.pop(0))
        result.append(tuple(axis))
    return None if left else tuple(result)


def broadcast(operands: Iterable[Axes]) -> Axes:
    result = []
    for group in itertools.zip_longest(*map(reversed, operands), fillvalue=()):
        if len(found := set(group) - {()}) > 1:
            raise Unsupported("its operands have their tokens along different axes")
        result.append(found.pop() if found else ())
    return tuple(reversed(result))


def by_token(array: Array, axes: Axes, actual: tuple[int, int]) -> Array:
    """View an array that broadcasts to ``axes`` as ``[batch, length, channels]``, or copy it so."""
    shape, sizes, order = _in_a_call(axes, actual)
    array = array if array.shape == shape else np.broadcast_to(array, shape)
    return (array.reshape(sizes).transpose(order) if order else array).reshape(*actual, -1)


def from_tokens(array: Array, axes: Axes, actual: tuple[int, int]) -> Array:
    """Undo ``by_token``."""
    shape, sizes, order = _in_a_call(axes, actual)
    if order:
        array = array.reshape([sizes[at] for at in order]).transpose(np.argsort(order)).copy()
    return array.reshape(shape)


@functools.lru_cache(maxsize=2048)
def _in_a_call(axes: Axes, actual: tuple[int, int]) -> tuple[Shape, Shape, Shape | None]:
    """Give the shape, the factors' sizes, and any other order that puts the tokens first."""
    factors = list(itertools.chain(*axes))
    ranks = [("sequence", "position", "channel").index(factor.kind) for factor in factors]
    order = tuple(sorted(range(len(factors)), key=ranks.__getitem__))
    return (
        tuple(concrete(size, actual) for size in shape_of(axes)),
        tuple(concrete(factor.size, actual) for factor in factors),
        None if ranks == sorted(ranks) else order,
    )
