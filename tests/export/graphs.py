"""Looking into ONNX files with ONNX's own tools."""

from collections import Counter

import onnx
import torch
from torch.utils._pytree import tree_leaves

from recipemgr.utils.onnx_runtime import int8_overflows, onnxruntime, open_session
from tests.quantization.nets import call, distance


def operations(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def optimized(path):
    """The operations that ONNX Runtime really runs."""
    options = onnxruntime().SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = f"{path}.optimized", 3
    onnxruntime().InferenceSession(path, options, ["CPUExecutionProvider"])
    return operations(f"{path}.optimized")


def weights(path):
    arrays = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}
    return {name: torch.tensor(array) for name, array in arrays.items() if name.endswith("weight")}


def interface(path):
    graph = onnx.load(path).graph
    return {
        value.name: [d.dim_param or d.dim_value for d in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.output)
    }


def error(model, path, x, is_guarded=True):
    """Of the worst output, for a valid file of standard operations."""
    onnx.checker.check_model(path, full_check=True)
    assert [entry.domain for entry in onnx.load(path).opset_import] == [""]
    # Where the kernels would overflow, the file runs node by node.
    session = open_session(path, optimized=is_guarded or not int8_overflows())
    feeds = {
        own.name: t.numpy() for own, t in zip(session.get_inputs(), tree_leaves(x), strict=False)
    }
    wanted, got = call(model.eval(), x), [*map(torch.from_numpy, session.run(None, feeds))]
    return max(distance(*p) for p in zip(tree_leaves(wanted), got, strict=True))
