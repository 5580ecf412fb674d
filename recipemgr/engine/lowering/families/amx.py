"""The family for dense INT8 layers on a CPU with AMX."""

from __future__ import annotations

import math
from functools import partial

from recipemgr.engine.graph.layers import WeightLayer
from recipemgr.engine.kernels.amx import STEP, STRIP, AmxKernel, amx_work, pack_tiles
from recipemgr.engine.kernels.epilogue import Epilogue
from recipemgr.engine.kernels.formulas import Expression, Work
from recipemgr.engine.kernels.jit import Argument
from recipemgr.engine.kernels.panel import Source
from recipemgr.engine.kernels.sizes import typical
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Shape, View, ceil_div, round_up
from recipemgr.engine.lowering import sources
from recipemgr.engine.lowering.context import Lowering
from recipemgr.engine.lowering.family import (
    MEMORY_BYTES_A_CYCLE,
    Activations,
    Family,
    convolution_check,
)


def _cycles(layer: WeightLayer, positions: Shape, target: Target) -> float:
    columns = typical(math.prod(positions))
    if not target.amx or not layer.is_integer or layer.groups > 1:
        return math.inf
    weights = round_up(layer.channels, STRIP) * round_up(layer.inputs, STEP)
    each = weights * 0.03 + layer.inputs * 0.5 + layer.channels * 3.5
    return max(ceil_div(columns, target.lanes) * each, weights / MEMORY_BYTES_A_CYCLE)


def _packed(layer: WeightLayer) -> View:
    return pack_tiles(layer.matrix())


def _work(
    lowering: Lowering,
    layer: WeightLayer,
    source: Source,
    epilogue: tuple[Epilogue, list[Argument]],
) -> Work:
    weights = layer.shared(_packed)
    lowering.packed.append(weights)
    threads = lowering.threads_for(_cycles(layer, (source.columns,), lowering.target))
    return amx_work(source, weights, layer.channels, epilogue, threads, lowering.target)


def _lower(lowering: Lowering, layer: WeightLayer, x: Activations) -> Expression:
    calls = partial(_work, lowering, layer)
    return sources.multiplied(lowering, layer, x, calls, 4, takes_bias=False)


FAMILY = Family(AmxKernel.family, partial(convolution_check, True), _cycles, _lower)
