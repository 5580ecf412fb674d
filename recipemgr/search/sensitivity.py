"""Sharing out a sparsity between layers, by what pruning each one alone does to the outputs.

The harm is -log of the correlation between the pruned model's logits and the dense one's. It
forgives a change of scale or offset, which training soon undoes; it grows without bound as a
layer is cut through; and over layers it roughly adds up.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.names import Targets
from recipemgr.search.eligibility import Layers

# Densities are probed from a third of the even share, which is the least a layer gets, upwards.
_PROBES, _LEAST, _MOST_PROBED = 5, 1 / 3, 0.7
_CHOICES = 400  # densities to choose from, between those probed


def measurements(layers: Layers) -> int:
    return _PROBES * len(layers.pruned)


@torch.no_grad()
def share_out(
    model: nn.Module,
    layers: Layers,
    sparsity: float,
    batches: Sequence[Tensor],
    on_measurement: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """A sparsity for each pruned layer of a classifier, so that the whole has ``sparsity``.

    The model must be in eval mode, and is left as it was.
    """
    dense = _logits(model, batches)
    if not 0 < dense.norm() < math.inf:
        raise UserError("nothing to measure: the outputs are not finite, or alike for all images")
    sizes = np.array([layers.sizes[name] for name in layers.pruned])
    kept = sizes.sum() - sparsity * layers.size(layers.sizes)
    probed = np.geomspace(_LEAST * kept / sizes.sum(), _MOST_PROBED, _PROBES)
    choices = np.geomspace(probed[0], 1, _CHOICES)

    parameters, harms = Targets(model).parameters, []
    for name in layers.pruned:
        measured = []
        for density in probed:
            measured.append(
                _harm(dense, _logits_if_pruned(model, batches, parameters[name], density))
            )
            on_measurement()
        harms.append(_interpolated(probed, measured, choices))
    densities = _least_harmful(np.array(harms), choices, sizes, kept)
    return dict(zip(layers.pruned, (1 - densities).tolist(), strict=True))


def _logits(model: nn.Module, batches: Sequence[Tensor]) -> Tensor:
    """Centred over classes, which softmax does too, and over images."""
    logits = torch.cat([model(images) for images in batches]).double()
    logits = logits - logits.mean(1, keepdim=True)
    return (logits - logits.mean(0)).flatten()


def _logits_if_pruned(
    model: nn.Module, batches: Sequence[Tensor], weight: Tensor, density: float
) -> Tensor:
    saved, magnitudes = weight.clone(), weight.float().abs()
    rank = max(1, round((1 - density) * weight.numel()))
    try:
        weight.masked_fill_(magnitudes <= magnitudes.flatten().kthvalue(rank).values, 0)
        return _logits(model, batches)
    finally:
        weight.copy_(saved)


def _harm(dense: Tensor, pruned: Tensor) -> float:
    correlation = float(torch.cosine_similarity(dense, pruned, dim=0).nan_to_num())
    return -math.log(min(max(correlation, 1e-3), 1 - 1e-12))


def _interpolated(
    probed: NDArray[np.float64], harms: Sequence[float], densities: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Geometrically between the probes, and down to nothing at a density of 1."""
    falling = np.maximum.accumulate(harms[::-1])[::-1]
    between = np.exp(np.interp(np.log(densities), np.log(probed), np.log(falling)))
    # The squares of the smallest weights add up to the cube of their number.
    fading: NDArray[np.float64] = np.minimum(1, (1 - densities) / (1 - probed[-1])) ** 3
    return fading * between


def _least_harmful(
    harms: NDArray[np.float64], choices: NDArray[np.float64], sizes: NDArray[np.int64], kept: float
) -> NDArray[np.float64]:
    """The densities that keep ``kept`` weights: each layer pays one price for what it keeps."""

    def chosen(log_price: float) -> NDArray[np.float64]:
        costs = harms + math.exp(log_price) * np.outer(sizes, choices)
        return np.asarray(choices[costs.argmin(1)])

    cheap, dear = -80.0, 20.0
    for _ in range(50):
        middle = (cheap + dear) / 2
        cheap, dear = (middle, dear) if chosen(middle) @ sizes > kept else (cheap, middle)
    more, fewer = chosen(cheap), chosen(dear)
    share = float(kept - fewer @ sizes) / max(float((more - fewer) @ sizes), 1e-9)
    return fewer + min(share, 1) * (more - fewer)
