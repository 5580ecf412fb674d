"""What a family of kernels tells the engine about itself.

A *family* is the kernels that one generator writes, under one name. Its module in
``lowering/families`` holds its cost, its tile, the packing of its weights, its lowering and its
self-check, and one line in that package's ``FAMILIES`` registers it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from recipemgr.engine.graph.layers import WeightLayer
from recipemgr.engine.kernels.epilogue import Epilogue, epilogue_of
from recipemgr.engine.kernels.formulas import Expression, Producer, Work
from recipemgr.engine.kernels.jit import Argument
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Array, Layout, Shape, View
from recipemgr.engine.lowering.context import Lowering
from recipemgr.engine.lowering.elementwise import Rule

MEMORY_BYTES_A_CYCLE = 16  # weights that are used once come no faster


class Activations(NamedTuple):
    """A layer's input. Floats have no zero point, and an integer operator's input no scale."""

    values: Expression
    dtype: np.dtype[np.generic]
    zero_point: View | Array | None = None
    scale: Array | None = None


class Check(NamedTuple):
    """A small graph that uses a family's kernels, and the result that numpy gives for it.

    Attributes:
        nodes: The nodes in ONNX's text format. They compute ``y`` from ``feeds`` and ``constants``.
        tolerance: How far the result may be off, both absolutely and relatively.
    """

    nodes: str
    feeds: Mapping[str, Array]
    constants: Mapping[str, Array]
    expected: Array
    tolerance: float = 0
    opset: int = 13


@dataclass(frozen=True, eq=False)
class Family:
    """A family of kernels, which may take layers with constant weights, other operators, or both.

    Attributes:
        name: What its kernels give as their ``family``, and a profile shows.
        check: Makes the graph that is run once on each CPU, before the family runs a model.
        cycles: Estimates a layer's time, given the shape of its output without the channels. It
            gives infinity for a layer that the family cannot run. The cheapest family gets it.
        lower: Gives a layer's sums of ``weight * (input - zero point)``, with no scale or bias.
            It may give None before it emits anything, and the next cheapest family is then asked.
        rules: The lowering of each other operator that the family runs, by the operator's name.
    """

    name: str
    check: Callable[[], Check]
    cycles: Callable[[WeightLayer, Shape, Target], float] = lambda *_: math.inf
    lower: Callable[[Lowering, WeightLayer, Activations], Expression | None] = lambda *_: None
    rules: Mapping[str, Rule] = field(default_factory=dict)


@dataclass(eq=False)
class Fused(Producer):
    """The result of a kernel whose ``calls`` take an epilogue, the threads and the target."""

    lowering: Lowering
    shape: Shape
    layout: Layout
    calls: Callable[[tuple[Epilogue, list[Argument]], int, Target], Work]
    takes_bias: bool

    def work(self, expression: Expression, output: View) -> Work:
        matrix = self.lowering.as_matrix(self.shape, self.layout)
        epilogue = epilogue_of(expression, output, matrix, self.takes_bias)
        return self.calls(epilogue, self.lowering.threads_for(output.size), self.lowering.target)


def convolution_check(is_integer: bool, is_depthwise: bool = False, size: int = 11) -> Check:
    """Make a check of a padded convolution. Its integers are extreme, so that saturation shows."""
    random, channels = np.random.default_rng(0), 8
    groups = channels if is_depthwise else 1
    x = random.choice([0, 3, 255, 255], (1, channels, size, size)).astype(np.uint8)
    weights = random.choice([-128, -5, 0, 0, 127], (channels, channels // groups, 3, 3))
    padded = np.pad(x[0].astype(int) - 3, [(0, 0), (1, 1), (1, 1)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
    sums = np.einsum(f"{'m' if is_depthwise else 'c'}hwyx,mcyx->mhw", patches, weights)[None]
    window = f"<pads = [1, 1, 1, 1], group = {groups}>"
    if not is_integer:
        feeds, constants = {"x": x - np.float32(3)}, {"w": weights.astype(np.float32)}
        return Check(f"y = Conv {window} (x, w)", feeds, constants, sums, tolerance=1e-4)
    nodes = f"""sums = ConvInteger {window} (x, w, zero)
        real = Cast <to = 1> (sums)
        scaled = Mul(real, scale)
        y = QuantizeLinear(scaled, one, zero)"""
    constants = {"w": weights.astype(np.int8), "zero": np.array(3, np.uint8)}
    # With a scale for each channel, models can use the very kernel that this compiles.
    constants["scale"] = np.full((channels, 1, 1), 1 / 1024, np.float32)
    constants["one"] = np.ones((), np.float32)
    return Check(nodes, {"x": x}, constants, np.clip(np.rint(sums / 1024) + 3, 0, 255))
