"""The family for dense 3x3 convolutions of bytes on images that are not too small."""

from __future__ import annotations

import functools
import math

import numpy as np

from recipemgr.engine.graph.layers import WeightLayer
from recipemgr.engine.kernels import winograd
from recipemgr.engine.kernels.epilogue import Epilogue
from recipemgr.engine.kernels.formulas import Expression, Work
from recipemgr.engine.kernels.jit import Argument
from recipemgr.engine.kernels.sizes import is_symbolic
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Shape, View, ceil_div, constant, round_up
from recipemgr.engine.kernels.winograd import PLACES, STRIP, WinogradKernel
from recipemgr.engine.lowering.context import Lowering
from recipemgr.engine.lowering.family import Activations, Family, Fused, convolution_check
from recipemgr.engine.lowering.sources import less_zero_point
from recipemgr.engine.lowering.windows import image_layout, window_of

_WEIGHT_BYTES_A_CYCLE = 4  # transformed, they are eight times as many, and seldom in any cache


def _suits(layer: WeightLayer) -> bool:
    steps = (layer.node.attributes.get(name, [1]) for name in ("strides", "dilations"))
    is_plain = layer.shape[2:] == (3, 3) and layer.groups == 1 == max(map(max, steps))
    return layer.is_integer and is_plain and winograd.is_exact(layer.weights())


@functools.lru_cache(maxsize=256)
def _runs_and_vectors(positions: Shape, lanes: int) -> tuple[int, float]:
    """Count the runs and the vectors. A group of one vector is bound by its loads."""
    groups = winograd.groups_of(positions, lanes)
    vectors = (ceil_div(sum(run[-1] for run in group), lanes) for group in groups)
    return sum(map(len, groups)), sum(max(count, 2) for count in vectors)


def _cycles(layer: WeightLayer, positions: Shape, target: Target) -> float:
    if (
        len(positions) != 3
        or is_symbolic(*positions)
        or not target.is_x86
        or not layer.derived(_suits)
    ):
        return math.inf
    runs, vectors = _runs_and_vectors(positions, target.lanes)
    inputs, outputs = layer.shape[1], round_up(layer.channels, STRIP)
    weights = PLACES * outputs * inputs
    transforms = runs * (inputs * 70 + outputs * 130) * (1 if target.quick_shuffles else 1.5)
    memory = 2 * weights / _WEIGHT_BYTES_A_CYCLE  # of which a part is never hidden
    return float(max(vectors * weights * 0.27 + transforms + memory / 4, memory))


def _packed(layer: WeightLayer) -> View:
    return winograd.pack_transformed(layer.weights())


def _lower(lowering: Lowering, layer: WeightLayer, x: Activations) -> Expression:
    window, layout = window_of(lowering, layer.node, (3, 3)), image_layout(4)
    images, shape = lowering.store(x.values, x.dtype, layout), lowering.shape(layer.node.outputs[0])
    images = images if images.strides[-1] == 1 else lowering.copy(images, layout)
    assert x.zero_point is not None
    zero = constant(x.zero_point) if isinstance(x.zero_point, np.ndarray) else x.zero_point

    def calls(epilogue: tuple[Epilogue, list[Argument]], threads: int, target: Target) -> Work:
        lowering.packed.append(weights := layer.shared(_packed))
        return winograd.winograd_work(
            images, zero, weights, layer.channels, window, epilogue, threads, target
        )

    sums = lowering.defer(Fused(lowering, shape, layout, calls, takes_bias=False))
    return less_zero_point(sums, 1, layer.totals, x.dtype, x.zero_point, lowering.target)


FAMILY = Family(WinogradKernel.family, functools.partial(convolution_check, True), _cycles, _lower)
