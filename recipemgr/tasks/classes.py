"""From a classifier's logits to labels and scores."""

from __future__ import annotations

from typing import Any

import numpy as np

from recipemgr.errors import UserError
from recipemgr.tasks.base import Task


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    probabilities: np.ndarray = exponentials / exponentials.sum(-1, keepdims=True)
    return probabilities


def best_classes(task: Task, logits: np.ndarray, top_k: int) -> list[list[dict[str, Any]]]:
    """List the likeliest classes of each row of ``logits``, as ``{"label", "score"}``."""
    count = logits.shape[-1]
    names = task.about.get("class_names") or range(count)
    if len(names) != count:
        raise UserError(f"{task.path} has {len(names)} class names, but scores {count} classes")
    if not np.isfinite(logits.max(-1)).all():
        raise UserError(f"{task.path} gives scores that are not finite")
    scores = softmax(logits)
    best = np.argsort(-scores, kind="stable")[:, :top_k].tolist()
    return [
        [{"label": str(names[index]), "score": float(row[index])} for index in indices]
        for row, indices in zip(scores, best, strict=True)
    ]
