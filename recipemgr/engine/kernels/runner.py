"""The one foreign call that runs a list of steps, on one thread or several.

Each step has as many parts as there are threads. A thread does its own part, and then waits for
each of the others, or does it itself if nobody has begun it. So a thread that is late to wake, or
never gets a core, holds nobody up. Between steps in which each keeps to its own memory, none waits.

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
from collections.abc import Callable
from dataclasses import dataclass

from recipemgr.engine.kernels.code import I1, I64, VOID, Code, Type, Value, Variable

_APART = 128  # bytes, so that two counters never share a pair of cache lines
PROGRESS_BYTES = 2 * _APART
_PATIENCE = 100  # spins, after which a thread takes over a part that nobody has begun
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
    - ``meetings``: for each step, 1 if all parts must be done before the next step begins.
    - ``progress``: for each part, a counter of the steps that are done, and one of those begun.
    - ``released``: where thread 0 puts the end of the steps that may run.
    - ``is_awake``: where a thread puts 0 when it returns.
    - The steps of a run, the number of threads, this thread's, and ``yield_function()``.
    - The first step and, for thread 0, the end.
    """

    family = "runner"

    def write(self, code: Code) -> None:
        calls, parts, meetings, progress, released, is_awake = code.arguments(6)
        steps, threads, me, give_way, first, end = code.arguments(6)
        with code.when(me.compare("==", 0)):
            _write(code, released, end)
        step, idle, is_alone = Variable(first), Variable(me.like(0)), Variable(me.like(0))
        with code.while_true(lambda: idle.value < (me > 0).select(me.like(_SPINS), me.like(1))):
            last = _read(code, released)
            for number in code.range(step.value, last):
                meets = code.load(I64, meetings + (number - number / steps * steps) * 8)
                awaited = (meets + (number + 1).compare("==", last).to(I64, False) > 0).select(
                    threads, me.like(1)
                )
                for turn in code.range(me, me + awaited):
                    part = (turn < threads).select(turn, turn - threads)
                    counter = progress + part * PROGRESS_BYTES
                    # A part is best left to its own thread, whose cache has its inputs.
                    is_own = turn.compare("==", me)
                    patience = is_own.select(me.like(0), (is_alone.value ^ 1) * _PATIENCE)
                    run = functools.partial(_run, code, calls, parts + part * 8, steps, threads)
                    has_run = _see_done(code, counter, number, patience, run, give_way)
                    is_alone.value = is_own.select(is_alone.value, has_run)
                idle.value = first.like(0)
            step.value = last.at_least(step.value)
            idle.value += 1
            _pause(code)
        _write(code, is_awake, me.like(0))


def _see_done(
    code: Code,
    done: Value,
    step: Value,
    patience: Value,
    run: Callable[[Value], None],
    give_way: Value,
) -> Value:
    """Wait until a part is done up to ``step``. Do what nobody begins in time, and give 1 if so."""
    spins, has_run, seen = (
        Variable(step.like(0)),
        Variable(step.like(0)),
        Variable(_read(code, done)),
    )
    with code.while_true(lambda: seen.value < step + 1):
        is_due = spins.value.compare("==", patience & (has_run.value - 1))
        with code.when(is_due), code.when(_begin(code, done + _APART, seen.value)):
            run(seen.value)
            _write(code, done, seen.value + 1)
            has_run.value = step.like(1)
        now = _read(code, done)
        spins.value = (now > seen.value).select(step.like(0), spins.value + 1)
        seen.value = now
        with code.when(spins.value > 0):
            _pause(code)
        with code.when(spins.value > _SPINS):
            code.call(give_way)
    return has_run.value


def _write(code: Code, counter: Value, value: Value) -> None:
    code.emit(VOID, f"store atomic {value}, {code.pointer(counter)} release, align 8")


def _read(code: Code, counter: Value) -> Value:
    return code.emit(I64, f"load atomic i64, {code.pointer(counter)} acquire, align 8")


def _begin(code: Code, counter: Value, free: Value) -> Value:
    """Claim a part. This is true for exactly one of the threads that try."""
    swap = f"cmpxchg {code.pointer(counter)}, {free}, {free + 1} acquire acquire"
    return code.emit(I1, f"extractvalue {code.emit(Type('{i64, i1}'), swap)}, 1")


def _run(code: Code, calls: Value, parts: Value, steps: Value, threads: Value, step: Value) -> None:
    bounds = parts + (step - step / steps * steps) * threads * 8
    for number in code.range(code.load(I64, bounds), code.load(I64, bounds + 8)):
        kernel, arguments = (code.load(I64, calls + number * 16 + offset) for offset in (0, 8))
        code.call(kernel, arguments, code.scratch)


def _pause(code: Code) -> None:
    if code.target.is_x86:
        code.intrinsic("llvm.x86.sse2.pause", VOID)
