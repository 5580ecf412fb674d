"""Running one node in ONNX Runtime, the one authority on constants and shapes.

The engine promises ONNX Runtime's results. The onnx package's reference operators and shape
inference differ from it in corners, so whatever is worked out before a run is asked of it.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.kernels.views import Array, Shape
from recipemgr.utils.onnx_runtime import open_session

_WINDOWS = ("AveragePool", "Conv", "ConvInteger", "ConvTranspose", "LpPool", "MaxPool")


def folded(node: Node, values: Mapping[str, Array], opset: int) -> list[Array] | None:
    """Compute a node's outputs from its inputs, or return None to leave that to the run."""
    if node.op == "Constant" and "value" in node.attributes:
        return [numpy_helper.to_array(node.attributes["value"])]
    return _run(node, values, opset) if is_foldable(node) else None


def is_foldable(node: Node) -> bool:
    """Tell what may be computed before a run. A dequantizer stays, to mark integer inputs."""
    return node.is_standard and node.is_repeatable and node.op != "DequantizeLinear"


def output_shapes(node: Node, samples: Mapping[str, Array], opset: int) -> list[Shape] | None:
    """Find the shapes of a node's outputs by running it on ``samples`` of its inputs.

    A convolution or a pool is given a batch of no images, which takes no time.
    """
    if node.op not in _WINDOWS:
        outputs = _run(node, samples, opset)
        return outputs and [output.shape for output in outputs]  # type: ignore[return-value]
    images = samples[node.inputs[0]]
    if _has_odd_window(node, samples):
        return None
    outputs = _run(node, {**samples, node.inputs[0]: images[:0]}, opset)
    return outputs and [(len(images), *output.shape[1:]) for output in outputs]  # type: ignore[return-value]


def _has_odd_window(node: Node, samples: Mapping[str, Array]) -> bool:
    """Tell whether the standard leaves open which inputs a window covers."""
    sizes, attributes = samples[node.inputs[0]].shape[2:], node.attributes
    kernel = attributes.get("kernel_shape") or samples[node.inputs[1]].shape[2:]
    dilations = attributes.get("dilations", [1] * len(sizes))
    mode = attributes.get("auto_pad", b"NOTSET")
    if node.op == "ConvTranspose" or mode.startswith(b"SAME"):
        return node.op != "ConvTranspose" and max(dilations, default=1) > 1
    pads = [] if mode == b"VALID" else attributes.get("pads", [])
    return any(
        (taps - 1) * dilation >= size + sum(pads[axis :: len(sizes)])
        for axis, (size, taps, dilation) in enumerate(zip(sizes, kernel, dilations, strict=False))
    )


def _run(node: Node, values: Mapping[str, Array], opset: int) -> list[Array] | None:
    dtypes = tuple(values[name].dtype if name else None for name in node.inputs)
    feeds = {f"in{number}": values[name] for number, name in enumerate(node.inputs) if name}
    try:
        outputs: list[Any] = _session(node.signature, dtypes, opset).run(None, feeds)
    except MemoryError:
        raise
    except Exception:  # the inputs do not fit, or are of a type that numpy lacks
        return None
    return outputs if all(isinstance(output, np.ndarray) for output in outputs) else None


@functools.lru_cache(maxsize=256)
def _session(signature: bytes, dtypes: tuple[np.dtype[Any] | None, ...], opset: int) -> Any:
    node = onnx.NodeProto.FromString(signature)
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
        for name, dtype in zip(node.input, dtypes, strict=True)
        if dtype is not None
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    model = helper.make_model_gen_version(
        helper.make_graph([node], "node", inputs, outputs),
        opset_imports=[helper.make_opsetid("", opset)],
    )
    return open_session(model.SerializeToString(), optimized=False)
