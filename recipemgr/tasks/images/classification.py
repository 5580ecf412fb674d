"""Image classification."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from recipemgr.errors import require
from recipemgr.tasks import classes
from recipemgr.tasks.base import Answer, Job, Source
from recipemgr.tasks.images.base import ImageTask, name_of
from recipemgr.tasks.images.run_files import LATEST
from recipemgr.tasks.pretrained import load_model


class ImageClassification(ImageTask):
    """Gives each image its likeliest class, as ``{"label", "score"}``, or a list of ``top_k``."""

    files = (LATEST,)

    @classmethod
    def recognizes(cls, source: Source) -> bool:
        return source.files is None or "ForImageClassification" in source.files.architecture

    @classmethod
    def open(cls, source: Source) -> Job:
        require("torchvision", "vision")
        if source.files is None:
            from recipemgr.tasks.images.loading import load_for_compression

            return load_for_compression(source)
        from recipemgr.tasks.images.opening import image_job, images_of, saving
        from recipemgr.tasks.images.processors import preprocessor_of

        train, val = images_of(source)
        preprocessor = preprocessor_of(source.files, source.preprocessing)
        model = load_model(source.files, "AutoModelForImageClassification")
        about, is_named = classes.describe_classes(model.config), source.label_column is not None
        train = train._replace(labels=classes.class_numbers(train.labels, about, is_named))
        if val is not None:
            labels = train.labels and classes.class_numbers(val.labels, about, is_named)
            val = val._replace(labels=labels)
        kind, save = classes.output_kind(about), saving(about, preprocessor)
        return image_job(source, model, preprocessor, (train, val), kind, save)

    def __call__(
        self, inputs: Any, top_k: classes.TopK = ..., batch_size: int | None = None
    ) -> list[Any]:
        logits, is_lone = self._outputs(inputs, batch_size)
        return classes.classify(self, logits, top_k, is_lone)

    def answers(self, inputs: Sequence[Any], top: int) -> Iterator[Answer]:
        for place, ranking in enumerate(self(inputs, top)):
            name, (fields, line) = (
                name_of(inputs[place], place),
                classes.ranking_as_answer(self, ranking),
            )
            yield {"image": name, **fields}, f"{name}: {line}"
