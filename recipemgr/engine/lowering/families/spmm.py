"""The families that multiply by a sparse or dense matrix, one for each encoding of the weights."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

from recipemgr.engine.graph.layers import WeightLayer
from recipemgr.engine.kernels import packing
from recipemgr.engine.kernels.formulas import Expression, Producer, Work, epilogue_of, views_in
from recipemgr.engine.kernels.packing import Blocking, Encoding, Packed
from recipemgr.engine.kernels.spmm import SpmmInput, blocking_for, spmm_work
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Buffer, Layout, Shape, View, ceil_div
from recipemgr.engine.lowering import sources
from recipemgr.engine.lowering.context import Lowering
from recipemgr.engine.lowering.family import (
    MEMORY_BYTES_A_CYCLE,
    Activations,
    Family,
    convolution_check,
)


def _entries(layer: WeightLayer, encoding: Encoding) -> int:
    return packing.count_entries(layer.matrix() != 0, encoding)


def _packed(layer: WeightLayer, encoding: Encoding, blocking: Blocking, target: Target) -> Packed:
    return packing.pack(layer.matrix(), layer.groups, encoding, blocking, target)


def _entry_cycles(encoding: Encoding, target: Target) -> float:
    by_pairs = target.dot == "pairs"
    return {
        packing.FLOAT_SPARSE: 3.3 if target.lanes == 8 else 3.8,
        packing.FLOAT_DENSE: 2.3,
        packing.INT8_GATHERED: (2.0 if target.quick_shuffles else 2.6) - 0.6 * (not by_pairs),
        packing.INT8_BLOCK4: 7.2 if by_pairs else 3.8,
        packing.INT8_DENSE: 6.0 if by_pairs else 2.3,
    }[encoding]


def _cycles(encoding: Encoding, layer: WeightLayer, columns: int, target: Target) -> float:
    if encoding.is_integer != layer.is_integer or layer.channels // layer.groups % encoding.rows:
        return math.inf
    vectors = max(ceil_div(columns, target.lanes), 2)  # one alone waits for its own sums
    entries, bytes_each = layer.derived(_entries, encoding), 1 if layer.is_integer else 4
    panel = layer.inputs * layer.groups * bytes_each * 0.6
    # A record ends in an epilogue, or its sums wait in memory for the next block.
    records = layer.channels * (1 + layer.inputs * bytes_each / 800)
    cycles = vectors * (entries * _entry_cycles(encoding, target) + panel + 4 * records)
    return max(cycles, entries * encoding.entry.itemsize / MEMORY_BYTES_A_CYCLE)


@dataclass(eq=False)
class _Spmm(Producer):
    lowering: Lowering
    layer: WeightLayer
    encoding: Encoding
    shape: Shape
    layout: Layout
    source: SpmmInput

    def work(self, expression: Expression, output: View) -> Work:
        lowering, layer, target = self.lowering, self.layer, self.lowering.target
        epilogue = epilogue_of(expression, output, lowering.as_matrix(self.shape, self.layout))
        vectors = ceil_div(self.source.columns, target.lanes)
        threads = lowering.threads_for(2 * layer.derived(_entries, self.encoding) * max(vectors, 4))
        blocking = blocking_for(self.encoding, layer.channels, self.source.columns, threads, target)
        packed = layer.shared(_packed, self.encoding, blocking, target)
        lowering.packed.append(packed)
        lowering.overwritable[output.buffer] = _overwritable(expression, output, self.source)
        return spmm_work(self.source, packed, self.encoding, blocking, epilogue, threads, target)


def _overwritable(expression: Expression, output: View, source: SpmmInput) -> list[Buffer]:
    """List the residuals that the output may replace, as each is read just where it is written."""
    views = views_in(expression)
    unlike = {
        view.buffer
        for view in views
        if View(output.buffer, view.dtype, view.shape, view.strides, view.offset) != output
    }
    return [view.buffer for view in views if view.buffer not in {source.matrix.buffer, *unlike}]


def _lower(
    encoding: Encoding, lowering: Lowering, layer: WeightLayer, x: Activations
) -> Expression:
    producer = partial(_Spmm, lowering, layer, encoding)
    return sources.multiplied(lowering, layer, x, encoding.adjacent, producer)


FAMILIES = [
    Family(
        encoding.name,
        partial(convolution_check, encoding.is_integer),
        partial(_cycles, encoding),
        partial(_lower, encoding),
    )
    for encoding in packing.ENCODINGS
]
