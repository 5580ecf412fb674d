"""What classifiers share: from logits to labels and scores, and from labels to class numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from recipemgr.errors import UserError, warn
from recipemgr.tasks.base import About, Answer, Task, check_count
from recipemgr.utils.text import few

Ranking = list[dict[str, Any]]  # the likeliest classes of one input, as {"label", "score"}
TopK = int | EllipsisType | None  # None asks for all classes, and ... for the best without a list


def describe_classes(config: Any) -> dict[str, Any]:
    """Read the classes of a Transformers model, and the function that makes their scores."""
    activation = "softmax"
    if config.problem_type == "regression":
        activation = "none"
    elif config.problem_type == "multi_label_classification" or config.num_labels == 1:
        activation = "sigmoid"
    names = [str(config.id2label.get(index, index)) for index in range(config.num_labels)]
    return {"class_names": names, "activation": activation}


def output_kind(about: About) -> str:
    """Tell ``compress`` whether one class wins, or each output counts for itself."""
    return "logits" if about.get("activation", "softmax") == "softmax" else "values"


def activated(logits: np.ndarray, activation: str) -> np.ndarray:
    """Apply ``softmax`` over the last axis, ``sigmoid``, or ``none``."""
    if activation == "softmax":
        exponentials = np.exp(logits - logits.max(-1, keepdims=True))
        return np.asarray(exponentials / exponentials.sum(-1, keepdims=True))
    return np.exp(-np.logaddexp(0, -logits)) if activation == "sigmoid" else logits


def class_names(task: Task, logits: np.ndarray) -> Sequence[Any]:
    """Return the names that go with ``logits``, once it is sure that they can be ranked."""
    count = logits.shape[-1]
    names: Sequence[Any] = task.about.get("class_names") or range(count)
    if len(names) != count:
        raise UserError(f"{task.path} has {len(names)} class names, but scores {count} classes")
    if not np.isfinite(logits.max(-1)).all():
        raise UserError(f"{task.path} gives scores that are not finite")
    return names


def classify(task: Task, rows: Sequence[np.ndarray], top_k: TopK, is_lone: bool) -> list[Any]:
    """Rank the classes of each row of logits, in the form that a Transformers pipeline has."""
    count = None if top_k is None else check_count(1 if top_k is ... else top_k, "top_k")
    if not len(rows):
        return []
    logits = np.array(rows)
    names = class_names(task, logits)
    scores = activated(logits, task.about.get("activation", "softmax"))
    best = np.argsort(-logits, kind="stable")[:, :count].tolist()
    rankings = [
        [{"label": str(names[index]), "score": float(row[index])} for index in indices]
        for row, indices in zip(scores, best, strict=True)
    ]
    if is_lone:
        return rankings[0]
    return [ranking[0] for ranking in rankings] if top_k is ... else rankings


def ranking_as_answer(task: Task, ranking: Ranking) -> Answer:
    labels, scores = ([each[key] for each in ranking] for key in ("label", "score"))
    style = ".4g" if task.about.get("activation") == "none" else ".1%"
    text = ", ".join(f"{each['label']} {each['score']:{style}}" for each in ranking)
    return ranking[0] | {"classes": labels, "probabilities": scores}, text


def class_numbers(labels: Sequence[Any] | None, about: About, is_named: bool) -> list[int] | None:
    """Match a user's labels to the model's classes, by name or else by number.

    Labels that do not match are refused if their column ``is_named``, and otherwise not used.
    """
    if labels is None:
        return None
    names = about["class_names"]
    texts = list(map(spelled, labels))
    # ImageNet's names list synonyms, as in "tench, Tinca tinca".
    by_name = {name.partition(",")[0].casefold(): index for index, name in enumerate(names)}
    by_name |= {spelled(name): index for index, name in enumerate(names)}
    by_number = {str(index): index for index in range(len(names))} | {"false": 0, "true": 1}
    if output_kind(about) != "logits":
        problem = "the model does not choose one class"
    else:
        for numbers in (by_name, by_number):
            if numbers.keys() >= set(texts):
                return [numbers[text] for text in texts]
        unknown = set(texts) - by_name.keys() - by_number.keys() or set(texts)
        problem = f"the data has {few([*map(repr, sorted(unknown))])}, and the model {few(names)}"
    ignore_labels(problem, is_named)
    return None


def is_missing(label: Any) -> bool:
    return spelled(label) in ("", "nan", "n/a", "na", "null", "-") or label is None


def spelled(label: Any) -> str:
    """Spell a label in one way, as a spreadsheet may write 1 as 1.0 or 1,00."""
    text = str(label).strip().casefold()
    with contextlib.suppress(ValueError):
        return f"{float(text.replace(',', '.')):.12g}"
    return text


def ignore_labels(problem: str, is_named: bool) -> None:
    """Refuse labels that the user has named, and say that others are not used."""
    if is_named:
        raise UserError(problem, setting="label_column")
    warn(f"{problem}. So the labels are not used, and the score compares with the dense model")
