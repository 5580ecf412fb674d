"""The folder that ``compress`` writes, which is whole or absent."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from recipemgr.errors import UserError
from recipemgr.tasks.images.run_files import LATEST, REPORT, holds_run
from recipemgr.tasks.loading import ONNX

RECIPE, PLOT = "recipe.yaml", "tradeoff.png"
FILES = (ONNX, RECIPE, REPORT, PLOT)  # of every task


def check_free(folder: Path, names: Collection[str], overwrite: bool, model: Path | None) -> None:
    """Refuse a folder that cannot be written to, or in which the user would lose something."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(f"{existing} is not a folder that can be written to", setting="output_dir")
    own = {folder.resolve(), (folder / LATEST).resolve()}
    if holds_run(folder) or (model and model.resolve() in own):
        problem = f"{folder} holds a training run or the model to compress: give another"
        raise UserError(problem, setting="output_dir")
    for path in (folder / name for name in names):
        if path.is_dir() or (os.path.lexists(path) and not overwrite):
            raise UserError(f"{path} exists: give another `output_dir`, or `overwrite`")


@contextmanager
def staging(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a hidden folder, whose files become those of ``folder`` if the block completes.

    Until then no other run may take ``folder``, and what it holds stays as it is.
    """
    folder = folder.resolve()
    # A folder that exists may be a mount point, the current one, or hold the user's own files.
    work = (
        folder / ".compressing" if folder.is_dir() else folder.with_name(f".{folder.name}.partial")
    )
    with _locked(work, folder):
        shutil.rmtree(work, ignore_errors=True)  # what a killed run has left
        (new := work / "new").mkdir(parents=True)
        try:
            yield new
            for file in new.iterdir():
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
            if folder.exists():
                check_free(folder, [file.name for file in new.iterdir()], overwrite, None)
                _exchange(folder, new, work / "old")
            else:
                new.rename(folder)
        except OSError as error:
            if error.filename and not Path(str(error.filename)).is_relative_to(work):
                raise  # it is about another file, such as one of the cache
            raise OSError(error.errno, f"not written: {_reason(error)}", str(folder)) from error
        finally:
            shutil.rmtree(work, ignore_errors=True)


def _reason(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno else str(error)


@contextmanager
def _locked(work: Path, folder: Path) -> Iterator[None]:
    import filelock  # which `load` does not need

    path = work.with_name(f"{work.name}.lock")
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(path, timeout=0))
        except filelock.Timeout:
            problem = f"another run is writing {folder}: wait for it, or give another `output_dir`"
            raise UserError(problem) from None
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes it on release
                path.unlink()


def _exchange(folder: Path, new: Path, old: Path) -> None:
    """Replace the earlier result. The model goes first and comes last, so no mix can be loaded."""
    old.mkdir()
    coming = sorted((file.name for file in new.iterdir()), key=ONNX.__eq__)
    going = {*coming, *_earlier_files(folder)} & {file.name for file in folder.iterdir()}
    moves = [(folder / name, old / name) for name in sorted(going, key=ONNX.__ne__)]
    with ExitStack() as undo:
        for source, target in [*moves, *((new / name, folder / name) for name in coming)]:
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()


def _earlier_files(folder: Path) -> list[str]:
    """List the files of the result in ``folder``. Release 0.1.0 always wrote the same five."""
    with suppress(OSError, ValueError, TypeError):
        if "candidates" in (report := json.loads((folder / REPORT).read_bytes())):
            return list(report.get("files", [*FILES, LATEST]))
    return []
