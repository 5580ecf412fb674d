"""Loss and accuracy on held-out images."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.calling import evaluating

_MOST_HELD = 2**16  # logits that may wait to be scored together


@dataclass(frozen=True)
class Scores:
    """What ``evaluate`` returns.

    Attributes:
        loss: The mean cross-entropy.
        top1: The percentage of images whose class gets the highest score.
        top5: The percentage whose class is among the five highest.
        count: The number of images.

    Example:
        >>> Scores(loss=0.1, top1=97.5, top5=100.0, count=40).top1
        97.5
    """

    loss: float
    top1: float
    top5: float
    count: int

    @classmethod
    def of(cls, totals: Tensor) -> Scores:
        """The means of what ``totals`` returns.

        :meta private:
        """
        loss, top1, top5, count = totals.tolist()
        if not count:
            raise UserError("there are no images to evaluate on")
        return cls(loss / count, 100 * top1 / count, 100 * top5 / count, int(count))


def evaluate(model: Callable[[Tensor], Any], loader: Iterable[tuple[Tensor, Tensor]]) -> Scores:
    """Measure the loss and accuracy of a classifier.

    Args:
        model: A module, or any function from images to logits, such as an ONNX ``Session``.
            A module runs in eval mode, and then gets its mode back.
        loader: Batches of (images, labels), on the model's device.

    Returns:
        The mean loss, and top-1 and top-5 accuracy in percent.

    Raises:
        UserError: The loader gives no images.

    Example:
        >>> logits, labels = torch.eye(4), torch.tensor([0, 1, 2, 0])
        >>> evaluate(nn.Identity(), [(logits, labels)]).top1
        75.0
    """
    return Scores.of(totals(model, loader))


@torch.no_grad()
def totals(model: Callable[[Tensor], Any], loader: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """The sums of loss, top-1 hits, top-5 hits and images, which ranks can add up."""
    sums: list[Tensor] = []
    waiting: list[tuple[Tensor, Tensor]] = []  # small batches are scored together, which is faster
    count = held = 0
    with evaluating(model) if isinstance(model, nn.Module) else nullcontext():
        for images, labels in loader:
            logits = torch.as_tensor(model(images)).float()
            waiting.append((logits, labels))
            count, held = count + len(labels), held + logits.numel()
            if held >= _MOST_HELD:
                sums.append(_sums(waiting))
                waiting, held = [], 0
    if waiting:
        sums.append(_sums(waiting))
    summed = torch.stack(sums).cpu().double().sum(0).tolist() if sums else [0, 0, 0]
    return torch.tensor([*summed, count], dtype=torch.float64)


def _sums(batches: list[tuple[Tensor, Tensor]]) -> Tensor:
    logits, labels = map(torch.cat, zip(*batches, strict=True))
    hits = logits.topk(min(5, logits.shape[1])).indices == labels.unsqueeze(1)
    loss = nn.functional.cross_entropy(logits, labels, reduction="sum")
    return torch.stack([loss, (logits.argmax(1) == labels).sum(), hits.sum()])
