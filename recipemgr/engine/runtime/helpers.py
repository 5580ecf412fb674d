"""The threads that help a caller with its run."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_current_core = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else None


class Helpers(ThreadPoolExecutor):
    """A pool whose threads keep off the core of the thread that sends for them.

    Linux often wakes a thread on its waker's core, and moves it only after a run has ended.
    """

    def __init__(self, count: int) -> None:
        started: list[threading.Thread] = []
        super().__init__(count, "recipemgr", lambda: started.append(threading.current_thread()))
        self._started, self._cores = started, dict[threading.Thread, set[int]]()

    def submit(self, fn: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
        if _current_core:
            allowed = os.sched_getaffinity(0)
            cores = allowed - {_current_core()} or allowed
            for thread in self._started:
                if self._cores.get(thread) != cores and thread.native_id and thread.is_alive():
                    self._cores[thread] = cores
                    with suppress(OSError):  # a sandbox may forbid it
                        os.sched_setaffinity(thread.native_id, cores)
        return super().submit(fn, *args, **kwargs)
