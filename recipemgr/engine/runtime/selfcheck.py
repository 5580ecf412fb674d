"""Each family of kernels is compared with numpy, once, before it first runs a user's model.

Some targets have only run under emulation, and a release of LLVM may change what it generates.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from concurrent.futures import Executor

import numpy as np
import onnx.parser
from onnx import numpy_helper

from recipemgr.engine.graph.reading import Graph
from recipemgr.engine.graph.shapes import ShapeInfo, TensorType
from recipemgr.engine.kernels.elementwise import ElementwiseKernel
from recipemgr.engine.kernels.packing import ENCODINGS, Encoding
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Array
from recipemgr.engine.planning.memory import Workspace
from recipemgr.engine.planning.plans import Planner
from recipemgr.errors import warn

_CHANNELS, _SIZE = 8, 11


@functools.cache
def passes(family: str, target: Target) -> bool:
    """Whether the kernels of that name give what numpy does. If not, this warns."""
    encoding = next((encoding for encoding in ENCODINGS if encoding.name == family), None)
    ours, expected = (
        _elementwise(target)
        if family == ElementwiseKernel.family
        else _convolution(encoding, target)
    )
    tolerance = 1e-4 if expected.dtype.kind == "f" else 0
    if np.allclose(ours, expected, tolerance, tolerance):
        return True
    warn(
        f"the engine's {family} kernels give wrong results on this CPU ({target.name}), "
        "so ONNX Runtime takes their place. Please report this"
    )
    return False


def _convolution(encoding: Encoding | None, target: Target) -> tuple[Array, Array]:
    """Depthwise, if there is no encoding. Integers are extreme, so that a saturated sum shows."""
    random, groups = np.random.default_rng(0), 1 if encoding else _CHANNELS
    x = random.choice([0, 3, 255, 255], (1, _CHANNELS, _SIZE, _SIZE)).astype(np.uint8)
    weights = random.choice([-128, -5, 0, 0, 127], (_CHANNELS, _CHANNELS // groups, 3, 3))
    padded = np.pad(x[0].astype(int) - 3, [(0, 0), (1, 1), (1, 1)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
    sums = np.einsum("chwyx,mcyx->mhw" if encoding else "mhwyx,mcyx->mhw", patches, weights)[None]
    window = f"<pads = [1, 1, 1, 1], group = {groups}>"
    if not encoding or not encoding.is_integer:
        nodes, constants = f"y = Conv {window} (x, w)", {"w": weights.astype(np.float32)}
        return _run(nodes, x - np.float32(3), constants, encoding, target), sums
    nodes = f"""sums = ConvInteger {window} (x, w, zero)
        real = Cast <to = 1> (sums)
        y = QuantizeLinear(real, scale, zero)"""
    constants = {"w": weights.astype(np.int8), "zero": np.array(3, np.uint8)}
    constants["scale"] = np.array(1024, np.float32)
    codes = np.clip(np.rint(sums / 1024) + 3, 0, 255).astype(int)
    return _run(nodes, x, constants, encoding, target), codes


def _elementwise(target: Target) -> tuple[Array, Array]:
    x = np.random.default_rng(0).standard_normal((2, 21, 21), np.float32)
    powers = np.exp(np.tanh(x @ x))
    nodes = "product = MatMul(x, x) bounded = Tanh(product) y = Softmax(bounded)"
    return _run(nodes, x, {}, None, target), powers / powers.sum(axis=-1, keepdims=True)


def _run(
    nodes: str, x: Array, constants: Mapping[str, Array], encoding: Encoding | None, target: Target
) -> Array:
    model = onnx.parser.parse_model(f'<opset_import: ["": 13]> check (x) => (y) {{ {nodes} }}')
    model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in constants.items())
    planner = Planner(Graph(model), target, 1, everything=True)
    for layer in planner.layers.values() if encoding else ():
        layer.entries = {e: count for e, count in layer.entries.items() if e == encoding}
    plan = planner.plan(ShapeInfo(planner.graph, {"x": TensorType(x.dtype, x.shape)}), 1)
    return plan.run({"x": x}, Workspace(plan.arena.size, plan.arena.scratch, 1), Executor())["y"]
