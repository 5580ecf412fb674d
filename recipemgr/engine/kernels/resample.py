"""Copying rows of pixels while their spacing changes, with one shuffle for each vector.

    row        a b c d e f g h
    stride 2   a c e g   and   b d f h       the phases that a strided convolution reads
    repeat 2   a a b b c c d d ...           nearest-neighbour upsampling

Whole vectors are stored, so each row spills into the next, which is copied after it.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from recipemgr.engine.kernels.code import I8, I32, Code, Value, vector_of
from recipemgr.engine.kernels.formulas import Work
from recipemgr.engine.kernels.jit import Argument, KernelCall
from recipemgr.engine.kernels.sizes import is_symbolic
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import View

MOST_STRIDE = 4
REPEATS = (1, 2, 4, 8)


class Rows(NamedTuple):
    """A loop over ``count`` rows, with the bytes between them in the images and in an output."""

    count: int  # type: ignore[assignment]
    source: int
    output: int


def resample_work(
    images: View,
    outputs: Sequence[View],
    loops: Sequence[Rows],
    width: int,
    spacing: tuple[int, int, Sequence[int]],
    threads: int,
    target: Target,
) -> Work:
    """Copy rows of each channel of ``images`` to ``width`` pixels of each of ``outputs``.

    ``spacing`` is the stride, the repeat, and for each output the pixel that it begins at.
    """
    size, (stride, repeat, phases) = images.dtype.itemsize, spacing
    count = target.vector_bytes // size
    if not is_symbolic(width):
        count = min(count, max(16 // size, 1 << (width - 1).bit_length()))
    loops = [loop for loop in loops if loop.count != 1]
    kernel = ResampleKernel(size, max(count, repeat), stride, repeat, tuple(phases), len(loops))
    shared: list[Argument] = [images, images.strides[1], outputs[0].strides[1], width * size]
    shared += [*itertools.chain(*loops), *outputs]
    edges = [images.shape[1] * part // threads for part in range(threads + 1)]
    return [[KernelCall(kernel, [*own, *shared])] for own in itertools.pairwise(edges)]


@dataclass(frozen=True)
class ResampleKernel:
    """The kernel that stores ``count`` pixels of ``size`` bytes at a time, for each phase."""

    family = "resample"

    size: int
    count: int
    stride: int
    repeat: int
    phases: tuple[int, ...]
    loops: int

    def write(self, code: Code) -> None:
        first_channel, end_channel, images, source_stride, output_stride, size = code.arguments(6)
        loops = [code.arguments(3) for _ in range(self.loops)]
        outputs = code.arguments(len(self.phases))
        read = vector_of(I8 if self.size == 1 else I32, self.count * self.stride // self.repeat)

        def copy(source: Value, place: Value, depth: int) -> None:
            if depth < self.loops:
                count, source_step, output_step = loops[depth]
                for row in code.range(0, count):
                    copy(source + row * source_step, place + row * output_step, depth + 1)
                return
            for done in code.range(0, size, self.count * self.size, is_never_empty=True):
                offset = (done * self.stride) >> (self.repeat.bit_length() - 1)
                pixels = code.load(read, source + offset)
                for output, phase in zip(outputs, self.phases, strict=True):
                    picks = (n * self.stride // self.repeat + phase for n in range(self.count))
                    code.store(pixels.shuffle(picks), output + place + done)

        for channel in code.range(first_channel, end_channel):
            copy(images + channel * source_stride, channel * output_stride, 0)
