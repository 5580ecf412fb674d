"""A dense 3x3 convolution of bytes by Winograd's F(4x4, 3x3), with exact sums.

A *patch* is 4x4 outputs, and the 6x6 inputs that they read. Transformed, it takes 36 products of 16
bits where the plain form takes 144 of 8 bits, which is half the instructions, or a quarter without
VNNI (Lavin and Gray, arXiv:1509.09308). A lane holds a patch, and a *run* is up to a vector of
patches side by side.

    for each group of runs:                       # which fill a few vectors
        for each pair of input channels, and each run: panel[36 places] = transformed inputs
        for each strip of output channels:
            for each place: sums[place] = transformed weights[place] * panel[place]
            for each channel, and each run: transform the 36 sums to 4 rows, and finish those

The transforms are scaled to integers, and so give 576 times each sum. That overflows, but all of
it is arithmetic modulo 2^32. So the lowest 26 bits of the sum can be recovered, and ``is_exact``
tells whether those are all.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from recipemgr.engine.kernels import int8
from recipemgr.engine.kernels.code import I8, I16, I32, Code, Value, Variable
from recipemgr.engine.kernels.epilogue import Epilogue, Finisher
from recipemgr.engine.kernels.formulas import Work
from recipemgr.engine.kernels.geometry import SlidingWindow
from recipemgr.engine.kernels.jit import Argument, KernelCall
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Array, Shape, View, ceil_div, constant, odd_lines

PLACES, STRIP = 36, 16
WIDEST = 4  # vectors of patches in a group
_ROWS = 4  # the channels whose weights lie side by side
_WEIGHTS_AHEAD = 1024  # bytes
# 24 times the usual matrix. The last row would overflow 16 bits, so `_to_outputs` has its other 4.
_G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]], np.float32)
_NINTH = pow(9, -1, 2**32)
_RUN = np.dtype(
    [(name, "i4") for name in ("source", "panel", "column", "rows", "is_whole")]
    + [("masks", "i4", (6,))]
)


def is_exact(weights: Array) -> bool:
    """Tell whether each channel's sums fit 26 bits, whatever the bytes that they multiply."""
    rows = weights.reshape(len(weights), -1)
    one_sign = np.abs(rows, dtype=np.int16).sum(axis=1) + np.abs(rows.sum(axis=1))
    return bool(255 * one_sign.max() // 2 < 2**25)


def pack_transformed(weights: Array) -> View:
    """Transform the weights, and lay them out in the order in which the kernel reads them."""
    weights = np.pad(
        weights, [(0, -len(weights) % STRIP), (0, weights.shape[1] % 2), (0, 0), (0, 0)]
    )
    by_strip = weights.reshape(-1, STRIP // _ROWS, _ROWS, weights.shape[1] // 2, 2, 9)
    taps = by_strip.transpose(0, 5, 1, 3, 2, 4).astype(np.float32, order="C")
    return constant((np.kron(_G, _G) @ taps.reshape(len(taps), 9, -1)).astype(np.int16))


def groups_of(positions: Shape, lanes: int) -> list[list[tuple[int, int, int, int]]]:
    """Group the runs of a batch. Each is its image, its first row and column, and its patches.

    A row's last run may spill into the next row, so it comes first.
    """
    batch, height, width = positions
    across = ceil_div(width, 4)
    runs = itertools.product(range(batch), range(0, height, 4), range(0, across, lanes)[::-1])
    groups, room = list[list[tuple[int, int, int, int]]](), 0
    for image, row, first in runs:
        if (count := min(lanes, across - first)) > room:
            groups.append([])
            room = WIDEST * lanes
        groups[-1].append((image, row, 4 * first, count))
        room -= count
    return groups


def winograd_work(
    images: View,
    padding: View,
    weights: View,
    channels: int,
    window: SlidingWindow,
    epilogue: tuple[Epilogue, list[Argument]],
    threads: int,
    target: Target,
) -> Work:
    """Give each thread a run of strips. The images' rows must have no gaps."""
    lanes, (height, width) = target.lanes, window.outputs
    groups = groups_of((images.shape[0], height, width), lanes)
    runs, masks = _runs(groups, images, window, lanes)
    starts = np.cumsum([0, *map(len, groups)], dtype=np.int32) * np.int32(_RUN.itemsize)
    widths = [ceil_div(sum(run[-1] for run in group), lanes) for group in groups]
    pairs, pitch = ceil_div(images.shape[1], 2), (WIDEST + 1) * target.vector_bytes
    place = odd_lines(pairs * pitch)
    shared: list[Argument] = [images, images.shape[1], *images.strides[1:3], padding, channels]
    shared += [weights, weights.strides[0], constant(runs), constant(masks), width, place]
    table, scratch = constant(starts), PLACES * (place + STRIP * pitch)
    stored = ceil_div((width - 1) % (4 * lanes) + 1, lanes)

    def calls(strips: tuple[int, int]) -> list[KernelCall]:
        found = []
        for vectors, members in itertools.groupby(range(len(groups)), widths.__getitem__):
            kernel = WinogradKernel(vectors, stored, images.dtype == np.int8, epilogue[0])
            numbers = list(members)
            own = table.sliced(0, slice(numbers[0], None))
            arguments = [*strips, own, len(numbers), *shared, *epilogue[1]]
            reach = (max(window.pads) + 6) * (images.strides[2] + 1)
            found.append(KernelCall(kernel, arguments, scratch, reach))
        return found

    edges = [weights.shape[0] * part // threads for part in range(threads + 1)]
    return [calls(own) if own[0] < own[1] else [] for own in itertools.pairwise(edges)]


def _runs(
    groups: Sequence[Sequence[tuple[int, int, int, int]]],
    images: View,
    window: SlidingWindow,
    lanes: int,
) -> tuple[Array, Array]:
    """Make a ``_RUN`` for each run, and the masks of a row for each column that one begins at."""
    image, row, column, _ = np.concatenate(groups).T
    (top, left), (height, width) = window.pads, window.outputs
    runs = np.empty(len(image), _RUN)
    runs["source"] = image * images.strides[0] + (row - top) * images.strides[2] + column - left
    sizes = (np.array(group)[:, -1] for group in groups)
    runs["panel"] = 4 * np.concatenate([own.cumsum() - own for own in sizes])
    runs["column"] = (image * height + row) * width + column
    runs["rows"], runs["is_whole"] = np.minimum(height - row, 4), column + 4 * lanes <= width
    # A lane has two pixels of one channel, and the same two of the next. The last kind is empty.
    kinds = np.arange(0, width, 4 * lanes)[:, None, None, None]
    reads = kinds + 2 * np.arange(3)[:, None, None] + 4 * np.arange(lanes)[:, None] + (0, 1, 0, 1)
    inside = (reads >= left) & (reads < left + window.inputs[1])
    masks = -np.concatenate([inside, np.zeros_like(inside[:1])]).astype(np.int8)
    rows = row[:, None] + np.arange(6) - top
    kind = np.where((rows >= 0) & (rows < window.inputs[0]), column[:, None] // (4 * lanes), -1)
    runs["masks"] = kind % len(masks) * masks[0].nbytes
    return runs, masks


def _from_inputs(d: Sequence[Value]) -> list[Value]:
    """Transform six inputs along one axis."""
    a, b, c, e = d[4] - (d[2] << 2), d[3] - (d[1] << 2), d[4] - d[2], d[3] - d[1]
    return [((d[0] - d[2]) << 2) + c, a + b, a - b, c + e + e, c - e - e, d[5] - d[3] - (e << 2)]


def _to_outputs(m: Sequence[Value]) -> list[Value]:
    """Transform six sums along one axis to four."""
    a, b, c, d = m[1] + m[2], m[1] - m[2], m[3] + m[4], (m[3] - m[4]) << 1
    return [m[0] + a + c, b + d, a + (c << 2), b + ((d + m[5]) << 2)]


@dataclass(frozen=True)
class WinogradKernel:
    """The kernel for groups of ``width`` vectors. A row's last run stores ``stored`` vectors."""

    family = "dense INT8 by Winograd"

    width: int
    stored: int
    flips_sign: bool
    epilogue: Epilogue

    def write(self, code: Code) -> None:
        first_strip, end_strip, groups, group_count = code.arguments(4)
        images, inputs, channel_stride, row_stride, padding, channels = code.arguments(6)
        weights, strip_size, runs, masks, width, place_size = code.arguments(6)
        finish = Finisher(code, self.epilogue)
        pitch, pairs = (WIDEST + 1) * code.target.vector_bytes, (inputs + 1) >> 1
        sums, padding = code.scratch + place_size * PLACES, code.load(I8, padding).splat()
        # Both transforms share it, which keeps the frame under the size that Windows probes.
        halfway = code.local_bytes(PLACES * code.target.vector_bytes)

        for group in code.range(groups, groups + group_count * 4, 4):
            first, end = (runs + code.load_offset(I32, group + offset) for offset in (0, 4))
            for pair in code.range(0, pairs, is_never_empty=True):
                own = (pair * 2, (pair * 2 + 1).at_most(inputs - 1))
                planes = [images + channel * channel_stride for channel in own]
                for run in code.range(first, end, _RUN.itemsize, is_never_empty=True):
                    self._read(code, run, planes, row_stride, masks, padding, halfway)
                    start = code.scratch + pair * pitch + code.load_offset(I32, run + 4)
                    self._spread(code, halfway, start, place_size)

            for strip in code.range(first_strip, end_strip):
                self._multiply(code, weights + strip * strip_size, pairs, place_size, sums)
                for row in code.range(0, (channels - strip * STRIP).at_most(STRIP)):
                    own_sums, channel = sums + row * (PLACES * pitch), strip * STRIP + row
                    for run in code.range(first, end, _RUN.itemsize, is_never_empty=True):
                        self._finish_run(code, run, own_sums, channel, width, finish, halfway)

    def _read(
        self,
        code: Code,
        run: Value,
        planes: Sequence[Value],
        row_stride: Value,
        masks: Value,
        padding: Value,
        results: Value,
    ) -> None:
        """Transform each of a run's six rows, and store the 36 ``results``."""
        size, words = code.target.vector_bytes, 2 * code.target.lanes
        source = code.load_offset(I32, run)
        for row in code.range(0, run.like(6), is_never_empty=True):
            first, second = (plane + source + row * row_stride for plane in planes)
            mask, pixels = masks + code.load_offset(I32, run + 20 + row * 4), list[Value]()
            for step in range(3):
                # The second channel is loaded two bytes early, to land in the upper half of a lane.
                low, high = (
                    code.load(code.bytes, a + 2 * step).view(I16) for a in (first, second - 2)
                )
                both = low.shuffle((n + n % 2 * words for n in range(words)), high).view(I8)
                both = int8.masked(both, code.load(code.bytes, mask + step * size), padding)
                both = (both ^ -128 if self.flips_sign else both).view(I16)
                pixels += [both & 255, both >> 8]
            for column, value in enumerate(_from_inputs(pixels)):
                code.store(value, results + row * size + column * 6 * size)

    def _spread(self, code: Code, rows: Value, panel: Value, place_size: Value) -> None:
        """Transform down each column of a run, and store the results at their places."""
        size = code.target.vector_bytes
        for column in code.range(0, rows.like(6), is_never_empty=True):
            start, place = rows + column * (6 * size), panel + column * place_size
            values = [code.load(code.bytes, start + row * size).view(I16) for row in range(6)]
            for row, value in enumerate(_from_inputs(values)):
                code.store(value, place + place_size * (6 * row))

    def _multiply(
        self, code: Code, weights: Value, pairs: Value, place_size: Value, sums: Value
    ) -> None:
        size = code.target.vector_bytes
        pitch, cells = (WIDEST + 1) * size, Variable(weights)
        most = code.target.registers // 2 // _ROWS
        for place in code.range(0, pairs.like(PLACES), is_never_empty=True):
            panel = code.scratch + place * place_size
            for first_row in code.range(0, pairs.like(STRIP), _ROWS, is_never_empty=True):
                for first in range(0, self.width, most):
                    vectors = range(first, min(first + most, self.width))
                    totals = self._add_up(code, cells.value, pairs, panel, vectors)
                    start = code.in_register(sums + (first_row * PLACES + place) * pitch)
                    for (row, vector), total in totals.items():
                        code.store(total.value, start + (row * PLACES * pitch + vector * size))
                cells.value += pairs * (4 * _ROWS)

    def _add_up(
        self, code: Code, cells: Value, pairs: Value, panel: Value, vectors: range
    ) -> dict[tuple[int, int], Variable]:
        """Give the sums of a few channels at one place, by channel and vector."""
        size, zero = code.target.vector_bytes, code.constant(code.integers, 0)
        totals = {key: Variable(zero) for key in itertools.product(range(_ROWS), vectors)}
        inputs = Variable(panel)
        for cell in code.range(cells, cells + pairs * (4 * _ROWS), 4 * _ROWS, is_never_empty=True):
            code.prefetch(cell + _WEIGHTS_AHEAD, 1)
            loaded = {v: code.load(code.integers, inputs.value + v * size) for v in vectors}
            for row in range(_ROWS):
                weight = code.load(I32, cell + 4 * row).splat()
                for vector in vectors:
                    total = totals[row, vector]
                    total.value = int8.add_dot2(code, total.value, loaded[vector], weight)
            inputs.value += (WIDEST + 1) * size
        return totals

    def _finish_run(
        self,
        code: Code,
        run: Value,
        sums: Value,
        channel: Value,
        width: Value,
        finish: Finisher,
        halfway: Value,
    ) -> None:
        size = code.target.vector_bytes
        pitch = (WIDEST + 1) * size
        place, column, rows, is_whole = (code.load_offset(I32, run + 4 * i) for i in range(1, 5))
        for across in code.range(0, run.like(6), is_never_empty=True):
            start = code.in_register(sums + place + across * pitch)
            values = [code.load(code.integers, start + 6 * down * pitch) for down in range(6)]
            for down, value in enumerate(_to_outputs(values)):
                code.store(value, halfway + across * size + down * 6 * size)
        for row in code.range(0, rows, is_never_empty=True):
            start = halfway + row * (6 * size)
            values = [code.load(code.integers, start + across * size) for across in range(6)]
            results = [(value * _NINTH).halved(6) for value in _to_outputs(values)]
            position = (channel, column + row * width)
            if self.stored == 4:
                finish(results, position, spacing=4)
                continue
            with code.branches(is_whole > 0) as both:
                for branch, stored in zip(both, (4, self.stored), strict=True):
                    with branch:
                        finish(results, position, 4, stored)
