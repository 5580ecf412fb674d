"""Shares a sparsity out among the layers, for a model that will be trained and must run fast.

The sensitivities and the solver are those of ``compress``. A layer's time is counted from its
multiplications and not measured, so that a seed repeats its result on any device.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import nn

from recipemgr.compression.plan import least_sensitive
from recipemgr.compression.sensitivity import (
    BLOCK4,
    UNSTRUCTURED,
    interpolated,
    pruning_sensitivities,
)
from recipemgr.model.calibration import Calibration, inputs_of, slice_batch
from recipemgr.model.multiplications import count_multiplications
from recipemgr.model.names import Targets
from recipemgr.model.outputs import Reference
from recipemgr.model.roles import roles_of
from recipemgr.utils.progress import Reporter

# A dense layer takes as long as a sparse one that keeps this share of its weights.
_DENSE_COSTS = {BLOCK4: 0.9, UNSTRUCTURED: 0.5}
_LOADING = 8  # fetching a weight takes as long as so many multiplications with it
_LEAST_SHARE = 1 / 3  # of the density that all layers have on average
_MOST_DENSITY = 0.25  # a model that keeps more gains little speed
_CHOICES = 60
_HELD_OUT = 0.25


def share_out_time(
    model: nn.Module,
    loader: Iterable[Any],
    sparsity: float,
    pattern: str,
    names: Sequence[str],
    min_weights: int = 0,
) -> dict[str, float]:
    """Choose the least harmful sparsities that are as fast as ``sparsity`` in every layer.

    Of the weights in ``names``, only those of the model's body are pruned, and those that stay
    dense are left out of the result. A body so small that ``sparsity`` would leave it fewer than
    ``min_weights`` is pruned less. The model must be in eval mode, and is left as it was.
    """
    targets, samples = (
        Targets(model),
        Calibration(model, list(loader), reporter=Reporter(quiet=True)),
    )
    fitting, held_out = samples.hold_out(math.ceil(sum(samples.sizes) * _HELD_OUT))
    first = inputs_of(model, slice_batch(model, samples.batches[0], slice(1)))
    body = {name: targets.prunable[name] for name in roles_of(targets).body if name in names}
    work = count_multiplications(model, first, body)
    wanted = {name: (pattern,) for name in body if work[name]}
    reference = Reference.of(held_out, "logits")
    probed = pruning_sensitivities(fitting, reference, wanted)

    size = sum(body[name].numel() for name in probed)
    density = max(1 - sparsity, min(min_weights / max(size, 1), _MOST_DENSITY))
    dense_cost = max(_DENSE_COSTS[pattern], 1.5 * density)
    densities = np.geomspace(_LEAST_SHARE * density, min(0.9 * dense_cost, 0.99), _CHOICES)
    sparsities = (1 - densities).tolist()
    times = {name: work[name] + _LOADING * body[name].numel() for name in probed}
    options = {
        name: (
            np.r_[densities, dense_cost] * time,
            np.r_[interpolated(pattern, probed[name][pattern], sparsities), 0],
        )
        for name, time in times.items()
    }
    chosen = least_sensitive(options, density * sum(times.values()))
    return {name: sparsities[index] for name, index in chosen.items() if index < _CHOICES}
