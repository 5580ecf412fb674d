"""Counting the memory that a call takes, from torch, numpy and Python together."""

from __future__ import annotations

import gc
import itertools
import os
import tracemalloc
from collections.abc import Callable

from torch.profiler import ProfilerActivity, profile


def peak_bytes(call: Callable[[], object]) -> int:
    """At most this much more was in use at any moment of ``call``."""
    return _counted(call)[1]


def kept_bytes(call: Callable[[], object]) -> int:
    """This much more is in use after ``call``, while its result lives."""
    return _counted(call)[0]


def _counted(call: Callable[[], object]) -> tuple[int, int]:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler talks otherwise
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        tracemalloc.start()
        result = call()
        gc.collect()
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    del result
    changes = sorted(
        (event.start_ns(), event.nbytes())
        for event in profiler.profiler.kineto_results.events()
        if event.name() == "[memory]"
    )
    in_use = [0, *itertools.accumulate(size for _, size in changes)]
    return kept + in_use[-1], peak + max(in_use)
