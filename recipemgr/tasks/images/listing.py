"""Finding a user's images and their labels: in a folder, or in a table that lists them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from recipemgr.errors import UserError
from recipemgr.tasks.images.data import layout
from recipemgr.tasks.tables import DataFile, read_table

_USUAL = ("image", "img", "path", "image_path", "file", "filename", "file_name", "file_path")


class Listed(NamedTuple):
    """Images in a form that ``ImagePreprocessor`` takes, and their labels if they have any."""

    images: Sequence[Any]
    labels: Sequence[Any] | None = None


def list_images(
    path: Path, columns: Sequence[str], label_column: str | None
) -> tuple[Listed, Listed | None]:
    """Return the images to fit on, and those that the data sets apart for validation."""
    if not path.is_dir():
        return _in_table(path, columns, label_column), None
    if columns or label_column:
        raise UserError(f"{path} is a folder, which has no columns")
    if loose := layout.loose_images(path):
        return Listed(loose), None
    train, val = layout.split_roots(path)
    return _in_classes(train), _in_classes(val) if val else None


def images_under(folder: Path) -> Sequence[Any]:
    return layout.loose_images(folder) or _in_classes(folder).images


def _in_classes(root: Path) -> Listed:
    rows = [(path, name) for name, paths in layout.classes_in(root).items() for path in paths]
    if not rows:
        raise UserError(f"{root} holds no images")
    return Listed(*zip(*rows, strict=True))


def _in_table(path: Path, columns: Sequence[str], label_column: str | None) -> Listed:
    table = read_table(path, _USUAL, columns)
    if columns:
        cells = table.column(columns[0], "text_column")
    elif usual := table.usual(_USUAL, "text_column") if table.has_header else table.columns["1"]:
        cells = usual
    else:
        raise table.ambiguous("give the name of the column of images", "text_column")
    return Listed([_image(cell, table) for cell in cells], table.labels(label_column))


def _image(cell: Any, table: DataFile) -> bytes | str:
    """Find the image that a cell names. Hugging Face's Parquet files hold the bytes themselves."""
    cell = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
    if isinstance(cell, bytes):
        return cell
    for place in (table.path.parent / str(cell), Path(str(cell))):
        if os.path.isfile(place):  # noqa: PTH113 (a name that is too long raises no error here)
            return str(place)
    raise UserError(f"the model takes images, and {cell!r:.60} in {table.path} is no file")
