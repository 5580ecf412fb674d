"""Which tokens of a call have to be computed, and the tables that pack them into vectors.

A token is computed if an output depends on it: if a reader takes its result, or if some query may
attend to it. A key that the bias of every attention hides from every query is padding.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from recipemgr.engine.kernels.views import Array, ceil_div
from recipemgr.engine.tokens.axes import concrete, shape_of
from recipemgr.engine.tokens.kernels.frame import SEQUENCE_FIELDS
from recipemgr.engine.tokens.readers import Reader
from recipemgr.engine.tokens.values import Bias, BiasTerm

# A bias below the first hides a key, provided that the query has another key above the second.
_HIDDEN, _VISIBLE = -9000, -1000


class Addend(NamedTuple):
    """A term of a bias, with axes for sequences, heads, queries and keys. Any may have length 1.

    Attributes:
        low: The least that it adds to each key of each sequence, and ``high`` the most.
        replaces: Whether, where it is not zero, it takes the place of the terms before it.
    """

    array: Array
    low: Array
    high: Array
    replaces: bool


def addend_of(term: BiasTerm, value: Array, actual: Sequence[int]) -> Addend:
    """Bring a term into the form that the kernel reads, in memory of its own."""
    if term.fill:
        value = np.where(value, np.float32(term.fill[0]), np.float32(term.fill[1]))
    shape = [concrete(size, actual) for size in shape_of(term.axes)]
    factors = [factor for axis in term.axes[:-2] for factor in axis]
    order = sorted(range(len(factors)), key=lambda at: factors[at].kind == "channel")
    sizes = [concrete(factor.size, actual) for factor in factors]
    whole = np.broadcast_to(value, shape).reshape(*sizes, *shape[-2:])
    whole = whole.transpose(*order, -2, -1).reshape(actual[0], -1, actual[1], actual[1])
    own = whole[tuple(slice(None if stride else 1) for stride in whole.strides[:3])]
    low, high = own.min(axis=(1, 2)), own.max(axis=(1, 2))
    is_by_key = np.array_equal(low, high)  # as a padding mask is, however far it was expanded
    array = np.array(low[:, None, None] if is_by_key else own, np.float32, order="C")
    return Addend(array, low, high, term.fill is not None)


def _total(arrays: Iterable[Array]) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):  # two masks may make minus infinity
        return functools.reduce(np.add, arrays)


def _combined(addends: Sequence[Addend]) -> Array:
    total = addends[0].array
    for array, _, _, replaces in addends[1:]:
        total = np.where(array, array, total) if replaces else _total([total, array])
    return total


def visible_keys(biases: Mapping[Bias, Sequence[Addend]], actual: Sequence[int]) -> Array:
    """Mark, in each sequence, the run of keys outside which every attention hides all."""
    visible, everything = np.zeros(actual, bool), np.ones(actual, bool)
    if not biases or not all(bias.can_mask for bias in biases):
        return everything
    for addends in biases.values():
        _, lows, highs, _ = zip(*addends, strict=True)
        visible |= ~(_total(highs) < _HIDDEN)
        if visible.all():
            return everything
        if not (_total(lows) > _VISIBLE).any(axis=1).all():
            # A query that sees no key at all attends to all of them alike.
            visible |= ~(_combined(addends).max(axis=3) > _VISIBLE).all(axis=(1, 2))[:, None]
    up_to_last = np.logical_or.accumulate(visible[:, ::-1], axis=1)[:, ::-1]
    run: Array = np.logical_or.accumulate(visible, axis=1) & up_to_last
    return run


def kernel_bias(addends: Sequence[Addend], keys: Array) -> Array | None:
    """Combine the terms that are not zero for every key that is left, if there are any."""
    used = [each for each in addends if (np.logical_or(each.low, each.high) & keys).any()]
    return np.ascontiguousarray(_combined(used)) if used else None


def read_tokens(reader: Reader, values: Mapping[str, Array], actual: Sequence[int]) -> Array:
    read = np.zeros(actual, bool)
    read[:, reader.positions] = True
    if not read.any():
        raise ValueError("it reads a position that the sequences lack")
    if reader.mask:
        read &= (np.atleast_1d(values[reader.mask]).astype(bool) == reader.when).any(axis=-1)
    return read


class TokenSet(NamedTuple):
    """Some tokens, packed into ``vectors``, with the two tables that ``kernels.frame`` defines."""

    vectors: int
    tokens: Array
    sequences: Array
    pairs: int

    @property
    def fields(self) -> list[int]:
        return [self.vectors, self.tokens.ctypes.data, self.sequences.ctypes.data, self.pairs]


def token_set(chosen: Array, computed: Array, keys: Array, lanes: int) -> TokenSet:
    """Pack the ``chosen`` tokens, which are among those ``computed``. All three are masks."""
    batch, length = chosen.shape
    places = np.flatnonzero(chosen)
    vectors, origins = ceil_div(len(places), lanes), computed.cumsum() - 1
    pairs = ceil_div(len(places), 2)
    # The last token fills its vector, so that no lane holds garbage.
    places = places.take(np.arange(vectors * lanes), mode="clip")
    tokens = np.array([*np.divmod(places, length), origins[places]], np.int32)

    sequences = np.empty((batch, SEQUENCE_FIELDS), np.int64)
    edges, first_keys = tokens[0].searchsorted(np.arange(batch + 1)), keys.argmax(axis=1)
    sequences[:, 0], sequences[:, 1] = edges[:-1], edges[1:]
    sequences[:, 2] = origins[first_keys + np.arange(0, batch * length, length)]
    sequences[:, 3], sequences[:, 4] = keys.sum(axis=1), first_keys
    return TokenSet(vectors, tokens, sequences, pairs)
