"""Text classification, of single texts or of pairs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from recipemgr.tasks import classes
from recipemgr.tasks.base import Answer, Job, Source
from recipemgr.tasks.pretrained import load_model
from recipemgr.tasks.text.base import BATCH_SIZE, TextTask, beside_text


class TextClassification(TextTask):
    """Gives each text its likeliest class, as ``{"label", "score"}``, or a list of ``top_k``."""

    pairs = "maybe"

    @classmethod
    def recognizes(cls, source: Source) -> bool:
        return bool(source.files and source.files.is_text_model_for("SequenceClassification"))

    @classmethod
    def open(cls, source: Source) -> Job:
        from recipemgr.tasks.text.opening import encoder_for, read_samples, text_job

        samples = read_samples(source, cls.pairs)
        column = samples.table.labels(source.label_column)
        labelled = [not classes.is_missing(label) for label in samples.of(column) or ()]
        if sum(labelled) > len(labelled) / 2:  # a few gaps must not cost the use of all labels
            samples = samples.where(labelled)
        model = load_model(samples.files, "AutoModelForSequenceClassification")
        about = classes.describe_classes(model.config)
        numbers = classes.class_numbers(samples.of(column), about, source.label_column is not None)
        options = {"output_kind": classes.output_kind(about)}
        encoder = encoder_for(samples, model)
        return text_job(source, model, encoder, samples.texts, about, options, numbers)

    def __call__(
        self, inputs: Any, top_k: classes.TopK = ..., batch_size: int = BATCH_SIZE
    ) -> list[Any]:
        texts, is_lone = self._texts(inputs)
        logits = [row for _, row in self._outputs(texts, batch_size)]
        return classes.classify(self, logits, top_k, is_lone)

    def answers(self, inputs: Sequence[Any], top: int) -> Iterator[Answer]:
        for text, ranking in zip(inputs, self(inputs, top), strict=True):
            yield beside_text(text, classes.ranking_as_answer(self, ranking))
