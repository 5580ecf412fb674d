"""What a layer costs here and in ONNX Runtime, in cycles, without running either.

A rule, unlike a trial run, gives the same plan and so the same results at every load. The
figures are for one vector of outputs, which makes them much alike from one CPU to the next.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from recipemgr.engine.graph.layers import WeightLayer
from recipemgr.engine.kernels.sizes import typical
from recipemgr.engine.kernels.targets import Target, host_targets
from recipemgr.engine.kernels.views import Shape
from recipemgr.engine.lowering.families import ranked
from recipemgr.engine.lowering.family import MEMORY_BYTES_A_CYCLE

CROSSING = 60_000  # a return to Python between the engine and ONNX Runtime
CROSSING_A_BYTE = 0.6  # to copy a tensor out, and for the other side to rearrange it
COPY_A_BYTE = 0.15  # of the caller's inputs and outputs
LEAST_SAVING = 0.1  # the share of the time that the engine must be expected to save

_WORTH_THREADS = 1_000_000, 25_000  # of a run, and of its mean layer
_LEAST_FOR_INT16 = 64  # inputs and outputs. A narrower layer would not repay the rounding
_RUNTIME_NODE = 5_000  # what ONNX Runtime takes to start any kernel


def engine_cycles(layer: WeightLayer, positions: Shape, target: Target) -> float:
    """Estimate a layer's time here, for the ``positions`` of its output."""
    return min((cycles for cycles, _ in ranked(layer, positions, target)), default=math.inf)


def runtime_cycles(layer: WeightLayer, positions: Shape, target: Target) -> float:
    """Estimate a layer's time in ONNX Runtime."""
    columns = typical(math.prod(positions))
    if layer.is_depthwise:
        return _RUNTIME_NODE + columns / target.lanes * layer.channels * (layer.inputs + 6) / 2
    weights, each = math.prod(layer.shape), 0.55
    if layer.is_quantized:
        # Arm has never been timed, so there only zeros count as a gain.
        each = 0.33 if target.dot == "pairs" else 0.17 if target.is_x86 else 0.13
    if layer.shape[1] < 8:  # its kernels want many input channels
        each *= 2 if layer.is_quantized else 1.15
    cycles = columns / target.lanes * (weights * each + layer.channels * 4)
    memory = weights * (1 if layer.is_quantized else 4) / MEMORY_BYTES_A_CYCLE
    return _RUNTIME_NODE + max(cycles, memory)


def runs_dense_int8() -> bool:
    """Tell whether the engine keeps dense INT8 layers on this CPU, and hands none over."""
    return any(target.is_x86 for target in host_targets())


def suits_int16(shape: Shape, target: Target) -> bool:
    """Tell whether a float Linear layer of an INT8 transformer is run in 16-bit integers."""
    return target.is_x86 and min(shape) >= _LEAST_FOR_INT16


def share_among_int8(shape: Shape) -> float:
    """Give the share of its time that a transformer's float layer takes here among INT8 ones."""
    return 0.5 if any(suits_int16(shape, target) for target in host_targets()) else 1.0


def is_worth_threads(layer_cycles: Sequence[float]) -> bool:
    """Tell whether the layers repay waking threads, and handing outputs between cores."""
    whole, each = _WORTH_THREADS
    return sum(layer_cycles) > max(whole, each * len(layer_cycles))


def could_gain(layer: WeightLayer, target: Target) -> bool:
    """Tell whether a layer would be faster here on some large input. Dense floats never are."""
    positions = (2**14,)
    saving = 1 - engine_cycles(layer, positions, target) / runtime_cycles(layer, positions, target)
    return (layer.is_integer or layer.sparsity > 0.25) and saving > LEAST_SAVING
