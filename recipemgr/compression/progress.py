"""Telling the user what a search is doing."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

from recipemgr.utils.text import one_line


class Progress:
    """A line on stderr for each step, which suits a terminal, a notebook and a log alike."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet, self._start = quiet, time.monotonic()

    def say(self, text: str) -> None:
        if not self._quiet:
            minutes, seconds = divmod(round(time.monotonic() - self._start), 60)
            print(f"[{minutes}:{seconds:02}] {one_line(text)}", file=sys.stderr, flush=True)

    def counter(self, text: str, total: int) -> Callable[[], None]:
        """A function to call after each of ``total`` parts. It reports a long step now and then."""
        self.say(text)
        done, reported = 0, time.monotonic()

        def advance() -> None:
            nonlocal done, reported
            done += 1
            if time.monotonic() > reported + 20:
                self.say(f"{text}: {done} of {total}")
                reported = time.monotonic()

        return advance
