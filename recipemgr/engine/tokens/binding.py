"""Binding a token plan to a call: running the prelude, checking it, and packing the tokens."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from recipemgr.engine.kernels.views import Array
from recipemgr.engine.runtime.programs import ShapeMismatch
from recipemgr.engine.tokens import packing
from recipemgr.engine.tokens.axes import STAND_INS, by_token, concrete, shape_of
from recipemgr.engine.tokens.kernels.frame import ALL_TOKENS, ARRAY_FIELDS, CAPACITY, FIRST_ARRAY
from recipemgr.engine.tokens.lowering import Body
from recipemgr.engine.tokens.outside import Outsides
from recipemgr.engine.tokens.readers import Reader
from recipemgr.engine.tokens.sizes import is_repeatable
from recipemgr.engine.tokens.values import Bias, BiasTerm, Import

# Calls of one length share their position biases, and often their masks and tables too.
_FIXED_BYTES, _BINDINGS_BYTES, _LARGEST_KEY = 2**25, 2**22, 2**14
_Item = TypeVar("_Item")


class _Kept(Generic[_Item]):
    """A cache that starts anew whenever its arrays take more than so many bytes."""

    def __init__(self, limit: int) -> None:
        self._limit, self._size = limit, 0
        self._items: dict[Hashable, _Item] = {}

    def get(self, key: Hashable) -> _Item | None:
        return self._items.get(key)

    def keep(self, key: Hashable, item: _Item, arrays: Sequence[Array]) -> None:
        size = sum(array.nbytes for array in arrays) + _LARGEST_KEY // 2
        if size <= self._limit:
            if self._size + size > self._limit:
                self._items, self._size = {}, 0
            self._items[key] = item
            self._size += size


class Binding(NamedTuple):
    """All that a call needs besides its inputs and outputs.

    Attributes:
        actual: The batch size and the length.
        header: The header, less the arrays that are new in each call.
        values: What the postlude and any islands read of the prelude and the body's shapes.
        longest: The most keys that a sequence has.
        is_complete: Whether the kernels write every token of the exports.
        memory: The arrays that the header points into, held here to keep them alive.
    """

    actual: tuple[int, int]
    header: Array
    values: dict[str, Array]
    vectors: int
    longest: int
    is_complete: bool
    memory: list[Array]


class Binder:
    """Makes the bindings of one plan, and keeps small ones for calls that would give the same.

    Args:
        selects: Whether the plan's last phase takes only the tokens that are read.
        skip_padding: Whether the caller reads no output at a position that is masked as a key.
    """

    def __init__(self, body: Body, outsides: Outsides, selects: bool, skip_padding: bool) -> None:
        self._body, self._outsides = body, outsides
        self._selects, self._skip_padding = selects, skip_padding
        arrays = body.lowering.arrays.items()
        imports = [(number, array) for array, number in arrays if isinstance(array, Import)]
        self.entries = {a.name: (number, a) for number, a in imports if a.name in body.islands}
        self._direct = [(number, a) for number, a in imports if a.name in outsides.fed]
        self._imports = [
            pair for pair in imports if pair not in [*self._direct, *self.entries.values()]
        ]
        self._biases = {array: number for array, number in arrays if isinstance(array, Bias)}
        self._readers = [reader for export in body.exports.values() for reader in export.readers]
        by_value = set(outsides.read).union(*(each.read_by_value for each in outsides.preludes))
        self._read_by_value = [name for name in outsides.fed if name in by_value]
        self._is_repeatable = all(map(is_repeatable, outsides.before))
        self._terms = {term for bias in self._biases for term in bias.terms}
        self._has_masks = any(reader and reader.mask for reader in self._readers) or any(
            term.name in outsides.read for term in self._terms
        )
        self._bindings = _Kept[Binding](_BINDINGS_BYTES)
        self._layouts = _Kept[Binding](_BINDINGS_BYTES)
        self._fixed = _Kept[tuple[dict[str, Array], dict[BiasTerm, packing.Addend]]](_FIXED_BYTES)

    @property
    def skips_padding(self) -> bool:
        """Tell whether tokens that a mask hides cost nothing."""
        if self._body.islands or (self._body.lowering.mixes_tokens and not self._skip_padding):
            return False
        return all(bias.can_mask for bias in self._biases) and all(
            reader != Reader() if reader else self._skip_padding for reader in self._readers
        )

    def bind(self, feeds: Mapping[str, Array]) -> Binding:
        """Give a call's binding, with a header of its own.

        Raises:
            ShapeMismatch: If the call does not fit what the plan has assumed.
        """
        key, read = None, [feeds[name] for name in self._read_by_value]
        if self._is_repeatable and sum(array.nbytes for array in read) < _LARGEST_KEY:
            key = (*[array.shape for array in feeds.values()], *[a.tobytes() for a in read])
        try:
            binding = self._bindings.get(key) or self._new_binding(feeds, key)
        except ValueError as error:  # numpy's word for shapes that do not fit together
            raise ShapeMismatch(str(error)) from error
        binding = binding._replace(header=binding.header.copy(), memory=[*binding.memory])
        for number, array in self._direct:
            set_import(binding, number, array, feeds[array.name])
        return binding

    def _new_binding(self, feeds: Mapping[str, Array], key: Hashable) -> Binding:
        values, lowering = dict(feeds), self._body.lowering
        for prelude in self._outsides.preludes:
            prelude.run(self._with_shapes(values, prelude.inputs))
        actual = self._actual(values)
        fixed, addends = self._by_shapes(feeds, values, actual)
        values |= fixed
        for (name, at, length), size in lowering.sizes.guesses.items():
            if values[name].shape != (length,) or values[name][at] != concrete(size, actual):
                raise ShapeMismatch(f"{name!r} is not the size that the engine took it for")

        # With no mask, as for images, calls of one shape have the same tokens.
        shapes = actual, *[array.shape for array in feeds.values()]
        if (layout := self._layouts.get(shapes)) is None:
            layout = self._layout(values, addends, actual)
            if not self._has_masks:
                self._layouts.keep(shapes, layout, [layout.header, *layout.memory])
        self._with_shapes(values, self._outsides.passed_on)
        passed_on = {name: values[name] for name in self._outsides.passed_on}
        memory = [*layout.memory, *passed_on.values()]
        binding = layout._replace(header=layout.header.copy(), values=passed_on, memory=memory)
        for number, array in self._imports:
            set_import(binding, number, array, values[array.name])
        if key is not None:
            self._bindings.keep(key, binding, [binding.header, *binding.memory])
        return binding

    def _layout(
        self,
        values: Mapping[str, Array],
        addends: dict[BiasTerm, packing.Addend],
        actual: tuple[int, int],
    ) -> Binding:
        """Pack the tokens, and give a binding that has their tables and the biases."""
        lowering = self._body.lowering
        own = {
            t: packing.addend_of(t, values[t.name], actual) for t in self._terms - addends.keys()
        }
        biases = {bias: [(addends | own)[term] for term in bias.terms] for bias in self._biases}
        keys = packing.visible_keys(biases, actual)
        read = self._read_tokens(values, keys)
        computed = keys | read
        if lowering.mixes_tokens and not self._skip_padding:
            computed[:] = True
        sets = [packing.token_set(computed, computed, keys, lowering.target.lanes)] * 2
        if self._selects:
            sets[1] = packing.token_set(read, computed, keys, lowering.target.lanes)

        header = np.zeros(FIRST_ARRAY + ARRAY_FIELDS * len(lowering.arrays), np.int64)
        # With an odd number of vectors, rows do not compete for the same sets of the cache.
        header[CAPACITY] = sets[0].vectors | 1
        header[ALL_TOKENS:FIRST_ARRAY] = [*sets[0].fields, *sets[1].fields]
        memory = [table for tokens in sets for table in tokens[1:3]]
        longest, is_complete = int(keys.sum(axis=1).max()), computed.all() and not self._selects
        binding = Binding(actual, header, {}, sets[0].vectors, longest, bool(is_complete), memory)
        for bias, number in self._biases.items():
            if (total := packing.kernel_bias(biases[bias], keys)) is not None:
                sizes = zip(total.strides, total.shape, strict=True)
                by_sequence, by_head, by_query, _ = (stride * (size > 1) for stride, size in sizes)
                set_array(binding, number, total, (by_sequence, by_query, by_head))
        return binding

    def _by_shapes(
        self, feeds: Mapping[str, Array], values: dict[str, Array], actual: tuple[int, int]
    ) -> tuple[dict[str, Array], dict[BiasTerm, packing.Addend]]:
        """Give the values, and the terms of biases, that only the call's shapes decide."""
        part = self._outsides.by_shapes
        if found := self._fixed.get(key := (actual, *[array.shape for array in feeds.values()])):
            return found
        given = self._with_shapes(dict(values), part.inputs)
        part.run(given)
        terms = (term for term in self._terms if term.name in part.wanted)
        addends = {term: packing.addend_of(term, given[term.name], actual) for term in terms}
        fixed = {
            name: given[name] for name in part.wanted if name not in self._outsides.only_biases
        }
        arrays = [*fixed.values(), *(array for addend in addends.values() for array in addend[:3])]
        self._fixed.keep(key, (fixed, addends), arrays)
        return fixed, addends

    def _actual(self, values: Mapping[str, Array]) -> tuple[int, int]:
        """Read the batch size and the length off the anchor."""
        body = self._body
        shape, known = values[body.anchor].shape, shape_of(body.lowering.token_axes)
        tensor = body.lowering.values.get(body.anchor)
        if (
            len(shape) < 2
            or shape[2:] != (tensor.channels.shape[2:] if tensor else ())
            or 0 in shape
        ):
            raise ShapeMismatch(f"{body.anchor!r} has the shape {shape}, and is no batch of tokens")
        batch, length = (shape[axis] for axis in body.anchor_axes)
        if known[0] not in (batch, STAND_INS[0]) or known[1] not in (length, STAND_INS[1]):
            raise ShapeMismatch(f"{body.anchor!r} has another shape than ONNX's rules give")
        return batch, length

    def _with_shapes(self, values: dict[str, Array], names: Sequence[str]) -> dict[str, Array]:
        """Add to ``values`` those of ``names`` that are shapes of the body's tensors."""
        shapes = self._body.lowering.sizes.of_shapes
        if wanted := [name for name in names if name in shapes]:
            actual = self._actual(values)
            for name in wanted:
                sizes = [concrete(size, actual) for size in shapes[name].tolist()]
                values[name] = np.array(sizes, np.int64)
        return values

    def _read_tokens(self, values: Mapping[str, Array], keys: Array) -> Array:
        by_caller = keys if self._skip_padding else np.ones_like(keys)
        masks = (
            packing.read_tokens(r, values, keys.shape) if r else by_caller for r in self._readers
        )
        return functools.reduce(np.logical_or, masks)


