"""Holding back SIGTERM and Ctrl-C until the run has been saved."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch

from recipemgr.tasks.images.launch import Ranks


class Stop:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._signal = 0
        self._since = 0.0

    def is_wanted(self) -> bool:
        """Whether any rank was told to stop. All ranks must ask together."""
        if self._ranks.count == 1:
            return bool(self._signal)
        return bool(self._ranks.total(torch.tensor([self._signal])))

    def leave(self) -> NoReturn:
        """End as the signal would have."""
        if self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)

    def _receive(self, number: int, frame: object) -> None:
        if not self._signal:
            self._signal, self._since = number, time.monotonic()
        # A second Ctrl-C does not wait. One that a launcher merely passes on comes sooner.
        elif number == signal.SIGINT and time.monotonic() > self._since + 1:
            raise KeyboardInterrupt

    @contextmanager
    def listening(self) -> Iterator[Stop]:
        may_listen = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if may_listen else ()
        usual = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield self
        finally:
            for number, handler in usual.items():
                signal.signal(number, handler)
