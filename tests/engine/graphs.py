"""Small ONNX models, and running them in the engine's kernels between guard pages."""

import copy
import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
from onnx import helper, numpy_helper

from recipemgr.engine.graph.reading import Graph
from recipemgr.engine.graph.shapes import ShapeInfo, TensorType
from recipemgr.engine.kernels.targets import host_targets
from recipemgr.engine.planning.general import GeneralPlan
from recipemgr.engine.planning.memory import Workspace
from recipemgr.engine.plans import Planner
from recipemgr.engine.runtime.programs import Program
from recipemgr.utils.onnx_runtime import open_session

HELPERS = ThreadPoolExecutor(2)
TARGETS = host_targets()
INTEGER_TARGETS = [target for target in TARGETS if target.dot]


class Net:
    """Builds a model: ``net.Relu(x)`` adds that node, and arrays become initializers."""

    def __init__(self, opset=18):
        self.opset, self.nodes, self.constants, self.feeds, self.axes = opset, [], [], {}, {}

    def input(self, array, axes=None):
        name = f"x{len(self.feeds)}"
        self.feeds[name], self.axes[name] = array, axes or array.shape
        return name

    def _name(self, value):
        if isinstance(value, str):
            return value
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{op}{len(self.nodes)}_{number}" for number in range(outputs)]
            node = helper.make_node(op, list(map(self._name, inputs)), names, **attributes)
            self.nodes.append(node)
            return names[0] if outputs == 1 else names

        return add

    def rounded(self, x, scale, zero):
        grid = np.float32(scale), zero
        return self.DequantizeLinear(self.QuantizeLinear(x, *grid), *grid)

    def model(self, *outputs):
        inputs = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), self.axes[n])
            for n, a in self.feeds.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)

    def save(self, path, *outputs):
        onnx.save(self.model(*outputs), path)
        return path


def sparse(random, shape, sparsity=0.9):
    weights = random.standard_normal(shape, np.float32) * (random.random(shape) >= sparsity)
    return weights / np.float32(np.sqrt(max(1, np.prod(shape[1:]) * (1 - sparsity))))


def guarded(size, at_end):
    """Bytes that touch a page which no access survives. As floats they are NaN."""
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    memory[:] = 0xFF
    for start in (0, mmap.PAGESIZE + pages):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[mmap.PAGESIZE + (pages - size) * at_end :][:size]


def plan_of(model, feeds, target=TARGETS[0], threads=1, family=None):
    """With every node in the engine that can run there, however slowly."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    planner = Planner(Graph(copy), target, threads, everything=True)
    for layer in planner.layers.values():
        layer.preferred_family = family
    return planner.plan(ShapeInfo(planner.graph, types_of(feeds)), threads)


def types_of(feeds):
    return {name: TensorType(array.dtype, array.shape) for name, array in feeds.items()}


def general_plan_of(model, target=TARGETS[0], threads=1):
    graph = Graph(onnx.ModelProto.FromString(model.SerializeToString()))
    declared = {
        value.name: (
            helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type),
            [d.dim_value or None for d in value.type.tensor_type.shape.dim],
        )
        for value in model.graph.input
    }
    return GeneralPlan(Planner(graph, target, threads, everything=True), declared, threads)


def run_plan(plan, model, feeds, threads=1):
    """Twice: with a guard page directly before each piece of memory, and directly after."""
    results = []
    for at_end in (False, True):
        workspace = Workspace(0, 0, threads)
        workspace.arena = guarded(plan.arena.size, at_end)
        workspace.scratch = [guarded(plan.arena.scratch, at_end) for _ in range(threads)]
        values = plan.run(feeds, workspace, HELPERS)
        results.append([values[output.name] for output in model.graph.output])
    for first, second in zip(*results, strict=True):
        np.testing.assert_array_equal(first, second)
    return results[0]


def in_kernels(model, feeds, target=TARGETS[0], threads=1, family=None):
    """The outputs, none of which ONNX Runtime had a part in."""
    plan = plan_of(model, feeds, target, threads, family)
    assert [type(stage) for stage in plan.stages] == [Program], list(plan.refused.values())
    return run_plan(plan, model, feeds, threads)


def in_runtime(model, feeds):
    """Unoptimized, so that each node does just what ONNX says."""
    return open_session(unsigned(model).SerializeToString(), optimized=False).run(None, feeds)


def unsigned(model):
    """Shift the weights of MatMulInteger to uint8, as without VNNI signed ones can overflow."""
    model = copy.deepcopy(model)
    stored = {t.name: t for t in model.graph.initializer if t.data_type == onnx.TensorProto.INT8}
    for number, node in enumerate(model.graph.node):
        if node.op_type == "MatMulInteger" and len(node.input) < 4 and node.input[1] in stored:
            x, weights, x_zero = [*node.input, ""][:3]
            codes, names = numpy_helper.to_array(stored[weights]), [f"u{number}", f"zero{number}"]
            arrays = codes.view(np.uint8) ^ 128, np.array(128, np.uint8)
            model.graph.initializer.extend(map(numpy_helper.from_array, arrays, names))
            node.input[:] = x, names[0], x_zero, names[1]
    return model


def assert_close(ours, theirs, tolerance=1e-5):
    for our, their in zip(ours, theirs, strict=True):
        assert (our.shape, our.dtype) == (their.shape, their.dtype)
        scale = max(1.0, np.abs(their[np.isfinite(their)]).max(initial=0))
        np.testing.assert_allclose(our * 1.0, their * 1.0, rtol=0, atol=tolerance * scale)
