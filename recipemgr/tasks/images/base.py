"""What all tasks for images share when they run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recipemgr.errors import require
from recipemgr.tasks.base import About, Task, check_count


class ImageTask(Task):
    """Prepares images with Pillow, and runs them in batches of the size that it was timed at."""

    def __init__(self, engine: Any, about: About, path: Path) -> None:
        require("PIL", "vision")
        from recipemgr.tasks.images.pixels import ImagePreprocessor

        super().__init__(engine, about, path)
        self._preprocessor = ImagePreprocessor.stored(about.get("preprocessing"), path)

    def inputs_from(
        self, arguments: Sequence[str], file: Path | None, columns: Sequence[str]
    ) -> list[Any]:
        from recipemgr.tasks.images.listing import images_under, list_images

        paths = [Path(argument).expanduser() for argument in arguments]
        named = [
            each for path in paths for each in (images_under(path) if path.is_dir() else [path])
        ]
        return [*map(str, named), *(list_images(file, columns, None)[0].images if file else ())]

    def _outputs(self, inputs: Any, batch_size: int | None) -> tuple[list[np.ndarray], bool]:
        """Return the output for each image, and whether the user has passed a lone one."""
        size = self.about.get("batch_size", 1) if batch_size is None else batch_size
        is_lone = isinstance(inputs, (str, bytes)) or not isinstance(inputs, Iterable)
        is_lone |= isinstance(inputs, np.ndarray) and inputs.dtype == np.uint8 and inputs.ndim < 4
        images, rows = [inputs] if is_lone else list(inputs), []
        for start in range(0, len(images), check_count(size, "batch_size")):
            rows.extend(self._run({"input": self._preprocessor(images[start : start + size])}))
        return rows, is_lone


def name_of(image: Any, place: int) -> str:
    """Name an input of ``predict``: by its path, or by its row if a table holds its bytes."""
    return image if isinstance(image, str) else f"image {place + 1}"
