"""The family that evaluates any formula, and so runs all that no other family does."""

from __future__ import annotations

import numpy as np

from recipemgr.engine.kernels.elementwise import ElementwiseKernel
from recipemgr.engine.lowering.family import Check, Family


def _check() -> Check:
    x = np.random.default_rng(0).standard_normal((2, 21, 21), np.float32)
    powers = np.exp(np.tanh(x @ x))
    nodes = "product = MatMul(x, x) bounded = Tanh(product) y = Softmax(bounded)"
    return Check(nodes, {"x": x}, {}, powers / powers.sum(axis=-1, keepdims=True), tolerance=1e-4)


FAMILY = Family(ElementwiseKernel.family, _check)
