"""Comparing an exported graph with the model that it came from."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from recipemgr.errors import UserError
from recipemgr.export.runtime import Session
from recipemgr.export.signature import FlatModel
from recipemgr.quantization import is_quantized, suspended

_FLOAT_TOLERANCE = 1e-3


class Agreement(NamedTuple):
    """The relative L2 error of one output, and the most that it may be."""

    error: float
    tolerance: float
    output: str


def check(
    flat: FlatModel, graph: bytes, batches: Sequence[Mapping[str, Tensor]], names: Sequence[str]
) -> Agreement:
    """The output that comes nearest to its tolerance. Raises if that is beyond it."""
    try:
        session = Session(graph)
        results = [session.run(inputs) for inputs in batches]
    except Exception as error:  # its exceptions have no other common base
        raise UserError(
            f"nothing was written: ONNX Runtime cannot run the export: {error}"
        ) from error
    found: list[Agreement] = []
    for inputs, got in zip(batches, results, strict=True):
        wanted = flat.run(inputs)
        errors = map(relative_error, wanted, got)
        found += map(Agreement, errors, _tolerances(flat, inputs, wanted), names)
    worst = max(found, key=lambda agreement: agreement.error / agreement.tolerance)
    if worst.error > worst.tolerance:
        raise UserError(
            f"nothing was written: ONNX Runtime and PyTorch differ in {worst.output!r} by a "
            f"relative error of {worst.error:.3g}, where {worst.tolerance:.3g} is allowed. In eval "
            "mode, the model must give the same result on every call, and while it is traced"
        )
    return worst


def _tolerances(
    flat: FlatModel, inputs: Mapping[str, Tensor], wanted: Sequence[Tensor]
) -> list[float]:
    """The relative error allowed for each output.

    In a quantized model, one value that rounds the other way changes all roundings after it, so
    two correct kernels can differ by 1.4 times the quantization error itself.
    """
    if not is_quantized(flat):
        return [_FLOAT_TOLERANCE] * len(wanted)
    with suspended(flat):
        own = map(relative_error, wanted, flat.run(inputs))
    return [2 * min(error, 0.45) + 0.01 for error in own]


def relative_error(wanted: Tensor, got: Tensor) -> float:
    if wanted.shape != got.shape:
        return math.inf
    wanted, got = wanted.double(), got.double()
    gap = (got - wanted).masked_fill(got == wanted, 0).norm()  # equal infinities are no gap
    size = wanted.nan_to_num(0, 0, 0).norm()
    return 0.0 if gap == 0 else float(torch.nan_to_num(gap / size, math.inf, math.inf))
