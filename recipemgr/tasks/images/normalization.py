"""Weights that do not say how their images were normalized: testing our guess, and marking it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.factories import is_factory
from recipemgr.tasks.images.classifier import Classifier
from recipemgr.tasks.images.preprocessing import Preprocessing

_USUAL = (
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ((0.5,) * 3, (0.5,) * 3),
    ((0.0,) * 3, (1.0,) * 3),
    ((0.0,) * 3, (1 / 255,) * 3),
)
_CLEARLY_BETTER = 0.5  # of the guess's misfit


def is_guessed(found: Classifier, pretrained: bool, flags: Mapping[str, Any]) -> bool:
    """Tell whether neither the weights nor the user have stated the normalization."""
    if (flags.get("rgb_mean") is None) != (flags.get("rgb_std") is None):
        raise UserError("give both `rgb_mean` and `rgb_std`, or neither")
    if pretrained or flags.get("rgb_mean") is not None:
        return False
    if (stored := found.checkpoint.preprocessing) is not None:
        return "assumed" in stored
    is_from_timm = is_factory(found.arch_key) and hasattr(found.model, "pretrained_cfg")
    return bool(found.checkpoint.state_dict) or not is_from_timm


def marked_as_guess(preprocessing: Preprocessing, calibrated: bool) -> dict[str, Any]:
    """Store a preprocessing so that no program takes its normalization for the model's own."""
    fields = dataclasses.asdict(preprocessing)
    assumed = {name: fields[name] for name in ("rgb_mean", "rgb_std")}
    return fields | dict.fromkeys(assumed) | {"assumed": assumed | {"calibrated": calibrated}}


@torch.no_grad()
def check_guess(found: Classifier, images: Tensor, labels: Tensor | None) -> None:
    """Refuse the guess if another usual normalization suits the model clearly better.

    The evidence is its errors on labels, or else the statistics of its first batch norm.
    Both have a floor, as a ratio of small figures is noise.
    """
    channels, own = images.shape[1], found.preprocessing

    def planes(values: tuple[float, ...]) -> Tensor:
        return torch.tensor(values[:channels]).view(-1, 1, 1)

    pixels = images * planes(own.rgb_std) + planes(own.rgb_mean)
    misfits = {
        (mean, std): _misfit(found.model, (pixels - planes(mean)) / planes(std), labels)
        for mean, std in _USUAL
    }
    mean, std = min(misfits, key=misfits.__getitem__)
    if misfits[mean, std] < _CLEARLY_BETTER * _misfit(found.model, images, labels):
        shown = [" ".join(f"{value:.4g}" for value in values) for values in (mean, std)]
        raise UserError(
            "the weights do not say how images are normalized, and the usual way does not suit "
            f"them. Give `rgb_mean` and `rgb_std` as in training, perhaps {shown[0]} and {shown[1]}"
        )


def _misfit(model: nn.Module, images: Tensor, labels: Tensor | None) -> float:
    if labels is not None:
        return float((model(images).argmax(1) != labels).float().mean()) + 0.1
    norm = next((m for m in model.modules() if isinstance(m, nn.BatchNorm2d)), None)
    if norm is None or not norm.num_batches_tracked:
        return 0.0
    seen: list[Tensor] = []
    with norm.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        model(images)
    assert norm.running_mean is not None and norm.running_var is not None
    variance, mean = torch.var_mean(seen[0], (0, 2, 3))
    shifts = (mean - norm.running_mean).abs() / (norm.running_var + norm.eps).sqrt()
    ratios = ((variance + norm.eps) / (norm.running_var + norm.eps)).log().abs() / 2
    return float((shifts + ratios).median()) + 0.2
