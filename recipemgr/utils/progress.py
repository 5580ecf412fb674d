"""Telling the user how slow work is getting on: one reporter, which is passed down."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from recipemgr.utils.text import one_line

if TYPE_CHECKING:
    from rich.console import Console


@dataclass(frozen=True)
class Reporter:
    """Writes lines and progress bars to stderr, unless it is ``quiet``."""

    quiet: bool = False

    def say(self, text: str) -> None:
        """Print one line."""
        if not self.quiet:
            print(one_line(text), file=sys.stderr, flush=True)

    @contextmanager
    def bar(self, title: str, total: int) -> Iterator[Callable[[], None]]:
        """Show a bar in a terminal or a notebook, and yield a function that advances it."""
        from rich.progress import Progress

        console, is_shown = self._console()
        with Progress(console=console, disable=not is_shown) as progress:
            task = progress.add_task(title, total=total)
            yield partial(progress.advance, task)
            progress.update(task, completed=total)

    @contextmanager
    def countdown(self, state: Callable[[], tuple[str, float, float]]) -> Iterator[bool]:
        """Show a bar of the time left, and yield whether it can be seen.

        ``state`` gives a title, the seconds so far, and those expected in all, or infinity.
        """
        from rich.live import Live
        from rich.progress import BarColumn, Progress, TextColumn

        console, is_shown = self._console()
        texts = [TextColumn(f"{{task.fields[{key}]}}", markup=False) for key in ("left", "title")]
        progress = Progress(BarColumn(20), *texts, console=console)
        task = progress.add_task("", total=None)

        def drawn() -> Progress:
            title, spent, whole = state()
            total, left = None, ""
            if math.isfinite(whole):
                total = max(whole, spent + 1)
                left = f"about {minutes_and_seconds(total - spent)} left"
            progress.update(task, completed=spent, total=total, left=left, title=one_line(title))
            return progress

        options: dict[str, Any] = {"refresh_per_second": 2, "transient": True}
        with Live(console=console, get_renderable=drawn, **options) if is_shown else nullcontext():
            yield is_shown

    def _console(self) -> tuple[Console, bool]:
        # Imported only here, as rich would slow the import of the manager by a tenth.
        from rich.console import Console

        console = Console(stderr=True)
        return console, not self.quiet and (console.is_terminal or console.is_jupyter)


def minutes_and_seconds(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))
