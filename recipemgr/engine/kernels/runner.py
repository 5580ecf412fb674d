"""The one foreign call that runs a list of steps, on one thread or several.

Each step has as many parts as there are threads. A thread does its own part, and then waits for
each of the others, or does it itself if nobody has begun it. So a thread that is late to wake, or
never gets a core, holds nobody up.

                  step 0      step 1
    thread 0    [ part 0 ]  [ part 0 ][ part 1 ]    a part is a list of kernel calls
    thread 1    [ part 1 ]   (has lost its core)

Steps are numbered on from one run to the next, so no counter is ever reset, and the caller need not
wait for a helper to return. A helper lingers for a moment, in case another run follows.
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
    - ``released``: where thread 0 puts the end of the steps that may run.
    - ``is_awake``: where a thread puts 0 when it returns.
    - The steps of a run, the number of threads, this thread's, and ``yield_function()``.
    - The first step and, for thread 0, the end.
    """

    family = "runner"

    def write(self, code: Code) -> None:
        calls, parts, progress, released, is_awake = code.arguments(5)
        steps, threads, me, give_way, first, end = code.arguments(6)
        with code.when(me.compare("==", 0)):
            _write(code, released, end)
        step, idle = Variable(first), Variable(first.like(0))
        with code.while_true(lambda: idle.value < (me > 0).select(me.like(_SPINS), me.like(1))):
            last = _read(code, released)
            for number in code.range(step.value, last):
                own = parts + (number - number / steps * steps) * threads * 8
                for turn in code.range(me, me + threads):
                    part = (turn < threads).select(turn, turn - threads)
                    counter = progress + part * PROGRESS_BYTES
                    _see_done(code, counter, number * 2, calls, own + part * 8, give_way)
                idle.value = first.like(0)
            step.value = last.at_least(step.value)
            idle.value += 1
            _pause(code)
        _write(code, is_awake, me.like(0))


def _see_done(
    code: Code, counter: Value, free: Value, calls: Value, bounds: Value, give_way: Value
) -> None:
    """Do a part if nobody has begun it, and otherwise wait until it is done."""
    seen, spins = Variable(_read(code, counter)), Variable(free.like(0))
    with code.while_true(lambda: seen.value < free + 2):
        with code.when(seen.value.compare("==", free)), code.when(_begin(code, counter, free)):
            _run(code, calls, bounds)
            _write(code, counter, free + 2)
        seen.value = _read(code, counter)
        with code.when(seen.value < free + 2):
            _pause(code)
            spins.value += 1
            with code.when(spins.value > _SPINS):
                code.call(give_way)


def _write(code: Code, counter: Value, value: Value) -> None:
    code.builder.atomic_rmw("xchg", code.pointer(counter).raw, value.raw, "release")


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


def _pause(code: Code) -> None:
    if code.target.is_x86:
        code.intrinsic("llvm.x86.sse2.pause", VOID)
