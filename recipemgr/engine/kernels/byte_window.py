"""A window that slides over planes of bytes: quantized depthwise convolutions and pools.

    for each group of channels:
        copy their planes to scratch memory, between rows of padding
        for each channel, and each chunk of four vectors of its outputs:
            for each row of taps: add the products of a few loads, or take their maximum

A lane of a load holds neighbouring pixels, so one dot product does several taps with no shuffle.
Neighbouring lanes are then some outputs apart, and those between them belong to other *phases*:

    pixels     a b c d | e f g h
    phase 0    x y z 0 | x y z 0      outputs 0, 4, ...     x, y and z are a row of weights
    phase 1    0 x y z | 0 x y z      outputs 1, 5, ...     from the same load

Where bytes could saturate a dot product, the copy widens them to 16 bits. Wide images have padding
at the ends of each row. Narrow ones are *flat*: a chunk runs on from one row into the next, and
masks put the padding in.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recipemgr.engine.kernels import int8
from recipemgr.engine.kernels.code import I8, I16, I32, Code, Value, Variable, vector_of
from recipemgr.engine.kernels.epilogue import Epilogue, Finisher
from recipemgr.engine.kernels.formulas import Work
from recipemgr.engine.kernels.geometry import SlidingWindow
from recipemgr.engine.kernels.jit import Argument, KernelCall, listed
from recipemgr.engine.kernels.sizes import is_symbolic, larger, smaller, typical
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import LINE, Array, View, ceil_div, computed, constant, round_up

_MOST_LOADS = 256  # of a chunk, which are all written out
_MASKS_COST = 1.3  # times as much, for a chunk
_CHUNK_BYTES = 12  # of its offset in a channel's planes, its column, and the offset of its masks


class _Load(NamedTuple):
    """A vector that each row of taps reads, from ``anchor + shift`` elements into the chunk.

    Attributes:
        anchor: Where the window of the first output that it serves begins.
        uses: For each result that it adds to, its number and which of a row's cells it takes.
    """

    anchor: int
    shift: int
    uses: tuple[tuple[int, int], ...]


class Taps(NamedTuple):
    """What the code depends on of a window: its rows, and its geometry along a row.

    Attributes:
        size: The bytes of a pixel in scratch memory.
        sharers: The phases that are served by one load.
    """

    rows: int
    columns: int
    stride: int
    dilation: int
    takes_maximum: bool
    is_flat: bool
    size: int
    sharers: int

    @property
    def unit(self) -> int:
        """The neighbouring pixels that go into one result."""
        return 1 if self.takes_maximum else 4 // self.size

    @property
    def phases(self) -> int:
        return max(self.unit // self.stride, 1)

    @property
    def groups(self) -> int:
        """The lanes that a row of taps is spread over."""
        return ceil_div((self.columns - 1) * self.dilation + 1, self.unit)

    def loads(self, lanes: int) -> list[_Load]:
        """List what a row of taps loads."""
        if self.takes_maximum:
            each = itertools.product(range(self.stride), range(self.columns))
            return [
                _Load(4 * lanes * part, tap * self.dilation, ((part, 0),)) for part, tap in each
            ]
        return [
            _Load(
                first // self.phases * lanes * self.unit + first % self.phases * self.stride,
                group * self.unit,
                tuple((first + n, n * self.groups + group) for n in range(self.sharers)),
            )
            for group in range(self.groups)
            for first in range(0, 4, self.sharers)
        ]


def taps_of(
    images: View, window: SlidingWindow, takes_maximum: bool, target: Target
) -> Taps | None:
    """Describe a two-dimensional window, or give None if this kernel cannot slide it."""
    if images.dtype.itemsize > 1 or len(window.kernel) != 2 or not target.dot:
        return None
    stride, width, chunk = window.strides[1], window.outputs[1], 4 * target.lanes
    if stride > 2 or (images.strides[-1] != 1 and images.shape[-1] != 1):
        return None
    spare_outputs = width - ceil_div(window.inputs[1], stride)
    is_flat = not is_symbolic(spare_outputs) and spare_outputs >= 0
    is_flat &= (
        typical(width) < chunk
        if is_symbolic(width)
        else _MASKS_COST * width < round_up(width, chunk)
    )
    size = 2 if target.dot == "pairs" and not takes_maximum else 1
    taps = Taps(*window.kernel, stride, window.dilations[1], takes_maximum, is_flat, size, 1)
    spare = taps.groups * taps.unit - (taps.columns - 1) * taps.dilation - 1
    if taps.phases > 1 and spare >= stride and not (is_flat and width % 2):
        taps = taps._replace(sharers=2)
    is_small = taps.rows * taps.groups * 4 <= _MOST_LOADS * taps.sharers
    fits = images.buffer.size < 2**31 and _layout(taps, window).image * images.shape[0] < 2**30
    return taps if is_small and fits else None


class _Layout(NamedTuple):
    """A channel in scratch memory. Each image has a plane for each phase of its rows.

    Attributes:
        pitch: The bytes of a row. The padding at its end is also that before the next.
        plane: The bytes of a plane, and ``image`` those of all of an image's.
        height: The rows of a plane.
    """

    pitch: int
    plane: int
    image: int
    height: int
    phases: list[int]


def _layout(taps: Taps, window: SlidingWindow) -> _Layout:
    shifts, phases = np.divmod(np.arange(taps.rows) * window.dilations[0], window.strides[0])
    span = (taps.columns - 1) * taps.dilation + 1
    pitch = taps.size * taps.stride * window.outputs[1]
    if not taps.is_flat:
        reads = (window.outputs[1] - 1) * taps.stride + span
        pitch = round_up(taps.size * larger(reads, window.pads[1] + window.inputs[1]), LINE)
    height, used = window.outputs[0] + int(shifts.max()), np.unique(phases).tolist()
    plane = round_up(height * pitch, LINE) + LINE  # a copy's last vector spills padding
    return _Layout(pitch, plane, plane * len(used), height, used)


def byte_window_work(
    images: View,
    padding: View | None,
    cells: View | None,
    window: SlidingWindow,
    taps: Taps,
    epilogue: tuple[Epilogue, list[Argument]],
    threads: int,
    target: Target,
) -> Work:
    """Give each thread a run of channels. A maximum has neither ``padding`` nor ``cells``."""
    layout, (batch, channels, *_) = _layout(taps, window), images.shape
    row_stride, length = images.strides[2] * window.strides[0], window.inputs[1]
    copies = _copies(images, window, layout)
    if (
        taps.is_flat
        and window.strides[0] == 1
        and row_stride == length == layout.pitch // taps.size
    ):
        ((source, place, rows),) = copies  # which make a single run
        copies, length = [(source, place, smaller(rows, 1))], length * rows
    shifts, phases = np.divmod(np.arange(taps.rows) * window.dilations[0], window.strides[0])
    tap_rows = [
        layout.phases.index(phase) * layout.plane
        + shift * layout.pitch
        - window.pads[1] * taps.size
        for shift, phase in zip(shifts.tolist(), phases.tolist(), strict=True)
    ]

    lanes, (height, width), masks = target.lanes, window.outputs, images
    rows, run = (1, height * width) if taps.is_flat else (height, width)
    # The last chunk of a run starts early, so that it spills no more than a vector.
    last, stored = run, 4
    if not is_symbolic(run):
        last, stored = max(round_up(run, lanes) - 4 * lanes, 0), min(ceil_div(run, lanes), 4)
    if taps.is_flat:
        fixed, sizes = (taps, lanes, window.pads[1]), (width, window.inputs[1])
        masks = computed(_masks, fixed, sizes, (), f"i{taps.size}")

    is_signed = int8.takes_signed_activations(target) and not taps.takes_maximum
    flips = (images.dtype == np.int8) != is_signed
    kernel = ByteWindowKernel(taps, stored, flips, epilogue[0])
    channel = batch * layout.image
    group = smaller(larger(target.cache // 4 // channel, 1), channels)
    before = round_up(window.pads[1] * taps.size, LINE)
    size = before + group * channel + round_up(taps.size * taps.groups * taps.unit, LINE) + 5 * LINE
    shared: list[Argument] = [group, channel, before, size, images, *images.strides[:2], row_stride]
    shared += [layout.pitch, length, padding or images, cells or images, masks]
    shared += [batch, layout.image, rows, run, last, width, *tap_rows]
    shared += [*listed([*itertools.chain(*copies)]), *epilogue[1]]
    scratch = size + batch * rows * ceil_div(run, 4 * lanes) * _CHUNK_BYTES
    edges = [channels * part // threads for part in range(threads + 1)]
    return [[KernelCall(kernel, [*own, *shared], scratch)] for own in itertools.pairwise(edges)]


def packed_cells(weights: Array, taps: Taps) -> View:
    """Spread each row of taps over lanes, once for each of the phases that share a load."""
    channels = len(weights)
    cells = np.zeros((channels, taps.rows, taps.sharers, taps.groups * taps.unit), f"i{taps.size}")
    for phase in range(taps.sharers):
        places = phase * taps.stride + np.arange(taps.columns) * taps.dilation
        cells[:, :, phase, places] = weights.reshape(channels, taps.rows, taps.columns)
    return constant(cells)


def _copies(images: View, window: SlidingWindow, layout: _Layout) -> list[tuple[int, int, int]]:
    """Give each phase's offsets in an image and in its planes, and the rows that some tap reads."""
    stride, top, copies = window.strides[0], window.pads[0], []
    for number, phase in enumerate(layout.phases):
        start = (phase - top) % stride
        first = (start + top) // stride
        rows = larger(smaller(ceil_div(window.inputs[0] - start, stride), layout.height - first), 0)
        copies.append(
            (start * images.strides[2], number * layout.plane + first * layout.pitch, rows)
        )
    return copies


