"""What a layer costs here and in ONNX Runtime, in cycles, without running either.

A rule, unlike a trial run, gives the same plan and so the same results at every load. The
figures are for one vector of outputs, which makes them much alike from one CPU to the next.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from recipemgr.engine.graph.layers import WeightLayer
from recipemgr.engine.kernels import packing
from recipemgr.engine.kernels.packing import Encoding
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import ceil_div

CROSSING = 60_000  # a return to Python between the engine and ONNX Runtime
CROSSING_A_BYTE = 0.6  # to copy a tensor out, and for the other side to rearrange it
COPY_A_BYTE = 0.15  # of the caller's inputs and outputs
LEAST_SAVING = 0.1  # the share of the time that the engine must be expected to save

_WORTH_THREADS = 2_000_000, 200_000  # of a run, and of its mean layer
_RUNTIME_NODE = 5_000  # what ONNX Runtime takes to start any kernel
_MEMORY_BYTES_A_CYCLE = 16  # weights that are used once come no faster


def _entry_cycles(encoding: Encoding, target: Target) -> float:
    by_pairs = target.dot == "pairs"
    return {
        packing.FLOAT_SPARSE: 3.3 if target.lanes == 8 else 3.8,
        packing.FLOAT_DENSE: 2.3,
        packing.INT8_GATHERED: (2.0 if target.quick_shuffles else 2.6) - 0.6 * (not by_pairs),
        packing.INT8_BLOCK4: 7.2 if by_pairs else 3.8,
        packing.INT8_DENSE: 6.0 if by_pairs else 2.3,
    }[encoding]


def _spmm_cycles(layer: WeightLayer, encoding: Encoding, columns: int, target: Target) -> float:
    vectors = max(ceil_div(columns, target.lanes), 2)  # one alone waits for its own sums
    entries, bytes_each = layer.entries[encoding], 1 if layer.is_integer else 4
    panel = layer.inputs * layer.groups * bytes_each * 0.6
    # A record ends in an epilogue, or its sums wait in memory for the next block.
    records = layer.channels * (1 + layer.inputs * bytes_each / 800)
    cycles = vectors * (entries * _entry_cycles(encoding, target) + panel + 4 * records)
    return max(cycles, entries * encoding.entry.itemsize / _MEMORY_BYTES_A_CYCLE)


def _depthwise_cycles(layer: WeightLayer, columns: int, target: Target) -> float:
    return columns / target.lanes * layer.channels * (layer.inputs + 6)


def cheapest_encoding(layer: WeightLayer, columns: int, target: Target) -> Encoding:
    return min(layer.entries, key=lambda e: _spmm_cycles(layer, e, columns, target))


def engine_cycles(layer: WeightLayer, columns: int, target: Target) -> float:
    """``columns`` counts the outputs of each channel: pixels or tokens, of the whole batch."""
    if layer.is_depthwise:
        return _depthwise_cycles(layer, columns, target)
    return _spmm_cycles(layer, cheapest_encoding(layer, columns, target), columns, target)


def runtime_cycles(layer: WeightLayer, columns: int, target: Target) -> float:
    if layer.is_depthwise:
        return _RUNTIME_NODE + _depthwise_cycles(layer, columns, target)
    weights, each = math.prod(layer.shape), 0.55
    if layer.is_quantized:
        each = 0.3 if target.dot == "pairs" else 0.16
    if layer.shape[1] < 8:  # its kernels want many input channels
        each *= 2 if layer.is_quantized else 1.15
    cycles = columns / target.lanes * (weights * each + layer.channels * 4)
    memory = weights * (1 if layer.is_quantized else 4) / _MEMORY_BYTES_A_CYCLE
    return _RUNTIME_NODE + max(cycles, memory)


def is_worth_threads(layer_cycles: Sequence[float]) -> bool:
    """Waking a thread takes time, and so does handing each layer's output to another core."""
    whole, each = _WORTH_THREADS
    return sum(layer_cycles) > max(whole, each * len(layer_cycles))


def could_gain(layer: WeightLayer, target: Target) -> bool:
    """Whether the layer's zeros would make it faster here, on some large input."""
    columns = 2**14
    saving = 1 - engine_cycles(layer, columns, target) / runtime_cycles(layer, columns, target)
    return layer.sparsity > 0.25 and saving > LEAST_SAVING
