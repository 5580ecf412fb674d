"""Arithmetic on bytes. Plain IR is ten times slower here, so each target has its own.

A *lane* is 32 bits of a vector. A dot product multiplies the four bytes of a lane by four weights,
so rows of bytes are first *interleaved*, and sums are *narrowed* to bytes again at the end:

    rows   a0 a1 a2 ...        lanes   [a0 b0 c0 d0] [a1 b1 c1 d1] [a2 b2 c2 d2] ...
           b0 b1 b2 ...
           c0 c1 c2 ...
           d0 d1 d2 ...
"""

from __future__ import annotations

from collections.abc import Sequence

from recipemgr.engine.kernels.code import I8, I16, I32, I64, Code, Type, Value, vector_of
from recipemgr.engine.kernels.targets import Target

_BLOCK = 16  # x86 interleaves and packs within blocks of this many bytes


def takes_signed_activations(target: Target) -> bool:
    """Tell whether the dot product takes signed activations. Weights are always signed."""
    return target.dot == "sdot"


def add_dot4(code: Code, sums: Value, activations: Value, weights: Value) -> Value:
    """Add to each lane of ``sums`` the products of the four bytes in that lane of the others."""
    activations, weights = activations.view(I8), weights.view(I8)
    if code.target.dot == "pairs":
        return sums + _dot4_by_pairs(code, activations, weights)
    name = {
        "vnni": f"llvm.x86.avx512.vpdpbusd.{8 * code.target.vector_bytes}",
        "sdot": "llvm.aarch64.neon.sdot.v4i32.v16i8",
    }[str(code.target.dot)]
    return code.intrinsic(name, code.integers, sums, activations, weights)


def _dot4_by_pairs(code: Code, activations: Value, weights: Value) -> Value:
    """Multiply through 16-bit sums of pairs. Packing sees to it that none saturates."""
    pairs = dot2_of_bytes(code, activations, weights)
    return _dot2(code, pairs, pairs.like(1))


def dot2_of_bytes(code: Code, unsigned: Value, signed: Value) -> Value:
    """Add the products of each two neighbouring bytes in 16 bits, with saturation, on x86."""
    name = _x86(code, "pmadd.ub.sw" if code.target.lanes == 8 else "pmaddubs.w")
    return code.intrinsic(name, vector_of(I16, 2 * code.target.lanes), unsigned, signed)


def add_dot2(code: Code, sums: Value, activations: Value, weights: Value) -> Value:
    """Add to each lane of ``sums`` the products of the two 16-bit integers in that lane, on x86."""
    activations, weights = activations.view(I16), weights.view(I16)
    if code.target.dot != "vnni":
        return sums + _dot2(code, activations, weights)
    name = f"llvm.x86.avx512.vpdpwssd.{8 * code.target.vector_bytes}"
    return code.intrinsic(name, code.integers, sums, activations, weights)


def _dot2(code: Code, left: Value, right: Value) -> Value:
    name = _x86(code, "pmadd.wd" if code.target.lanes == 8 else "pmaddw.d")
    return code.intrinsic(name, code.integers, left, right)


def prepare_for_interleave(row: Value) -> Value:
    """Reorder a vector of bytes so that ``interleave`` gives its columns in their own order."""
    blocks = row.lanes // _BLOCK
    picks = (quarter * blocks + block for block in range(blocks) for quarter in range(4))
    return row.view(I32).shuffle(picks).view(I8)


def interleave(rows: Sequence[Value]) -> list[Value]:
    """Turn four rows of bytes into four vectors in which a lane holds one column's bytes."""
    first, second = _zip(rows[0], rows[1], I8), _zip(rows[2], rows[3], I8)
    return [part for half in zip(first, second, strict=True) for part in _zip(*half, I16)]


