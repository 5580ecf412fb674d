"""Whether a graph gets a token plan: it must be a transformer, gain by it, and find it sound."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import suppress

import numpy as np
import onnx.parser
from onnx import numpy_helper

from recipemgr.engine.graph.layers import CONVOLUTIONS, WeightLayer, find_layers
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Graph, Unsupported
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.planning.memory import Workspaces
from recipemgr.engine.plans import Planner
from recipemgr.engine.tokens.plan import TokenPlan
from recipemgr.errors import warn

_AMX_SPARSITY = 0.7  # below which AMX's tiles, which ONNX Runtime uses, should be the faster

_CHECK = """<ir_version: 9, opset_import: ["": 18]> check (float[batch, length, 32] x) => (y, z) {
    %s
    h = MatMul(inputs, dense)  turned = Transpose <perm = [0, 2, 1]> (h)
    scores = MatMul(h, turned)  weights = Softmax(scores)  z = MatMul(weights, h)
    other = MatMul(inputs, sparse)  y = Add(h, other) }"""
_AS_FLOATS = "inputs = Identity(x)  dense = Mul(first, step)  sparse = Mul(second, step)"
_AS_INTEGERS = """codes = QuantizeLinear(x, one)  inputs = DequantizeLinear(codes, one)
    dense = DequantizeLinear(first, step)  sparse = DequantizeLinear(second, step)"""


class FasterInRuntime(Unsupported):
    """The graph is a transformer that ONNX Runtime should run whole, with no plan for any shape."""


def token_plan(planner: Planner, threads: int, skip_padding: bool) -> TokenPlan:
    """Make the token plan of the planner's graph.

    Raises:
        Unsupported: If it should have none.
    """
    graph, target = planner.graph, planner.target
    layers = with_offset_layers(graph, planner.layers)
    sizes = [math.prod(layer.shape) * layer.is_integer for layer in layers.values()]
    zeros = sum(size * layer.sparsity for size, layer in zip(sizes, layers.values(), strict=True))
    try:
        plan = TokenPlan(graph, layers, target, threads, skip_padding)
    except (Unsupported, MemoryError):
        raise
    except Exception as error:  # a fault of ours must not stop a valid file from running
        warn(
            f"the engine failed to plan this file for all shapes ({error!r}), so it plans each, "
            "and ONNX Runtime runs what that leaves"
        )
        raise Unsupported("the engine failed to plan it") from error
    if target.amx and not planner.everything and zeros < _AMX_SPARSITY * sum(sizes):
        raise FasterInRuntime("ONNX Runtime multiplies such dense layers faster, with AMX")
    if not passes(plan.body.lowering.is_quantized, target):
        raise Unsupported("the kernels for tokens failed their check")
    return plan


def with_offset_layers(graph: Graph, layers: Mapping[Node, WeightLayer]) -> dict[Node, WeightLayer]:
    """Read anew the Linear layers whose weights, less their zero point, do not fit int8."""
    found = dict(layers)
    for node in graph.nodes:
        layer = layers.get(node)
        is_wide = (
            layer.is_quantized and not layer.is_integer if layer else node.op == "MatMulInteger"
        )
        if is_wide and node.op not in CONVOLUTIONS and graph.is_constant(node.inputs[1]):
            with suppress(Unsupported):
                found[node] = WeightLayer(node, graph, may_offset=True)
    return found


@functools.cache
def passes(is_quantized: bool, target: Target) -> bool:
    """Tell whether a tiny transformer gives what numpy does. If not, this warns.

    Its integers are extreme, so that a saturated sum shows.
    """
    random, step = np.random.default_rng(0), np.float32(1e-5)
    x = random.choice(np.array([0, 3, 255, 255], np.float32), (2, 3 * target.lanes - 5, 32))
    first = random.choice([-128, -5, 127], (32, 16))
    second = first * (random.random((8, 1, 16)) < 0.3).repeat(4, axis=1).reshape(32, 16)
    h = x @ first * step
    powers = np.exp(h @ h.swapaxes(1, 2))
    y, z = h + x @ second * step, powers / powers.sum(axis=2, keepdims=True) @ h

    model = onnx.parser.parse_model(_CHECK % (_AS_INTEGERS if is_quantized else _AS_FLOATS))
    kind = np.int8 if is_quantized else np.float32
    constants = {"first": first.astype(kind), "second": second.astype(kind)}
    constants |= {"step": np.array(step), "one": np.ones((), np.float32)}
    model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in constants.items())
    graph = Graph(model)
    plan = TokenPlan(graph, find_layers(graph)[0], target)
    found = plan.run({"x": x}, Workspaces(1), Executor())
    rounding = np.abs(h).max() / 50 if is_quantized else 1e-3  # attention rounds to bytes
    if np.allclose(found["y"], y, 0, 1e-3) and np.allclose(found["z"], z, 0, rounding):
        return True
    warn(
        f"the engine's token kernels give wrong results on this CPU ({target.name}), "
        "so ONNX Runtime runs what the others cannot. Please report this"
    )
    return False
