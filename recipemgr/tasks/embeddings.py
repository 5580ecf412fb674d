"""What the embeddings of texts and of images share."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from recipemgr.errors import UserError
from recipemgr.tasks.base import About, Answer, Job, Source, Task

_NEIGHBOURS = 10
_PROBE = 0.25  # points of cosine, which is about what costs one of the neighbours


def as_embeddings(
    rows: Sequence[np.ndarray], about: About, normalize: bool, is_lone: bool
) -> np.ndarray:
    """Stack the rows, or return that of a lone input as it is."""
    vectors = np.array(rows, np.float32).reshape(len(rows), about["dimensions"])
    vectors = _unit(vectors) if normalize else vectors
    return vectors[0] if is_lone else vectors


def embedding_as_answer(vector: np.ndarray) -> Answer:
    return {"embedding": vector.tolist()}, " ".join(f"{value:.6g}" for value in vector.tolist())


def refuse_labels(source: Source) -> None:
    if source.label_column is not None:
        raise UserError("embeddings are compared with the dense model's", setting="label_column")


def with_neighbours(
    job: Job, samples: Sequence[Any], most: int, embed: Callable[[Sequence[Any]], Any]
) -> Job:
    """Have a job guard and report the nearest neighbours among its last samples."""
    last = samples[-most:]
    dense = functools.cache(lambda: np.stack(embed(last)))

    def review(compressed: Task) -> dict[str, Any]:
        unfitted = slice(-max(len(samples) // 3, 1), None)  # the search fits the leading ones
        return neighbours_kept(dense()[unfitted], compressed(last[unfitted]))

    return dataclasses.replace(job, review=review, point=lambda: cosine_of_a_neighbour(dense()))


def neighbours_kept(dense: np.ndarray, compressed: np.ndarray) -> dict[str, Any]:
    """Measure how many of each sample's 10 nearest neighbours stay so, for the report."""
    if len(dense) <= 2 * _NEIGHBOURS:
        return {}
    kept = _overlap(dense, compressed, _NEIGHBOURS)
    return {"neighbours_kept": 100 * kept, "neighbours_among": len(dense)}


def cosine_of_a_neighbour(dense: np.ndarray) -> float:
    """Estimate the points of cosine that cost a sample one in ten of its nearest neighbours.

    That differs much between models, as some put all embeddings close together. The samples are
    moved along the directions in which they differ, which harms a little more than compression
    does. The share that is lost grows with the root of the drop.
    """
    vectors = _unit(dense)
    noise = np.random.default_rng(0).normal(size=[len(dense)] * 2) @ (vectors - vectors.mean(0))
    moved = vectors + _unit(noise) * np.sqrt(_PROBE / 50)
    # The nearest hundredth stands for the 10 nearest of 1,000, however few the samples are.
    lost = 1 - _overlap(vectors, moved, max(round(len(dense) / 100), 1)) if len(dense) > 1 else 0
    return _PROBE / (_NEIGHBOURS * lost) ** 2 if lost else np.inf


def _overlap(dense: np.ndarray, compressed: np.ndarray, count: int) -> float:
    before, after = _nearest(dense, count), _nearest(compressed, count)
    return float((before[:, :, None] == after[:, None, :]).any(2).mean())


def _nearest(vectors: np.ndarray, count: int) -> np.ndarray:
    similarities = _unit(vectors) @ _unit(vectors).T
    np.fill_diagonal(similarities, -np.inf)
    return np.argpartition(-similarities, count)[:, :count]


def _unit(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12))
