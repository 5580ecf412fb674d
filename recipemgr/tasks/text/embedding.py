"""Text embeddings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from recipemgr.tasks.base import Answer, Job, Source
from recipemgr.tasks.embeddings import (
    as_embeddings,
    embedding_as_answer,
    refuse_labels,
    with_neighbours,
)
from recipemgr.tasks.text.base import BATCH_SIZE, TextTask

_REVIEWED = 1000


class TextEmbedding(TextTask):
    """Gives an array with a row for each text, as sentence-transformers does."""

    @classmethod
    def recognizes(cls, source: Source) -> bool:
        files = source.files
        if files is None or not files.takes_texts:
            return False
        if files.modules:
            kind = files.sentence_config.get("model_type", "SentenceTransformer")
            return bool(kind == "SentenceTransformer")
        return files.has_no_head

    @classmethod
    def open(cls, source: Source) -> Job:
        refuse_labels(source)
        from recipemgr.tasks.text.opening import encoder_for, outputs_of, read_samples, text_job
        from recipemgr.tasks.text.pooling import load_embedder

        samples = read_samples(source, cls.pairs)
        model = load_embedder(samples.files)
        encoder = encoder_for(samples, model.model, *([] if model.pools_prompt else ["pooled"]))
        about = {"dimensions": len(outputs_of(model, encoder, samples.texts[:1])[0])}
        job = text_job(source, model, encoder, samples.texts, about, {"output_kind": "embeddings"})
        embed = partial(outputs_of, model, encoder)
        return with_neighbours(job, samples.texts, _REVIEWED, embed)

    def encode(
        self,
        inputs: Any,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int = BATCH_SIZE,
        normalize_embeddings: bool = False,
    ) -> np.ndarray:
        """Embed texts after a prompt: the given one, or else one of the model's own."""
        texts, is_lone = self._texts(inputs)
        prompt = self._encoder.prompt(prompt_name) if prompt is None else prompt
        rows = [row for _, row in self._outputs(texts, batch_size, prompt)]
        return as_embeddings(rows, self.about, normalize_embeddings, is_lone)

    __call__ = encode

    def answers(self, inputs: Sequence[Any], top: int) -> Iterator[Answer]:
        for text, (fields, line) in zip(
            inputs, map(embedding_as_answer, self(inputs)), strict=True
        ):
            yield {"input": text, **fields}, line
