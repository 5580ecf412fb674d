"""What every benchmark shares: interleaved timing, ratios with their spread, and flags."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--device", default="cpu", type=torch.device)
    return flags


def interleaved(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    device: torch.device,
    resets: Mapping[str, Callable[[], object]] | None = None,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, list[float]]:
    """Seconds of each contender in each round, after one round to warm up.

    They take turns, in alternating order, so that a change in the machine's load hits all.
    A contender's entry in ``resets`` runs before each of its turns, off the clock.
    """
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds + 1):
        for name in reversed(list(contenders)) if turn % 2 else contenders:
            if resets and name in resets:
                resets[name]()
            _synchronize(device)
            start = clock()
            contenders[name]()
            _synchronize(device)
            seconds[name].append(clock() - start)
    return {name: times[1:] for name, times in seconds.items()}


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@dataclass(frozen=True)
class Spread:
    """A median, with the quartiles around it."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Spread:
        if len(values) == 1:
            return cls(values[0], values[0], values[0])
        low, median, high = statistics.quantiles(values, n=4, method="inclusive")
        return cls(median, low, high)

    def __str__(self) -> str:
        return f"{self.median:.3g} ({self.low:.3g} to {self.high:.3g})"


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Spread:
    """Round by round."""
    return Spread.of([a / b for a, b in zip(numerators, denominators, strict=True)])


def report(what: str, figure: object, target: str, met: bool | None) -> None:
    """Print one row of a Markdown table. ``met`` is None where the target is for other hardware."""
    verdict = {True: "met", False: "MISSED", None: "not judged here"}[met]
    print(f"| {what} | {figure} | {target} | {verdict} |", flush=True)