def _masks(taps: Taps, lanes: int, pad: int, width: int, inputs: int) -> Array:
    """Make the masks of a flat chunk's loads, for each place in a row that it may begin at."""
    anchors, shifts = np.array([load[:2] for load in taps.loads(lanes)]).T[..., None]
    pixels = (
        np.arange(width)[:, None] * taps.stride - pad + np.arange(taps.unit) + shifts[..., None]
    )
    by_output = -((pixels >= 0) & (pixels < inputs)).astype(f"i{taps.size}")
    by_output = by_output.view(f"i{taps.size * taps.unit}")[..., 0]
    outputs = (anchors + np.arange(0, 4 * lanes // taps.size, taps.unit)) // taps.stride
    places = (np.arange(width)[:, None, None] + outputs) % width
    return np.asarray(by_output[np.arange(len(anchors))[:, None], places].view(f"i{taps.size}"))


@dataclass(frozen=True)
class ByteWindowKernel:
    """The kernel for one shape of window. It stores the first ``stored`` vectors of a chunk."""

    family = "INT8 window"

    taps: Taps
    stored: int
    flips_sign: bool
    epilogue: Epilogue

    def write(self, code: Code) -> None:
        first_channel, end_channel, group, channel_size, before, size = code.arguments(6)
        images, image_stride, channel_stride, row_stride, pitch, length = code.arguments(6)
        zero_point, cells, masks, batch, image_size = code.arguments(5)
        chunks = code.scratch + size
        chunks_end = self._list_chunks(code, chunks, batch, image_size, pitch)
        tap_rows, copies = code.arguments(self.taps.rows), code.listed()
        finish = Finisher(code, self.epilogue)

        pixels = vector_of(I8, code.target.vector_bytes // self.taps.size)
        padding = code.constant(code.bytes, 0)
        if not self.taps.takes_maximum:
            padding = self._prepared(code.load(I8, zero_point)).splat()
        for offset in code.range(0, size, code.target.vector_bytes):
            code.store(padding, code.scratch + offset)
        whole = (length - 1) & -pixels.count
        numbers = code.constant(padding.type, list(range(pixels.count)))
        is_inside = numbers < (length - whole).to(padding.element).splat()

        def copy_row(source: Value, scratch: Value) -> None:
            for offset in code.range(0, whole, pixels.count):
                vector = self._prepared(code.load(pixels, source + offset))
                code.store(vector, scratch + offset * self.taps.size)
            last = is_inside.select(self._prepared(code.load(pixels, source + whole)), padding)
            code.store(last, scratch + whole * self.taps.size)

        # A load waits for the stores that it straddles, so the copies run well ahead.
        for first in code.range(first_channel, end_channel, group):
            end, planes = (first + group).at_most(end_channel), code.scratch + before
            for image in code.range(0, batch, is_never_empty=True):
                for copy in code.range(*copies, 24, is_never_empty=True):
                    source, scratch, rows = code.entries(copy, 3)
                    source, scratch = source + image * image_stride, scratch + image * image_size
                    for channel in code.range(first, end, is_never_empty=True):
                        row = Variable(images + source + channel * channel_stride)
                        start = planes + scratch + (channel - first) * channel_size
                        for place in code.range(start, start + rows * pitch, pitch):
                            copy_row(row.value, place)
                            row.value += row_stride
            for channel in code.range(first, end, is_never_empty=True):
                plane, weight = (
                    planes + (channel - first) * channel_size,
                    self._weights(code, cells, channel),
                )
                for chunk in code.range(chunks, chunks_end, _CHUNK_BYTES, True):
                    start, column, own = (code.load_offset(I32, chunk + 4 * i) for i in range(3))
                    start = code.in_register(plane + start)
                    reader = _Reader([start + row for row in tap_rows], masks + own, padding)
                    if self.taps.takes_maximum:
                        finish(self._maxima(code, reader), (channel, column), 1, self.stored)
                    else:
                        bias = finish.bias((channel, column), code.constant(code.integers, 0))
                        sums = self._sums(code, reader, weight, bias)
                        finish(sums, (channel, column), self.taps.phases, self.stored)

    def _list_chunks(
        self, code: Code, table: Value, batch: Value, image_size: Value, pitch: Value
    ) -> Value:
        """Write where each chunk of a channel lies to ``table``, and give the end of that."""
        rows, run, last, width = code.arguments(4)
        taps, size, entry = self.taps, code.target.vector_bytes, Variable(table)
        for image in code.range(0, batch, is_never_empty=True):
            for row in code.range(0, rows, is_never_empty=True):
                for first in code.range(0, run, size, is_never_empty=True):
                    start = first.at_most(last)
                    place = image * image_size + row * pitch + start * (taps.stride * taps.size)
                    masks = (start - start / width * width) * (len(taps.loads(size // 4)) * size)
                    for field in (place, (image * rows + row) * run + start, masks):
                        code.store(field.to(I32), entry.value)
                        entry.value += 4
        return entry.value

    def _prepared(self, pixels: Value) -> Value:
        """Give bytes the sign and the width that they have in scratch memory."""
        pixels = pixels ^ -128 if self.flips_sign else pixels
        return pixels.to(I16, signed=False) if self.taps.size == 2 else pixels

    def _weights(self, code: Code, cells: Value, channel: Value) -> Callable[[int], Value]:
        """Make a function that gives a channel's cell of some number, from a register if it can."""
        count = self.taps.rows * self.taps.sharers * self.taps.groups
        own = cells + channel * (4 * count)

        def loaded(number: int) -> Value:
            return code.load(I32, own + 4 * number).splat()

        if self.taps.takes_maximum or count > code.target.registers - 10:
            return loaded
        return [loaded(number) for number in range(count)].__getitem__

    def _masked(self, code: Code, vector: Value, reader: _Reader, number: int) -> Value:
        if not self.taps.is_flat:
            return vector
        mask = code.load(vector.type, reader.masks + number * code.target.vector_bytes)
        return int8.masked(vector, mask, reader.padding)

    def _sums(
        self, code: Code, reader: _Reader, weight: Callable[[int], Value], bias: Value
    ) -> list[Value]:
        taps = self.taps
        add = int8.add_dot4 if taps.size == 1 else int8.add_dot2
        # A long chain of sums would wait for itself, so odd and even groups have one each.
        chains = [[bias] * 4, [bias.like(0)] * 4][: 2 if taps.groups > 1 == taps.size else 1]
        for row, start in enumerate(reader.rows):
            for number, load in enumerate(taps.loads(code.target.lanes)):
                address = start + (load.anchor + load.shift) * taps.size
                vector = self._masked(code, code.load(reader.padding.type, address), reader, number)
                sums = chains[load.shift // taps.unit % len(chains)]
                for result, cell in load.uses:
                    own = weight(row * taps.sharers * taps.groups + cell)
                    sums[result] = add(code, sums[result], vector, own)
        return [sum(others, first) for first, *others in zip(*chains, strict=True)]

    def _maxima(self, code: Code, reader: _Reader) -> list[Value]:
        def greatest(vectors: Sequence[Value]) -> Value:
            first, *others = vectors
            return int8.extreme("max", first, greatest(others), False) if others else first

        lanes, stride = code.target.lanes, self.taps.stride
        parts: list[list[Value]] = [[] for _ in range(stride)]
        for number, load in enumerate(self.taps.loads(lanes)):
            column = [code.load(code.bytes, row + load.anchor + load.shift) for row in reader.rows]
            parts[load.uses[0][0]].append(self._masked(code, greatest(column), reader, number))
        results = []
        for part in parts:
            largest = self._prepared(greatest(part))  # which gives signed bytes their sign back
            for first in range(0, 4 * lanes, stride * lanes):
                own = largest.shuffle(range(first, first + stride * lanes, stride))
                results.append(own.to(I32, signed=self.flips_sign))
        return results


class _Reader(NamedTuple):
    """Where a chunk's rows of taps and its masks begin, and the vector that pads."""

    rows: list[Value]
    masks: Value
    padding: Value