def set_import(binding: Binding, number: int, array: Import, value: Array) -> None:
    """Enter a value from outside the body in the header, if it fits."""
    if value.dtype != array.dtype and (value.dtype, array.dtype) != (
        np.dtype(np.int32),
        np.dtype(np.int64),
    ):
        raise ShapeMismatch(f"{array.name!r} is {value.dtype}, and not {array.dtype}")
    try:
        rows = by_token(np.asarray(value, array.dtype), array.axes, binding.actual)
    except ValueError as error:
        raise ShapeMismatch(f"{array.name!r} does not broadcast to the tokens") from error
    if array.is_entry and (value.ndim, value.size) != (3, rows.size):
        raise ShapeMismatch(f"{array.name!r} does not have the tokens of the first block")
    if rows.shape[2] > 1 and rows.strides[2] != rows.itemsize:
        rows = np.ascontiguousarray(rows)
    set_array(binding, number, rows, (*rows.strides[:2], 0))


def set_array(binding: Binding, number: int, array: Array, strides: Sequence[int]) -> None:
    """Enter an array in the header, with its strides by sequence, position and head."""
    start = FIRST_ARRAY + ARRAY_FIELDS * number
    binding.header[start : start + ARRAY_FIELDS] = array.ctypes.data, *strides
    binding.memory.append(array)