def _zip(first: Value, second: Value, element: Type) -> list[Value]:
    """Take the elements of two vectors in turn: from each block's low half, then its high."""
    first, second = first.view(element), second.view(element)
    block = 8 * _BLOCK // element.width
    return [
        first.shuffle(
            (
                start + half + lane + source
                for start in range(0, first.lanes, block)
                for lane in range(block // 2)
                for source in (0, first.lanes)
            ),
            second,
        )
        for half in (0, block // 2)
    ]


def masked(vector: Value, mask: Value, padding: Value) -> Value:
    """Keep the bits of ``vector`` where ``mask`` has ones, and take the others from ``padding``."""
    return ((vector ^ padding) & mask) ^ padding


def extreme(operation: str, a: Value, b: Value, signed: bool) -> Value:
    """Take the ``min`` or the ``max`` of the integers in each lane."""
    name = f"llvm.{'s' if signed else 'u'}{operation}.v{a.lanes}i{a.element.width}"
    return a.code.intrinsic(name, a.type, a, b)


def _x86(code: Code, name: str) -> str:
    return f"llvm.x86.avx2.{name}" if code.target.lanes == 8 else f"llvm.x86.avx512.{name}.512"


def _add_saturating(a: Value, b: Value, signed: bool) -> Value:
    name = f"llvm.{'s' if signed else 'u'}add.sat.v{a.lanes}i{a.element.width}"
    return a.code.intrinsic(name, a.type, a, b)


def narrow(code: Code, vectors: Sequence[Value], signed: bool) -> Value:
    """Pack up to four vectors of integers into as many bytes, with saturation."""
    return saturated(code, vectors, signed).shuffle(range(code.target.lanes * len(vectors)))


def saturated(
    code: Code, vectors: Sequence[Value], signed: bool, zero: Value | None = None, spacing: int = 1
) -> Value:
    """Pack up to four vectors of integers, plus 16-bit ``zero``, into one full vector of bytes.

    With a ``spacing``, that many vectors at a time hold their columns in turn.
    """
    lanes = code.target.lanes
    a, b, c, d = (*vectors, *[vectors[-1]] * (4 - len(vectors)))
    halves = [_pack(code, *pair, I16, signed=True) for pair in ((a, b), (c, d))]
    if zero:
        halves = [_add_saturating(half, zero, signed=True) for half in halves]
    packed = _pack(code, halves[0], halves[1], I8, signed)
    run = 4 if code.target.is_x86 else lanes  # the lanes of a vector that stay together
    places = [
        (lane // run * 4 + vector) * run + lane % run
        for vector, lane in _columns(4, lanes, spacing)
    ]
    return packed.shuffle(places)


def _pack(code: Code, first: Value, second: Value, element: Type, signed: bool) -> Value:
    """Join two vectors in half the bits, with saturation. x86 does so block by block."""
    if code.target.is_x86:
        name = "packssdw" if element == I16 else "packsswb" if signed else "packuswb"
        return code.intrinsic(_x86(code, name), vector_of(element, 2 * first.lanes), first, second)
    low = -(2 ** (element.width - 1)) if signed else 0
    both = first.shuffle(range(2 * first.lanes), second)
    return both.at_least(low).at_most(low + 2**element.width - 1).to(element)


def _columns(vectors: int, lanes: int, spacing: int) -> list[tuple[int, int]]:
    """List the vector and the lane that hold each column."""
    return [
        (first + turn, lane)
        for first in range(0, vectors, spacing)
        for lane in range(lanes)
        for turn in range(spacing)
    ]


def in_column_order(vectors: Sequence[Value], spacing: int) -> list[Value]:
    """Reorder vectors of which ``spacing`` at a time, a power of 2, hold their columns in turn."""
    lanes = vectors[0].lanes
    picks = [vector * lanes + lane for vector, lane in _columns(2, lanes, 2)]
    for _ in range(spacing.bit_length() - 1):
        vectors = [
            vectors[first + number].shuffle(half, vectors[first + number + spacing // 2])
            for first in range(0, len(vectors), spacing)
            for number in range(spacing // 2)
            for half in (picks[:lanes], picks[lanes:])
        ]
    return list(vectors)


def transposed_blocks(rows: Sequence[Value]) -> list[Value]:
    """Transpose, within each block, four vectors of 32-bit integers or two of 64."""
    if len(rows) == 2:
        return _zip(rows[0], rows[1], I64)
    halves = zip(_zip(rows[0], rows[1], I32), _zip(rows[2], rows[3], I32), strict=True)
    return [part.view(I32) for half in halves for part in transposed_blocks(half)]


def transposed(square: Sequence[Value]) -> list[Value]:
    """Transpose as many vectors of 32-bit or 64-bit integers as they have lanes."""
    lanes, each = len(square), 8 * _BLOCK // square[0].element.width
    rows = [row for n in range(0, lanes, each) for row in transposed_blocks(square[n : n + each])]
    evens, odds = ([n for n in range(2 * lanes) if n // each % 2 == odd] for odd in (0, 1))
    for _ in range((lanes // each).bit_length() - 1):
        pairs = [(rows[n], rows[n + each]) for n in range(lanes) if n // each % 2 == 0]
        rows = [a.shuffle(picks, b) for picks in (evens, odds) for a, b in pairs]
    return rows


class ByteTable:
    """A table of 256 bytes, made of as many 32-bit ``entries`` plus a ``zero`` point."""

    def __init__(self, code: Code, entries: Value, zero: Value) -> None:
        self._code, self._address = code, code.local_bytes(256)
        for first in range(0, 256, code.target.lanes):
            words = code.load(code.integers, entries + 4 * first) + zero.splat()
            code.store(words.to(I8), self._address + first)

    def look_up(self, indices: Value) -> Value:
        """Give the entry for each byte of a vector."""
        code = self._code
        if "avx512vbmi" in code.target.features:
            a, b, c, d = (code.load(code.bytes, self._address + 64 * part) for part in range(4))
            name = "llvm.x86.avx512.vpermi2var.qi.512"
            low, high = (
                code.intrinsic(name, code.bytes, p, indices, q) for p, q in ((a, b), (c, d))
            )
            return (indices < 0).select(high, low)
        if not code.target.is_x86:
            offsets = (indices.lane(lane).to(I64, signed=False) for lane in range(indices.lanes))
            return code.vector([code.load(I8, self._address + offset) for offset in offsets])
        # A shuffle reads 16 entries, and gives 0 where the top bit of an index is set.
        found = indices.like(0)
        for first in range(0, 256, _BLOCK):
            part = code.load(vector_of(I8, _BLOCK), self._address + first)
            part = part.shuffle(lane % _BLOCK for lane in range(indices.lanes))
            own = _add_saturating(indices ^ first, indices.like(0x70), signed=False)
            found ^= code.intrinsic(_x86(code, "pshuf.b"), code.bytes, part, own)
        return found
