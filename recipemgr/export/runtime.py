"""Running an exported file in ONNX Runtime, and timing it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from recipemgr.errors import require
from recipemgr.utils.files import StrPath
from recipemgr.utils.onnx_runtime import open_session
from recipemgr.utils.timing import in_turns

__all__ = ["Session", "int8_overflows", "latency"]


class Session:
    """An ONNX file that is called like a model. It runs in ONNX Runtime, on the CPU.

    Call it with tensors, in the order of the file's inputs or by name. It returns a tensor, or
    a tuple if the file has several outputs. ONNX Runtime's other options keep their defaults.

    Args:
        model: The path of an ONNX file, or its bytes.
        threads: The number of threads that one operator may use.

    Raises:
        UserError: If the ``onnx`` extra is not installed.

    Example:
        >>> logits = Session("model.onnx")(torch.randn(8, 3, 224, 224))  # doctest: +SKIP
    """

    def __init__(self, model: StrPath | bytes, threads: int = 1) -> None:
        self._session = open_session(model, threads)
        self._input_names = [value.name for value in self._session.get_inputs()]

    def run(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """Run the file once.

        Args:
            inputs: A tensor for each of the file's inputs, by name.

        Returns:
            All outputs, in the file's order.
        """
        feed = {name: tensor.numpy(force=True) for name, tensor in inputs.items()}
        return [torch.from_numpy(output) for output in self._session.run(None, feed)]

    def __call__(self, *inputs: Tensor, **named: Tensor) -> Any:
        """The output, or a tuple if there are several."""
        outputs = self.run(dict(zip(self._input_names, inputs, strict=False)) | named)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


@functools.cache
def int8_overflows() -> bool:
    """Test whether ONNX Runtime's INT8 kernels can overflow on this CPU.

    On x86 without VNNI they add two products of uint8 and int8 in 16 bits. ``export_onnx``
    then stores the layers at risk in a form that avoids those kernels.

    Returns:
        True if a product of the largest values comes out wrong.

    Raises:
        UserError: If the ``onnx`` extra is not installed.

    Example:
        >>> int8_overflows()  # doctest: +SKIP
        False
    """
    product = require("onnx.parser", "onnx").parse_model("""
        <ir_version: 8, opset_import: ["": 13]>
        product (uint8[4, 4] a, int8[4, 4] b) => (int32[4, 4] c) { c = MatMulInteger(a, b) }
    """)
    a, b = torch.full((4, 4), 255, dtype=torch.uint8), torch.full((4, 4), 127, dtype=torch.int8)
    return bool((Session(product.SerializeToString())(a, b) != 4 * 255 * 127).any())


@torch.no_grad()
def latency(function: Callable[..., object], *inputs: Tensor, seconds: float = 0.3) -> float:
    """Time a model or a ``Session``, without gradients and after warming it up.

    Args:
        function: What to call.
        *inputs: Its arguments.
        seconds: How long to keep calling it. It is called at least five times.

    Returns:
        The median time of one call, in seconds.

    Example:
        >>> latency(torch.nn.Linear(8, 8), torch.randn(1, 8), seconds=0.01) < 1
        True
    """
    return in_turns([functools.partial(function, *inputs)], seconds)[0]
