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

import numpy as np

from recipemgr.engine.kernels.code import I8, I32, Code, vector_of
from recipemgr.engine.kernels.formulas import Work
from recipemgr.engine.kernels.jit import Argument, KernelCall
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Array, View, constant

MOST_STRIDE = 4
REPEATS = (1, 2, 4, 8)


def resample_work(
    images: View,
    outputs: Sequence[View],
    rows: tuple[Array, Array],
    width: int,
    spacing: tuple[int, int, Sequence[int]],
    threads: int,
    target: Target,
) -> Work:
    """Copy rows of each channel of ``images`` to ``width`` pixels of each of ``outputs``.

    ``rows`` has the offset of each row within a channel of the images, and of an output.
    ``spacing`` is the stride, the repeat, and for each output the pixel that it begins at.
    """
    size, (stride, repeat, phases) = images.dtype.itemsize, spacing
    count = min(target.vector_bytes // size, max(16 // size, 1 << (width - 1).bit_length()))
    kernel = ResampleKernel(size, max(count, repeat), stride, repeat, tuple(phases))
    table = np.stack(rows, axis=1).astype(np.int32)
    shared: list[Argument] = [images, images.strides[1], outputs[0].strides[1], width * size]
    shared += [constant(table), table.nbytes, *outputs]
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

    def write(self, code: Code) -> None:
        first_channel, end_channel, images, source_stride, output_stride = code.arguments(5)
        row_bytes, table, table_size = code.arguments(3)
        outputs = code.arguments(len(self.phases))
        read = vector_of(I8 if self.size == 1 else I32, self.count * self.stride // self.repeat)
        for channel in code.range(first_channel, end_channel):
            source = code.in_register(images + channel * source_stride)
            starts = [code.in_register(output + channel * output_stride) for output in outputs]
            for row in code.range(table, table + table_size, 8):
                first, place = (code.load_offset(I32, row + offset) for offset in (0, 4))
                for done in code.range(0, row_bytes, self.count * self.size, is_never_empty=True):
                    offset = (done * self.stride) >> (self.repeat.bit_length() - 1)
                    pixels = code.load(read, source + first + offset)
                    for start, phase in zip(starts, self.phases, strict=True):
                        picks = (n * self.stride // self.repeat + phase for n in range(self.count))
                        code.store(pixels.shuffle(picks), start + place + done)
