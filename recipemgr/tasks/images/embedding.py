"""Image embeddings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from recipemgr.errors import require
from recipemgr.tasks.base import Answer, Job, Source
from recipemgr.tasks.embeddings import (
    as_embeddings,
    embedding_as_answer,
    refuse_labels,
    with_neighbours,
)
from recipemgr.tasks.images.base import ImageTask, name_of

_REVIEWED = 192


class ImageEmbedding(ImageTask):
    """Gives an array with a row for each image: the model's pooled features."""

    @classmethod
    def recognizes(cls, source: Source) -> bool:
        if (files := source.files) is not None:
            return files.takes_images and files.has_no_head and "text_config" not in files.config
        if not (source.pretrained and source.arch_key):
            return False
        from recipemgr.tasks.images import models, timm_models

        name = models.known(source.arch_key)
        return models.is_timm(name) and not timm_models.config(name)["num_classes"]

    @classmethod
    def open(cls, source: Source) -> Job:
        refuse_labels(source)
        require("torchvision", "vision")
        from recipemgr.tasks.images.backbones import embed, load_backbone
        from recipemgr.tasks.images.listing import Listed
        from recipemgr.tasks.images.opening import image_job, images_of, sampled, saving

        found = Listed([image for part in images_of(source) if part for image in part.images])
        model, preprocessor = load_backbone(source)
        about = {"dimensions": embed(model, preprocessor, found.images[:1]).shape[1]}
        save = saving(about, preprocessor)
        job = image_job(source, model, preprocessor, (found, None), "embeddings", save)
        images = sampled(found, source.num_samples).images
        return with_neighbours(job, images, _REVIEWED, partial(embed, model, preprocessor))

    def encode(
        self, inputs: Any, batch_size: int | None = None, normalize_embeddings: bool = False
    ) -> np.ndarray:
        """Embed images."""
        rows, is_lone = self._outputs(inputs, batch_size)
        return as_embeddings(rows, self.about, normalize_embeddings, is_lone)

    __call__ = encode

    def answers(self, inputs: Sequence[Any], top: int) -> Iterator[Answer]:
        for place, (fields, line) in enumerate(map(embedding_as_answer, self(inputs))):
            yield {"image": name_of(inputs[place], place), **fields}, line
