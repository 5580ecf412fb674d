"""Each family of kernels is compared with numpy, once, before it first runs a user's model.

Some targets have only run under emulation, and a release of LLVM may change what it generates.
"""

from __future__ import annotations

import functools
from concurrent.futures import Executor

import numpy as np
import onnx.parser
from onnx import numpy_helper

from recipemgr.engine.graph.reading import Graph
from recipemgr.engine.graph.shapes import ShapeInfo, TensorType
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Array
from recipemgr.engine.lowering.families import FAMILIES
from recipemgr.engine.lowering.family import Check
from recipemgr.engine.planning.memory import Workspace
from recipemgr.engine.plans import Planner
from recipemgr.errors import warn


@functools.cache
def passes(family: str, target: Target) -> bool:
    """Tell whether the kernels of that name give what numpy does. If not, this warns."""
    check = FAMILIES[family].check()
    if np.allclose(_run(check, family, target), check.expected, check.tolerance, check.tolerance):
        return True
    warn(
        f"the engine's {family} kernels give wrong results on this CPU ({target.name}), "
        "so ONNX Runtime takes their place. Please report this"
    )
    return False


def _run(check: Check, family: str, target: Target) -> Array:
    header = f'<opset_import: ["": {check.opset}]> check ({", ".join(check.feeds)}) => (y)'
    model = onnx.parser.parse_model(f"{header} {{ {check.nodes} }}")
    model.graph.initializer.extend(
        numpy_helper.from_array(array, name) for name, array in check.constants.items()
    )
    planner = Planner(Graph(model), target, 1, everything=True)
    for layer in planner.layers.values():
        layer.preferred_family = family
    types = {name: TensorType(x.dtype, x.shape) for name, x in check.feeds.items()}
    plan = planner.plan(ShapeInfo(planner.graph, types), 1)
    workspace = Workspace(plan.arena.size, plan.arena.scratch, 1)
    return plan.run(check.feeds, workspace, Executor())["y"]
