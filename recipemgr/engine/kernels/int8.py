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

from recipemgr.engine.kernels.code import I8, I16, I32, Code, Type, Value, vector_of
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
    multiply, add = {
        8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
        16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
    }[code.target.lanes]
    pairs = code.intrinsic(multiply, vector_of(I16, 2 * code.target.lanes), activations, weights)
    return code.intrinsic(add, code.integers, pairs, pairs.like(1))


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


def narrow(code: Code, vectors: Sequence[Value], signed: bool) -> Value:
    """Pack up to four vectors of integers, which each fit a byte, into one vector of bytes."""
    lanes = code.target.lanes
    if len(vectors) == 1:
        return vectors[0].to(I8)
    a, b, c, d = (*vectors, *[vectors[-1]] * (4 - len(vectors)))
    if code.target.is_x86:
        name = "llvm.x86.avx2.{}" if lanes == 8 else "llvm.x86.avx512.{}.512"
        words = vector_of(I16, 2 * lanes)
        halves = [code.intrinsic(name.format("packssdw"), words, *p) for p in ((a, b), (c, d))]
        last = name.format("packsswb" if signed else "packuswb")
        mixed = code.intrinsic(last, code.bytes, *halves).view(I32)
        in_order = (4 * block + vector for vector in range(4) for block in range(lanes // 4))
        packed = mixed.shuffle(in_order).view(I8)
    else:
        both = range(2 * lanes)
        packed = a.shuffle(both, b).shuffle(range(4 * lanes), c.shuffle(both, d)).to(I8)
    return packed.shuffle(range(lanes * len(vectors)))
