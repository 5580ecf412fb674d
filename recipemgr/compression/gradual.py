"""Training recipes from measurements: for a speed-up, or for an overall sparsity."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import nn

from recipemgr.compression import search as goals
from recipemgr.compression import sensitivity as harm
from recipemgr.compression.candidates import Workshop
from recipemgr.compression.eligibility import Layers
from recipemgr.compression.latency import RUNTIME_NAMES
from recipemgr.compression.plan import UNSTRUCTURED, Allocation, Cut, Option, least_harmful
from recipemgr.compression.progress import Progress
from recipemgr.compression.recipe_text import training_draft
from recipemgr.compression.samples import Samples, variances

_LEAST_SHARE = 1 / 3  # of an even share of the weights that are kept
_CHOICES = 200


def share_out(
    model: nn.Module, layers: Layers, sparsity: float, loader: Iterable[Any], progress: Progress
) -> dict[str, float]:
    """A sparsity for each pruned layer, so that the whole has ``sparsity``.

    The model must be in eval mode, and is left as it was.
    """
    samples = Samples.draw(model, loader)
    harm.check_variances(spreads := variances(samples.outputs(model)))
    advance = progress.counter("Measuring the harm of pruning each layer", len(layers.pruned))
    wanted = dict.fromkeys(layers.pruned, (UNSTRUCTURED,))
    harms = harm.pruning_harms(model, samples, spreads, wanted, advance)

    kept = layers.size(layers.pruned) - sparsity * layers.size(layers.sizes)
    densities = np.geomspace(_LEAST_SHARE * kept / layers.size(layers.pruned), 0.999, _CHOICES)
    sparsities, options = (1 - densities).tolist(), {}
    for name in layers.pruned:
        # A layer that the batches never reach does no harm.
        curve = np.zeros(_CHOICES)
        if name in harms:
            curve = harm.interpolated(UNSTRUCTURED, harms[name][UNSTRUCTURED], sparsities)
        each = zip(sparsities, densities * layers.sizes[name], curve, strict=True)
        options[name] = [Option(Cut(UNSTRUCTURED, s), cost, lost) for s, cost, lost in each]

    # The choices are in steps, so all are scaled to keep just the number that was asked for.
    chosen = least_harmful(options, kept)
    scale = kept / sum(option.cost for option in chosen.values())
    return {n: max(1 - float(scale * o.cost) / layers.sizes[n], 0.0) for n, o in chosen.items()}


def for_speedup(
    workshop: Workshop, speedup: float, epochs: int, *, quantize: bool, trained: bool
) -> tuple[Allocation, str]:
    """The allocation that ``compress`` would choose, and the recipe that trains towards it."""
    bases = [route for route in workshop.bases if route.base.quantized or not quantize]
    allocation = goals.for_speedup(workshop, speedup, bases)
    heading = (
        f"Trains towards {workshop.label(allocation)}. Where this was written, such a model was at "
        f"least {speedup:g} times as fast in {RUNTIME_NAMES[workshop.runtime]} as the dense float "
        "one in ONNX Runtime."
    )
    held = [name for name in workshop.sparse_weights if name not in allocation.cuts]
    return allocation, training_draft(workshop.targets, allocation, epochs, trained, heading, held)
