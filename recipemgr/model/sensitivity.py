"""How much a small change inside a model would move its outputs, from a few backward passes.

Take a random mix of the outputs, and multiply its gradient by the change. The mean square of that
product is the distance of ``model/outputs.py`` that the change causes, to first order. So the same
few gradients serve for every layer and every change, and the distances of layers add up.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from recipemgr.errors import UserError
from recipemgr.model.calibration import Calibration
from recipemgr.model.outputs import Metric, rows_of

PASSES, SAMPLES_A_PASS = 16, 4
# A confident classifier hardly reacts to a small change, but compression makes large ones.
TEMPERATURE = 2.0


def random_mixes(
    calibration: Calibration, metrics: Mapping[str, Metric], passes: int = PASSES
) -> Iterator[Tensor]:
    """Yield sums of the outputs with random weights, each for a few samples, to differentiate."""
    if not metrics:
        raise UserError(
            "nothing to measure: the model's outputs are not floats, not finite, or all zero"
        )
    random = torch.Generator().manual_seed(0)
    # A function of the user's may need its batches whole.
    pieces = calibration if calibration.function else calibration.in_batches_of(SAMPLES_A_PASS)
    stride = max(len(pieces.batches) // passes, 1)
    for batch in itertools.islice(itertools.cycle(pieces.batches[::stride]), passes):
        with calibration.inference(), torch.enable_grad():
            mix = torch.zeros(())
            for name, (rows, _) in rows_of(calibration, batch, calibration.output(batch)).items():
                if name in metrics and len(rows):
                    weights = torch.randn(rows.shape, generator=random).to(rows)
                    term = (metrics[name].whitened(rows, TEMPERATURE) * weights).sum()
                    mix = mix + term / math.sqrt(len(rows) * len(metrics))
        yield mix


def gradients_of(mix: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Differentiate a mix. A tensor that it does not depend on gets zeros."""
    if not mix.requires_grad:
        raise UserError("the sensitivity of a layer cannot be measured: no output has a gradient")
    gradients = torch.autograd.grad(mix, tensors, materialize_grads=True)
    return [gradient.to_dense().nan_to_num(0, 0, 0) for gradient in gradients]
