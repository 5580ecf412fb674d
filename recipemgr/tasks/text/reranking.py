"""Reranking: a cross-encoder scores how well a passage answers a query."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recipemgr.errors import UserError
from recipemgr.tasks.base import Answer, Job, Source
from recipemgr.tasks.classes import activated
from recipemgr.tasks.hub import ModelFiles
from recipemgr.tasks.pretrained import load_model
from recipemgr.tasks.text.base import BATCH_SIZE, TextTask, beside_text

_MOST_READ = 20_000  # pairs, so that a query keeps its passages when few queries are used
_ACTIVATIONS = {"Sigmoid": "sigmoid", "Identity": "none"}


class Reranking(TextTask):
    """Gives an array with a score for each pair of a query and a passage."""

    pairs = "always"

    @classmethod
    def recognizes(cls, source: Source) -> bool:
        files = source.files
        if files is None or not files.is_text_model_for("SequenceClassification"):
            return False
        is_other = files.config.get("problem_type") and not _stated_activation(files)
        return files.class_count == 1 and not is_other

    @classmethod
    def open(cls, source: Source) -> Job:
        from recipemgr.tasks.text import rank_score
        from recipemgr.tasks.text.opening import encoder_for, read_samples, text_job

        samples = read_samples(dataclasses.replace(source, num_samples=_MOST_READ), cls.pairs)
        files, known = samples.files, rank_score.relevance_of(samples, source.label_column)
        name = (_stated_activation(files) or "Sigmoid").rpartition(".")[2]
        if files.class_count != 1 or name not in _ACTIVATIONS or len(files.modules) > 1:
            raise UserError(f"{files.name} does not give one plain score for a pair of texts")
        model = load_model(files, "AutoModelForSequenceClassification")
        about, encoder = {"activation": _ACTIVATIONS[name]}, encoder_for(samples, model)
        lists = rank_score.lists_to_rank(samples.texts, source.num_samples)
        pairs = [pair for own in lists for pair in own]
        labels = [known.get(pair, 0.0) for pair in pairs] if known else None
        score = rank_score.NDCG if known else rank_score.RANK_CORRELATION
        options = {"output_kind": "ranking", "score": score}
        return text_job(source, model, encoder, pairs, about, options, labels, len(lists[0]))

    def __call__(self, inputs: Any, batch_size: int = BATCH_SIZE) -> Any:
        pairs, is_lone = self._texts(inputs)
        logits = np.array([row[0] for _, row in self._outputs(pairs, batch_size)], np.float32)
        scores = activated(logits, self.about["activation"])
        return scores[0] if is_lone else scores

    def inputs_from(
        self, arguments: Sequence[str], file: Path | None, columns: Sequence[str]
    ) -> list[Any]:
        if len(arguments) == 1:
            raise UserError("give a query, and then the passages to score")
        given = super().inputs_from(arguments, file, columns)[1 if arguments else 0 :]
        return [(arguments[0], each) if isinstance(each, str) else each for each in given]

    def answers(self, inputs: Sequence[Any], top: int) -> Iterator[Answer]:
        for pair, score in zip(inputs, self(inputs).tolist(), strict=True):
            yield beside_text(pair, ({"score": score}, f"{score:.4g}"))


def _stated_activation(files: ModelFiles) -> str | None:
    """Look in each place where a release of sentence-transformers has kept it."""
    places = (files.sentence_config, files.config.get("sentence_transformers", {}))
    found = [place.get("activation_fn") for place in places]
    return next(
        filter(None, [*found, files.config.get("sbert_ce_default_activation_function")]), None
    )
