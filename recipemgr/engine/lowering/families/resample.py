"""The family that changes the spacing of pixels, for upsampling and for strided convolutions."""

from __future__ import annotations

import numpy as np

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.kernels.resample import REPEATS, ResampleKernel
from recipemgr.engine.kernels.sizes import exact_quotient
from recipemgr.engine.lowering.context import Lowering, Value
from recipemgr.engine.lowering.family import Check, Family
from recipemgr.engine.lowering.movement import rearranged
from recipemgr.engine.lowering.resampling import upsampled

_REPEATING_MODES = ((b"asymmetric", b"floor"), (b"half_pixel", b"round_prefer_floor"))


def _resize(lowering: Lowering, node: Node) -> Value:
    """Lower nearest-neighbour upsampling, in which each pixel is repeated."""
    source, shape = lowering.shape(node.inputs[0]), lowering.shape(node.outputs[0])
    scales, attributes = lowering.static(node, 2, default=np.empty(0)), node.attributes
    position = attributes.get("coordinate_transformation_mode", b"half_pixel")
    rounding = attributes.get("nearest_mode", b"round_prefer_floor")
    # With scales, a symbolic size of the output may go by the name of one that it must equal.
    repeats = (
        [*map(int, scales)]
        if len(scales) == len(shape)
        else [exact_quotient(*pair) or 0 for pair in zip(shape, source, strict=True)]
    )
    if (
        lowering.info.graph.opset < 11
        or attributes.get("mode", b"nearest") != b"nearest"
        or (position, rounding) not in _REPEATING_MODES
        or (scales % 1).any()
        or len(source) < 3
        or shape[:2] != source[:2]
        or not set(repeats) <= set(REPEATS)
    ):
        raise Unsupported("only nearest upsampling by 2, 4 or 8 is built in")
    return rearranged(lowering, node, lambda view: upsampled(lowering, view, shape, repeats))


def _check() -> Check:
    x = np.random.default_rng(0).integers(256, size=(1, 2, 3, 37), dtype=np.uint8)
    scales = np.array([1, 1, 2, 2], np.float32)
    return Check('y = Resize(x, "", s)', {"x": x}, {"s": scales}, x.repeat(2, 2).repeat(2, 3))


FAMILY = Family(ResampleKernel.family, _check, rules={"Resize": _resize})
