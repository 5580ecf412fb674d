"""The metrics of a run: on the screen, in metrics.jsonl and in TensorBoard."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor

from recipemgr.errors import printable, require
from recipemgr.tasks.images.outputs import as_json
from recipemgr.tasks.images.run_files import BOARD, METRICS

_REFRESH_SECONDS = 0.5


class MetricsLog:
    """Without a folder it writes nothing, and if quiet it shows nothing."""

    def __init__(self, folder: Path | None, quiet: bool) -> None:
        self._folder = folder
        self._quiet = quiet
        self._writer = (
            require("torch.utils.tensorboard", "vision").SummaryWriter if folder else None
        )
        self._board: Any = None
        self._bar: Progress | None = None
        self._refreshed = 0.0

    @property
    def size(self) -> int:
        """The bytes of metrics.jsonl so far."""
        return (self._folder / METRICS).stat().st_size if self._folder else 0

    @contextmanager
    def opened(self, size: int, step: int) -> Iterator[None]:
        """Open the logs, cut back to the ``size`` and ``step`` of a resumed checkpoint."""
        with ExitStack() as stack:
            if self._folder and self._writer:
                with (self._folder / METRICS).open("ab") as file:
                    file.truncate(min(size, file.tell()))
                self._board = self._writer(self._folder / BOARD, purge_step=step + 1)
                stack.callback(lambda: self._board.close())
            if not self._quiet and sys.stdout.isatty():
                columns = TextColumn("{task.description}"), BarColumn(20), TimeRemainingColumn()
                bar = Progress(*columns, console=Console(), auto_refresh=False, transient=True)
                self._bar = stack.enter_context(bar)
                bar.add_task("")
            if not self._quiet:
                stack.enter_context(_show_log(logging.getLogger("recipemgr.sparsity")))
            yield

    @contextmanager
    def moving_to(self, folder: Path) -> Iterator[None]:
        """Close the logs while they are moved, and go on with them in ``folder``."""
        self._board.close()
        yield
        self._folder, self._board = folder, type(self._board)(folder / BOARD)

    def say(self, text: str) -> None:
        if not self._quiet:
            print(printable(text), flush=True)

    def log(self, row: Mapping[str, Any]) -> None:
        if self._folder is None:
            return
        with (self._folder / METRICS).open("a", encoding="utf-8") as file:
            file.write(as_json(row))
        layers = {f"sparsity/{name}": value for name, value in row.get("layers", {}).items()}
        scalars = {f"{row['kind']}/{name}": value for name, value in row.items()} | layers
        for tag, value in scalars.items():
            if isinstance(value, float):
                self._board.add_scalar(tag, value, row["step"])

    def wants_refresh(self) -> bool:
        return self._bar is not None and time.monotonic() > self._refreshed + _REFRESH_SECONDS

    def refresh(
        self, now: Mapping[str, float], epochs: int, loss: Tensor, top1: Tensor, sparsity: float
    ) -> None:
        if self._bar is not None:
            epoch, rate = now["epoch"], now["lr"]
            text = (
                f"epoch {epoch:.2f}/{epochs}  loss {loss:.4f}  train {top1:.1%}  "
                f"rate {rate:.3g}  sparsity {sparsity:.1%}"
            )
            task = self._bar.task_ids[0]
            self._bar.update(task, description=text, completed=epoch, total=epochs, refresh=True)
            self._refreshed = time.monotonic()

    def show_epoch(self, row: Mapping[str, Any], epochs: int) -> None:
        average = f"  EMA {row['ema_top1']:.2f}%" if "ema_top1" in row else ""
        self.say(
            f"epoch {row['epoch']:>{len(str(epochs))}}/{epochs}  loss {row['loss']:.4f}  "
            f"top-1 {row['top1']:6.2f}%{average}  rate {row['lr']:<8.3g}  "
            f"sparsity {row['sparsity']:5.1%}{'  quantized' * row['quantized']}  "
            f"{row['seconds']:.1f} s"
        )


@contextmanager
def _show_log(logger: logging.Logger) -> Iterator[None]:
    """Python hides what SparsificationLoggingModifier says, unless logging has been set up."""
    if logger.isEnabledFor(logging.INFO):
        yield
        return
    handler, level = logging.StreamHandler(sys.stdout), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
