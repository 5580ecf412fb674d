"""The family for dense INT8 layers with few pixels or tokens."""

from __future__ import annotations

import math
from functools import partial

from recipemgr.engine.graph.layers import WeightLayer
from recipemgr.engine.kernels import by_channel
from recipemgr.engine.kernels.by_channel import ByChannelKernel, Strips
from recipemgr.engine.kernels.epilogue import Epilogue
from recipemgr.engine.kernels.formulas import Expression, Work
from recipemgr.engine.kernels.jit import Argument
from recipemgr.engine.kernels.panel import Source
from recipemgr.engine.kernels.sizes import is_symbolic, typical
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Shape, ceil_div, round_up
from recipemgr.engine.lowering import sources
from recipemgr.engine.lowering.context import Lowering
from recipemgr.engine.lowering.family import (
    MEMORY_BYTES_A_CYCLE,
    Activations,
    Family,
    convolution_check,
)

_MANY_INPUTS = 1024  # which repay transposing the sums


def _cycles(layer: WeightLayer, positions: Shape, target: Target) -> float:
    columns = typical(math.prod(positions))
    vectors = ceil_div(columns, target.lanes)
    # Where the columns may be far fewer than is typical, the other kernels would waste more.
    is_flexible = is_symbolic(*positions) and layer.inputs > _MANY_INPUTS
    most = by_channel.MOST_VECTORS * (2 if is_flexible else 1)
    if not layer.is_integer or layer.groups > 1 or vectors > most:
        return math.inf
    run, channels = (
        by_channel.run_length(columns, target),
        round_up(layer.channels, 2 * target.lanes),
    )
    dot = 1.25 if target.dot == "pairs" else 0.5  # some lines are split, lest they saturate
    products = (
        channels / target.lanes * layer.inputs / 4 * ceil_div(columns, run) * max(run * dot, 2)
    )
    cycles = products + vectors * (layer.inputs * 0.5 + channels * 5)
    return max(cycles, channels * layer.inputs / MEMORY_BYTES_A_CYCLE)


def _packed(layer: WeightLayer, target: Target) -> Strips:
    return by_channel.pack_strips(layer.matrix(), target)


def _work(
    lowering: Lowering,
    layer: WeightLayer,
    source: Source,
    epilogue: tuple[Epilogue, list[Argument]],
) -> Work:
    target = lowering.target
    strips = layer.shared(_packed, target)
    lowering.packed.append(strips)
    threads = lowering.threads_for(_cycles(layer, (source.columns,), target))
    return by_channel.by_channel_work(source, strips, layer.channels, epilogue, threads, target)


def _lower(lowering: Lowering, layer: WeightLayer, x: Activations) -> Expression | None:
    if _cycles(layer, (sources.columns_of(lowering, layer),), lowering.target) == math.inf:
        return None
    return sources.multiplied(
        lowering, layer, x, partial(_work, lowering, layer), 4, takes_bias=False
    )


FAMILY = Family(ByChannelKernel.family, partial(convolution_check, True, size=5), _cycles, _lower)
