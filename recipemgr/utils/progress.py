"""Telling the user how slow work is getting on: one reporter, which is passed down."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from recipemgr.utils.text import one_line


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
        # Imported only here, as rich would slow the import of the manager by a tenth.
        from rich.console import Console
        from rich.progress import Progress

        console = Console(stderr=True)
        shown = not self.quiet and (console.is_terminal or console.is_jupyter)
        with Progress(console=console, disable=not shown) as progress:
            task = progress.add_task(title, total=total)
            yield partial(progress.advance, task)
            progress.update(task, completed=total)
