"""What the embeddings of texts and of images share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from recipemgr.tasks.base import About, Answer

T = TypeVar("T")

_NEIGHBOURS = 10


def as_embeddings(
    rows: Sequence[np.ndarray], about: About, normalize: bool, is_lone: bool
) -> np.ndarray:
    """Stack the rows, or return that of a lone input as it is."""
    vectors = np.array(rows, np.float32).reshape(len(rows), about["dimensions"])
    vectors = _unit(vectors) if normalize else vectors
    return vectors[0] if is_lone else vectors


def embedding_as_answer(vector: np.ndarray) -> Answer:
    return {"embedding": vector.tolist()}, " ".join(f"{value:.6g}" for value in vector.tolist())


def unfitted(samples: Sequence[T], most: int) -> Sequence[T]:
    """Take samples from the last third, as the search fits its weights to the leading ones."""
    return samples[2 * len(samples) // 3 :][-most:]


def neighbours_kept(dense: np.ndarray, compressed: np.ndarray) -> dict[str, Any]:
    """Measure how many of each sample's 10 nearest neighbours stay so, for the report."""
    if len(dense) <= 2 * _NEIGHBOURS:
        return {}
    before, after = _nearest(dense), _nearest(compressed)
    kept = float((before[:, :, None] == after[:, None, :]).any(2).mean())
    return {"neighbours_kept": 100 * kept, "neighbours_among": len(dense)}


def _nearest(vectors: np.ndarray) -> np.ndarray:
    similarities = _unit(vectors) @ _unit(vectors).T
    np.fill_diagonal(similarities, -np.inf)
    return np.argpartition(-similarities, _NEIGHBOURS)[:, :_NEIGHBOURS]


def _unit(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12))
