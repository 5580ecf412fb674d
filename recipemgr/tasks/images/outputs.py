"""The files of a run's output folder."""

from __future__ import annotations

import filecmp
import itertools
import json
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from recipemgr.errors import UserError, require, warn
from recipemgr.storage import torch_file
from recipemgr.tasks.images.launch import Ranks
from recipemgr.tasks.images.run_files import (
    ARGS,
    BOARD,
    FINAL_RECIPE,
    LATEST,
    METRICS,
    ORIGINAL_RECIPE,
    REPORT,
    holds_run,
)

STAGING = ".replacement"  # where a run that overwrites another writes until its first checkpoint
_LOCK = ".recipemgr.lock"

_PHASES = ("dense", "pruned", "dense_quantized", "pruned_quantized", "quantized_pruned")
_KINDS = ("", "-best", "-ema", *(f"-best-{phase}" for phase in _PHASES))
_CHECKPOINTS = [f"checkpoint{kind}.pth" for kind in _KINDS]


def as_json(data: Mapping[str, Any], indent: int | None = None) -> str:
    """A line of JSON, which has no NaN or infinity: such a figure is null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in data.items()
    }
    return json.dumps(finite, indent=indent) + "\n"


class Outputs:
    """A run's folder. An earlier run there stays whole until this one has a checkpoint."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.working = folder  # where files are written for now
        self._kept: dict[Path, Path] = {}  # what the run reads here, and its name from then on

    @contextmanager
    def locked(self, ranks: Ranks) -> Iterator[None]:
        """Keep other runs out of the folder. All ranks must call."""
        filelock = require("filelock", "vision")
        with ExitStack() as stack:
            is_taken = False
            if ranks.leads:
                self.folder.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(filelock.FileLock(self.folder / _LOCK, timeout=0))
                except filelock.Timeout:
                    is_taken = True
            if any(ranks.gather(is_taken)):
                raise UserError(
                    f"another run is using {self.folder}: wait for it, or give another `output_dir`"
                )
            yield

    def check_free(self) -> None:
        for name in _CHECKPOINTS:
            if (self.folder / name).exists():
                raise UserError(
                    f"{self.folder / name} exists: give `resume` to continue that run, "
                    "`overwrite` to replace it, or another `output_dir`"
                )

    def begin(self, sources: Iterable[Path], overwrite: bool) -> None:
        """Make room for a new run, which reads ``sources``.

        Without ``overwrite``, nothing goes but the logs of a run that left no checkpoint.
        """
        self.sweep()
        read = {(path / LATEST if path.is_dir() else path).resolve() for path in sources}
        files, is_run = self._files_of_run(), holds_run(self.folder)
        replaces = overwrite and any(path.name in _CHECKPOINTS for path in files)
        for path in files:
            if path.resolve() in read:
                self._kept[path.resolve()] = _spare_name("source", path)
            elif not replaces and (path.name in _CHECKPOINTS or not is_run):
                kept = path.replace(_spare_name("earlier", path))
                warn(f"the run writes its own {path.name}, so the one there is kept as {kept}")
        if replaces:
            self.working = self.folder / STAGING
            self.working.mkdir()
        else:
            self._clear()

    def lasting_path(self, source: str) -> str:
        """Where a file that the run reads will be, once the earlier run is replaced."""
        path = Path(source).expanduser().resolve()
        return str(self._kept.get(path) or self._kept.get(path / LATEST) or source)

    def replace_earlier_run(self) -> None:
        """Move the run's files in. The latest checkpoint goes last, so that there always is one."""
        for events in self.folder.glob(f"{BOARD}/events.out.tfevents.*"):
            events.unlink()
        self._clear()
        staged = [path for path in self.working.rglob("*") if path.is_file()]
        for path in sorted(staged, key=lambda path: path.name == LATEST):
            place = self.folder / path.relative_to(self.working)
            place.parent.mkdir(exist_ok=True)
            path.replace(place)
        shutil.rmtree(self.working)
        self.working = self.folder

    def _clear(self) -> None:
        for source, copy in self._kept.items():
            _copy(source, copy)
        for path in self._files_of_run():
            if path.name not in (LATEST, ARGS) and path.resolve() not in self._kept:
                path.unlink()

    def _files_of_run(self) -> list[Path]:
        scores = [name.replace(".pth", ".txt") for name in _CHECKPOINTS]
        names = (REPORT, *_CHECKPOINTS, *scores, METRICS, ORIGINAL_RECIPE, FINAL_RECIPE, ARGS)
        return [self.folder / name for name in names if (self.folder / name).exists()]

    def sweep(self) -> None:
        """Remove the half-written files that a killed run leaves behind."""
        shutil.rmtree(self.folder / STAGING, ignore_errors=True)
        for partial in self.folder.glob(".checkpoint*.partial"):
            partial.unlink()

    def adopt(self, checkpoint: Path) -> None:
        """Make a copy of ``checkpoint`` the latest one."""
        if checkpoint.resolve() != (self.working / LATEST).resolve():
            _copy(checkpoint, self.working / LATEST)

    def write_text(self, name: str, text: str) -> None:
        with torch_file.saving(self.working / name) as partial:
            partial.write_bytes(text.encode(errors="backslashreplace"))

    def write_json(self, name: str, data: Mapping[str, Any]) -> None:
        self.write_text(name, as_json(data, indent=2))

    def write_checkpoint(
        self, names: Sequence[str], contents: Mapping[str, Any], row: Mapping[str, Any] | None
    ) -> None:
        """Write it under each name in turn, with the scores of ``row`` in a text file beside it."""
        first, *others = (self.working / name for name in names)
        torch_file.write(first, contents)
        for path in others:
            _copy(first, path)
        if row is not None:
            scores = {"__loss__": row["val_loss"], "top1acc": row["top1"], "top5acc": row["top5"]}
            lines = {"epoch": row["epoch"] - 1, **scores}
            text = "".join(f"{key}: {value}\n" for key, value in lines.items())
            for name in names:
                self.write_text(name.replace(".pth", ".txt"), text)


def _spare_name(prefix: str, path: Path) -> Path:
    """A name beside ``path`` that no other contents have."""
    numbers = itertools.chain([""], itertools.count(2))
    names = (path.absolute().with_name(f"{prefix}{number}-{path.name}") for number in numbers)
    return next(name for name in names if not name.exists() or filecmp.cmp(name, path, False))


def _copy(source: Path, path: Path) -> None:
    with torch_file.saving(path) as partial:
        shutil.copyfile(source, partial)
