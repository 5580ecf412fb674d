"""The one foreign call that runs a list of steps, on one thread or several.

Each step has as many parts as there are threads. A thread does its own part, and then waits for
each of the others, or does it itself if nobody has begun it. So a thread that is late to wake, or
never gets a core, holds nobody up.

                  step 0      step 1
    thread 0    [ part 0 ]  [ part 0 ][ part 1 ]    a part is a list of kernel calls
    thread 1    [ part 1 ]   (has lost its core)
"""

from __future__ import annotations

import ctypes
import functools
import os
from dataclasses import dataclass

from recipemgr.engine.kernels.code import I64, VOID, Code, Value, Variable

PROGRESS_BYTES = 128  # apart, so that two parts' counters never share a pair of cache lines
_SPINS = 10_000  # some tenths of a millisecond, after which a waiting thread offers its core


@functools.cache
def yield_function() -> int:
    """Find the address of the system's call that gives up the processor."""
    library, name = ("kernel32", "SwitchToThread") if os.name == "nt" else (None, "sched_yield")
    return int(ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value or 0)


@dataclass(frozen=True)
class RunnerKernel:
    """The kernel that calls the others. Its arguments are these, in order.

    - ``calls``: for each call, the address of its kernel and of its arguments.
    - ``parts``: for each part of each step, the number of its first call; and one for the end.
    - ``progress``: a counter for each part, which goes up when it is begun, and again when done.
    - The first step and the end, the number of threads, this thread's, and ``yield_function()``.
    """

    family = "runner"

    def write(self, code: Code) -> None:
        calls, parts, progress, first, end, threads, me, give_way = code.arguments(8)
        for step in code.range(first, end):
            for turn in code.range(me, me + threads):
                part = (turn < threads).select(turn, turn - threads)
                counter, free = progress + part * PROGRESS_BYTES, step * 2
                seen, spins = Variable(_read(code, counter)), Variable(step.like(0))
                with code.while_true(lambda: seen.value < free + 2):  # noqa: B023
                    with (
                        code.when(seen.value.compare("==", free)),
                        code.when(_begin(code, counter, free)),
                    ):
                        _run(code, calls, parts + (step * threads + part) * 8)
                        code.builder.atomic_rmw(
                            "xchg", code.pointer(counter).raw, (free + 2).raw, "release"
                        )
                    seen.value = _read(code, counter)
                    with code.when(seen.value < free + 2):
                        _rest(code, spins, give_way)


def _read(code: Code, counter: Value) -> Value:
    return Value(code, code.builder.load_atomic(code.pointer(counter).raw, "acquire", 8, typ=I64))


def _begin(code: Code, counter: Value, free: Value) -> Value:
    """Claim a part. This is true for exactly one of the threads that try."""
    pair = code.builder.cmpxchg(code.pointer(counter, I64).raw, free.raw, (free + 1).raw, "acquire")
    return Value(code, code.builder.extract_value(pair, 1))


def _run(code: Code, calls: Value, bounds: Value) -> None:
    for number in code.range(code.load(I64, bounds), code.load(I64, bounds + 8)):
        kernel, arguments = (code.load(I64, calls + number * 16 + offset) for offset in (0, 8))
        code.call(kernel, arguments, code.scratch)


def _rest(code: Code, spins: Variable, give_way: Value) -> None:
    if code.target.is_x86:
        code.intrinsic("llvm.x86.sse2.pause", VOID)
    spins.value += 1
    with code.when(spins.value > _SPINS):
        code.call(give_way)
