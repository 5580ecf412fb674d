"""Which tokens of a call have to be computed, and the tables that pack them into vectors.

A token is computed if an output depends on it: if a reader takes its result, or if some query may
attend to it. A key that the bias of every attention hides from every query is padding.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from recipemgr.engine.kernels.views import Array, ceil_div
from recipemgr.engine.tokens.axes import concrete, shape_of
from recipemgr.engine.tokens.kernels.frame import SEQUENCE_FIELDS
from recipemgr.engine.tokens.readers import Reader
from recipemgr.engine.tokens.values import Bias, BiasTerm

# A bias below the first hides a key, provided that the query has another key above the second.
_HIDDEN, _VISIBLE = -9000, -1000


def bias_array(bias: Bias, values: Mapping[str, Array], actual: Sequence[int]) -> Array | None:
    """Add up a bias, with axes for sequences, heads, queries and keys. Any may have length 1."""
    terms = [_term_array(term, values[term.name], actual) for term in bias.terms]
    with np.errstate(over="ignore"):  # two masks may make minus infinity
        return functools.reduce(np.add, terms) if terms else None


def _term_array(term: BiasTerm, value: Array, actual: Sequence[int]) -> Array:
    if term.fill:
        value = np.where(value, np.float32(term.fill[0]), np.float32(term.fill[1]))
    shape = [concrete(size, actual) for size in shape_of(term.axes)]
    factors = [factor for axis in term.axes[:-2] for factor in axis]
    order = sorted(range(len(factors)), key=lambda at: factors[at].kind == "channel")
    sizes = [concrete(factor.size, actual) for factor in factors]
    whole = np.broadcast_to(value, shape).reshape(*sizes, *shape[-2:])
    whole = whole.transpose(*order, -2, -1).reshape(actual[0], -1, actual[1], actual[1])
    return whole[tuple(slice(None if stride else 1) for stride in whole.strides)]


def visible_keys(biases: Mapping[Bias, Array | None], actual: Sequence[int]) -> Array:
    """Mark, in each sequence, the run of keys outside which every attention hides all."""
    visible, everything = np.zeros(actual, bool), np.ones(actual, bool)
    for bias, array in biases.items() or [(Bias((), False), None)]:
        if array is None or not bias.can_mask:
            return everything
        visible |= ~(array.max(axis=(1, 2)) < _HIDDEN)
        if not visible.all() and not (array.min(axis=(1, 2)) > _VISIBLE).any(axis=1).all():
            # A query that sees no key at all attends to all of them alike.
            visible |= ~(array.max(axis=3) > _VISIBLE).all(axis=(1, 2))[:, None]
    if visible.all():
        return everything
    up_to_last = np.logical_or.accumulate(visible[:, ::-1], axis=1)[:, ::-1]
    run: Array = np.logical_or.accumulate(visible, axis=1) & up_to_last
    return run


def kernel_bias(array: Array | None, keys: Array) -> Array | None:
    """Give a bias as the kernel reads it, or None if it is zero for every key that is left."""
    if array is None or not (array.any(axis=(1, 2)) & keys).any():
        return None
    return np.array(
        np.broadcast_to(array, (*array.shape[:3], keys.shape[1])), np.float32, order="C"
    )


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

    @property
    def fields(self) -> list[int]:
        return [self.vectors, self.tokens.ctypes.data, self.sequences.ctypes.data]


def token_set(chosen: Array, computed: Array, keys: Array, lanes: int) -> TokenSet:
    """Pack the ``chosen`` tokens, which are among those ``computed``. All three are masks."""
    batch, length = chosen.shape
    places = np.flatnonzero(chosen)
    vectors, origins = ceil_div(len(places), lanes), computed.cumsum() - 1
    # The last token fills its vector, so that no lane holds garbage.
    places = places.take(np.arange(vectors * lanes), mode="clip")
    tokens = np.array([*np.divmod(places, length), origins[places]], np.int32)

    sequences = np.empty((batch, SEQUENCE_FIELDS), np.int64)
    edges, first_keys = tokens[0].searchsorted(np.arange(batch + 1)), keys.argmax(axis=1)
    sequences[:, 0], sequences[:, 1] = edges[:-1], edges[1:]
    sequences[:, 2] = origins[first_keys + np.arange(0, batch * length, length)]
    sequences[:, 3], sequences[:, 4] = keys.sum(axis=1), first_keys
    return TokenSet(vectors, tokens, sequences)
