"""Image classification."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from recipemgr.errors import require
from recipemgr.tasks.base import About, Job, Source, Task
from recipemgr.tasks.classes import best_classes
from recipemgr.tasks.images.data.decoding import read_image
from recipemgr.tasks.images.pixels import ImagePreprocessor
from recipemgr.utils.files import StrPath


class ImageClassification(Task):
    """Gives each image its likeliest classes."""

    def __init__(self, engine: Any, about: About, path: Path) -> None:
        super().__init__(engine, about, path)
        self._preprocessor = ImagePreprocessor.stored(about.get("preprocessing"), path)

    @classmethod
    def open(cls, source: Source) -> Job:
        require("torchvision", "vision")
        from recipemgr.tasks.images.loading import load_for_compression

        return load_for_compression(source)

    def __call__(self, inputs: Iterable[StrPath], top_k: int = 1) -> list[Any]:
        white = self._preprocessor.white_level
        crops = (self._preprocessor.crop(read_image(os.fspath(file), white)) for file in inputs)
        logits = (self._run({"input": self._preprocessor.normalize([crop])}) for crop in crops)
        return [best_classes(self, each, top_k)[0] for each in logits]
