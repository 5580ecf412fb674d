"""Timing exported files against the dense float model, as wholes and layer by layer."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from recipemgr.compression.plan import BLOCK4, Cut
from recipemgr.utils.onnx_runtime import open_session
from recipemgr.utils.timing import clock_for, in_turns

if TYPE_CHECKING:
    from recipemgr.engine import WhatIf, Zeros

Run = Callable[[], object]
Runtime = Literal["engine", "onnxruntime"]
RUNTIME_NAMES = {"engine": "recipemgr's engine", "onnxruntime": "ONNX Runtime"}
# A comparison lasts for so many of the dense model's calls, and within so many seconds.
_LEAST_CALLS, _MOST_CALLS = 60, 1000
_LEAST_SECONDS, _MOST_SECONDS = 0.5, 12
_PRECISE = 0.02  # the standard error at which it may end early, as a share of the speed-up


class Stopwatch:
    """Compares files with the ``dense`` one in ONNX Runtime, on the same ``inputs``."""

    def __init__(
        self, dense: Path, inputs: Mapping[str, Any], runtime: Runtime, threads: int
    ) -> None:
        self.runtime, self.threads = runtime, threads
        self._dense = open_session(dense, threads, shares_cores=True)
        self.feeds = {value.name: inputs[value.name] for value in self._dense.get_inputs()}
        self._clock = clock_for(threads)

    @cached_property
    def dense_seconds(self) -> float:
        return in_turns([self._run_dense], _LEAST_SECONDS, self._clock)[0]

    def _run_dense(self) -> None:
        self._dense.run(None, self.feeds)

    def speedups(self, *runs: Run) -> list[float]:
        """A busy machine is timed for longer: one unlucky figure makes a search prune too much."""
        for run in runs:
            run()  # the engine's first call makes its plan
        least = max(_LEAST_SECONDS, _LEAST_CALLS * self.dense_seconds)
        most = min(_MOST_SECONDS, _MOST_CALLS * self.dense_seconds)
        start, rounds = self._clock(), list[list[float]]()
        while (spent := self._clock() - start) < least or (spent < most and not is_precise(rounds)):
            dense, *others = in_turns([self._run_dense, *runs], 0, self._clock)
            rounds.append([dense / other for other in others])
        return [statistics.geometric_mean(own) for own in zip(*rounds, strict=True)]

    def run_of(self, path: Path) -> Run:
        if self.runtime == "engine":
            from recipemgr.engine import Engine

            session = Engine(path, self.threads)
        else:
            session = open_session(path, self.threads, shares_cores=True)
        return lambda: session.run(None, self.feeds)

    def share(self, run: Run) -> float:
        """Its time over the dense model's."""
        return 1 / self.speedups(run)[0]


def is_precise(rounds: Sequence[Sequence[float]]) -> bool:
    """Whether the rounds agree well enough on the speed-up of each file."""
    return len(rounds) > 2 and all(
        statistics.stdev(own) / math.sqrt(len(own)) <= _PRECISE * statistics.fmean(own)
        for own in zip(*rounds, strict=True)
    )


class LayerTimer:
    """Times a file in the engine as if some of its weights were pruned.

    Args:
        shapes: The outputs and inputs of each of the model's weights, in the order of their use.
    """

    def __init__(
        self, path: Path, shapes: Mapping[str, tuple[int, int]], stopwatch: Stopwatch
    ) -> None:
        from recipemgr.engine import Unsupported, WhatIf

        self._stopwatch, self._numbers = stopwatch, dict[str, list[int]]()
        try:
            self._what_if: WhatIf = WhatIf(path, stopwatch.feeds, stopwatch.threads)
        except Unsupported:
            return
        self._numbers = match_layers(shapes, self._what_if.shapes)

    def shares(self, cuts: Sequence[Cut | None]) -> dict[str, list[float]]:
        """By weight, its time with each cut, over the dense model's in ONNX Runtime.

        The weights that the engine cannot run are left out.
        """
        if not self._numbers:
            return {}
        variants = [self._zeros(dict.fromkeys(self._numbers, cut)) if cut else {} for cut in cuts]
        seconds, whole = self._what_if.layer_seconds(variants), self._stopwatch.dense_seconds
        shares = {
            name: [sum(variant[number] for number in numbers) / whole for variant in seconds]
            for name, numbers in self._numbers.items()
        }
        return {name: own for name, own in shares.items() if all(own)}

    def run_with(self, cuts: Mapping[str, Cut]) -> Run:
        engine, feeds = self._what_if.engine(self._zeros(cuts)), self._stopwatch.feeds
        return lambda: engine.run(engine.planner.graph.outputs, feeds)

    def _zeros(self, cuts: Mapping[str, Cut]) -> Zeros:
        return {
            number: (cut.sparsity, 4 if cut.pattern == BLOCK4 else 1)
            for name, cut in cuts.items()
            for number in self._numbers.get(name, ())
        }


def match_layers(
    weights: Mapping[str, tuple[int, int]], nodes: Sequence[tuple[int, int]]
) -> dict[str, list[int]]:
    """The numbers of each weight's nodes, by shape and order, as exporters rename weights.

    A weight whose shape no node has may have been split by outputs, as attention's is.
    """
    left, found = dict(enumerate(nodes)), {}
    for name, (outputs, inputs) in weights.items():
        for parts in (1, 2, 3):
            numbers = [n for n, shape in left.items() if shape == (outputs / parts, inputs)][:parts]
            if len(numbers) == parts:
                found[name] = numbers
                left = {n: shape for n, shape in left.items() if n not in numbers}
                break
    return found
