"""Opening a compressed model to run it, without torch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from recipemgr.errors import UserError
from recipemgr.export.runtime import best_runtime, open_file
from recipemgr.tasks import task_named
from recipemgr.tasks.base import check_count
from recipemgr.utils.files import StrPath
from recipemgr.utils.garbage import collection_paused
from recipemgr.utils.onnx_metadata import is_onnx, read_about

__all__ = ["load"]

ONNX = "model.onnx"


@collection_paused()
def load(path: StrPath, threads: int = 1) -> Any:
    """Open what ``recipemgr compress`` or ``recipemgr export`` wrote, to run it in the engine.

    It never imports torch. The model may be called from several threads at once.

    Args:
        path: A folder that holds ``model.onnx``, or an ONNX file.
        threads: How many threads one call may use.

    Returns:
        A function from a list of texts, pairs of texts or images to an answer for each: a class,
        a list of entities, an embedding or a score, as the model's task has it. A model that
        embeds also has ``encode``.

    Raises:
        UserError: If a file is missing, damaged or of a newer format, or does not say how to
            prepare the model's inputs.

    Example:
        >>> model = load("compressed")  # doctest: +SKIP
        >>> model(["A fine film.", "Dull."])  # doctest: +SKIP
        [{'label': 'POSITIVE', 'score': 0.9998}, {'label': 'NEGATIVE', 'score': 0.9997}]
    """
    check_count(threads, "threads")
    if (file := onnx_in(path)) is None:
        problem = "is neither an ONNX file nor a folder with one, as `recipemgr compress` writes"
        raise UserError(f"{path} {problem if Path(path).exists() else 'does not exist'}")
    engine = _open(file, threads)
    if not (about := read_about(engine.get_modelmeta().custom_metadata_map, file)):
        raise UserError(
            f"{file} does not say how to prepare images or texts: write it with `recipemgr export` "
            "or `recipemgr compress`, or run it on arrays with recipemgr.engine.Engine"
        )
    return task_named(about["task"])(engine, about, file)


def onnx_in(path: StrPath) -> Path | None:
    """Return the ONNX file that ``path`` is or holds, if there is one."""
    file = Path(path).expanduser()
    file = file / ONNX if file.is_dir() else file
    if not file.is_file():
        return None
    with file.open("rb") as contents:
        return file if is_onnx(file, contents.read(9)) else None


def _open(file: Path, threads: int) -> Any:
    if best_runtime() != "engine":
        return open_file(file, threads)
    from recipemgr.engine import Engine

    return Engine(file, threads, skip_padding=True)
