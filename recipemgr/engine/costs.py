"""What a layer costs here and in ONNX Runtime, in cycles, without running either.

A rule, unlike a trial run, gives the same plan and so the same results at every load. The
figures are for one vector of outputs, which makes them much alike from one CPU to the next.
"""

from __future__ import annotations

import math

from recipemgr.engine.graph.layers import Layer
from recipemgr.engine.kernels import packing
from recipemgr.engine.kernels.packing import Encoding
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import ceil_div

CROSSING = 30_000  # a return to Python between the engine and ONNX Runtime
CROSSING_A_BYTE = 0.6  # to copy a tensor out, and for the other side to rearrange it
LEAST_SAVING = 0.1  # the share of the time that the engine must be expected to save

_MEMORY_BYTES_A_CYCLE = 16  # weights that are used once come no faster


def _entry_cycles(encoding: Encoding, target: Target) -> float:
    by_pairs = target.dot == "pairs"
    return {
        packing.FLOAT_SPARSE: 1.25 if target.lanes == 16 else 1.0,
        packing.FLOAT_DENSE: 2.2,
        packing.INT8_GATHERED: 2.4 if by_pairs else 2.0,
        packing.INT8_BLOCK4: 1.9 if by_pairs else 1.25,
        packing.INT8_DENSE: 6.0 if by_pairs else 2.2,
    }[encoding]


def _product_cycles(layer: Layer, encoding: Encoding, columns: int, target: Target) -> float:
    vectors = max(ceil_div(columns, target.lanes), 2)  # one alone waits for its own sums
    entries = layer.entries[encoding]
    panel = layer.inputs * layer.groups * (0.7 if layer.is_integer else 2.0)
    epilogue = layer.channels * 4.0
    arithmetic = vectors * (entries * _entry_cycles(encoding, target) + panel + epilogue)
    return max(arithmetic, entries * encoding.entry.itemsize / _MEMORY_BYTES_A_CYCLE)


def cheapest_encoding(layer: Layer, columns: int, target: Target) -> Encoding:
    return min(layer.entries, key=lambda e: _product_cycles(layer, e, columns, target))


def engine_cycles(layer: Layer, columns: int, target: Target) -> float:
    """``columns`` counts the outputs of each channel: pixels or tokens, of the whole batch."""
    if layer.is_depthwise:
        return columns / target.lanes * layer.channels * (layer.inputs + 8)
    return _product_cycles(layer, cheapest_encoding(layer, columns, target), columns, target)


def runtime_cycles(layer: Layer, columns: int, target: Target) -> float:
    weights = math.prod(layer.shape)
    if layer.is_depthwise:
        return columns / target.lanes * layer.channels * (layer.inputs + 8)
    cycles = 0.55
    if layer.is_quantized:
        cycles = (1.2 if target.dot == "pairs" else 0.6) / 4
    arithmetic = columns / target.lanes * (weights * cycles + layer.channels * 3.0)
    return max(arithmetic, weights * (1 if layer.is_quantized else 4) / _MEMORY_BYTES_A_CYCLE)


def could_gain(layer: Layer, target: Target) -> bool:
    """Whether the layer alone would be faster here on some large input."""
    columns = 2**12
    saving = 1 - engine_cycles(layer, columns, target) / runtime_cycles(layer, columns, target)
    return saving > LEAST_SAVING
