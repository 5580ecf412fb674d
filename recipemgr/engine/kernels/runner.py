"""The one foreign call that runs a list of steps, on one thread or several.

Each step has as many parts as there are threads. A thread claims its own part, then any that is
still unclaimed, and then waits for all to be done. So a thread that is late to wake, or never
gets a core, holds nobody up.
"""

from __future__ import annotations

import ctypes
import functools
import os
from dataclasses import dataclass

from llvmlite import ir

from recipemgr.engine.kernels.code import I64, VOID, Code, Value, Variable

_SPINS = 2000  # a few microseconds, after which a waiting thread offers its core to others


@functools.cache
def yield_function() -> int:
    """The address of the system's call that gives up the processor."""
    function = (
        ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield
    )
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)


@dataclass(frozen=True)
class RunnerKernel:
    """Its arguments are these, in order.

    - ``calls``: for each call, the address of its kernel and of its arguments.
    - ``parts``: for each part of each step, the number of its first call; and one for the end.
    - ``counters``: zeros. For each step, one that counts finished parts, and one for each part.
    - The numbers of steps and of threads, this thread's number, and ``yield_function()``.
    """

    family = "runner"

    def write(self, code: Code) -> None:
        calls, parts, counters, steps, threads, me, give_way = code.arguments(7)
        for step in code.range(0, steps):
            finished = counters + step * (threads + 1) * 8
            for turn in code.range(me, me + threads):
                part = (turn < threads).select(turn, turn - threads)
                with code.when(_increment(code, finished + part * 8 + 8).compare("==", 0)):
                    bounds = parts + (step * threads + part) * 8
                    for number in code.range(code.load(I64, bounds), code.load(I64, bounds + 8)):
                        kernel, arguments = (
                            code.load(I64, calls + number * 16 + i) for i in (0, 8)
                        )
                        code.call(kernel, arguments, code.scratch)
                    _increment(code, finished)
            _wait(code, finished, threads, give_way)


def _increment(code: Code, counter: Value) -> Value:
    """Atomically. It gives the count from before."""
    pointer = code.pointer(counter).raw
    return Value(code, code.builder.atomic_rmw("add", pointer, ir.Constant(I64, 1), "acq_rel"))


def _wait(code: Code, counter: Value, count: Value, give_way: Value) -> None:
    def unfinished() -> Value:
        seen = code.builder.load_atomic(code.pointer(counter).raw, "acquire", 8, typ=I64)
        return Value(code, seen) < count

    spins = Variable(count.like(0))
    with code.while_true(unfinished):
        if code.target.is_x86:
            code.intrinsic("llvm.x86.sse2.pause", VOID)
        spins.value += 1
        with code.when(spins.value > _SPINS):
            code.call(give_way)
