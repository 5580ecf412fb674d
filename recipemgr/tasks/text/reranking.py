"""Reranking: a cross-encoder scores how well a passage answers a query."""

from __future__ import annotations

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

_ACTIVATIONS = {"Sigmoid": "sigmoid", "Identity": "none"}


class Reranking(TextTask):
    """Gives an array with a score for each pair of a query and a passage."""

    pairs = "always"

    @classmethod
    def recognizes(cls, source: Source) -> bool:
        files = source.files
        if files is None or not files.takes_texts or files.class_count != 1:
            return False
        is_other = files.config.get("problem_type") and not _stated_activation(files)
        return files.architecture.endswith("ForSequenceClassification") and not is_other

    @classmethod
    def open(cls, source: Source) -> Job:
        from recipemgr.tasks.text.opening import encoder_for, read_samples, text_job

        samples = read_samples(source, cls.pairs)
        files = samples.files
        name = (_stated_activation(files) or "Sigmoid").rpartition(".")[2]
        if files.class_count != 1 or name not in _ACTIVATIONS or len(files.modules) > 1:
            raise UserError(f"{files.name} does not give one plain score for a pair of texts")
        model = load_model(files, "AutoModelForSequenceClassification")
        about, options = {"activation": _ACTIVATIONS[name]}, {"output_kind": "ranking"}
        return text_job(source, model, encoder_for(samples, model), samples.texts, about, options)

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
        pairs = [(arguments[0], passage) for passage in arguments[1:]]
        return [*pairs, *super().inputs_from([], file, columns)]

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
