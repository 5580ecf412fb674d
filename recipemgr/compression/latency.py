"""Timing exported files, as wholes and layer by layer, and as if they were pruned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recipemgr.compression.sensitivity import BLOCK4, LayerPruning
from recipemgr.export.runtime import Run, Runtime, Stopwatch, open_file

if TYPE_CHECKING:
    from recipemgr.engine import Zeros


Feeds = Mapping[str, Any]
WHOLE = "*"  # stands among the layers for the whole unpruned file


class FileTimer:
    """Times files on a stream of inputs, as a fraction of the dense file's time in ONNX Runtime.

    Args:
        example: The input on which single layers are timed.
        stream: The inputs on which whole files are timed, if not just the example.
    """

    def __init__(
        self, dense: Path, example: Feeds, stream: Sequence[Feeds], runtime: Runtime, threads: int
    ) -> None:
        self.stopwatch = Stopwatch(dense, example, runtime, threads)
        self.stream = [self.taken(feeds) for feeds in stream or [example]]
        self._dense = [self.run_of(dense, "onnxruntime")] if stream else []

    def taken(self, feeds: Feeds) -> Feeds:
        """Leave out the inputs that the file does not have."""
        return {name: feeds[name] for name in self.stopwatch.feeds}

    def run_of(
        self, path: Path, runtime: Runtime | None = None, stream: Sequence[Feeds] = ()
    ) -> Run:
        session = open_file(path, self.stopwatch.threads, runtime or self.stopwatch.runtime)
        return lambda: [session.run(None, feeds) for feeds in stream or self.stream]

    def latencies(self, *runs: Run) -> list[float]:
        """Time the functions in turns."""
        speedups = self.stopwatch.speedups(*runs, *self._dense)
        dense = speedups.pop() if self._dense else 1.0
        return [dense / speedup for speedup in speedups]


class LayerTimer:
    """Times a file in the engine, with zeros at random places. No weights are fitted.

    Layers go by the names of their weights, which export keeps. Latencies are fractions of the
    dense float model's in ONNX Runtime.
    """

    def __init__(self, path: Path, timer: FileTimer) -> None:
        from recipemgr.engine import Unsupported, WhatIf

        self._timer, self._nodes, stopwatch = timer, dict[str, list[int]](), timer.stopwatch
        try:
            self._what_if = WhatIf(path, stopwatch.feeds, stopwatch.threads)
        except Unsupported:
            return
        for number, name in enumerate(self._what_if.names):
            self._nodes.setdefault(name, []).append(number)

    def layer_latencies(self, prunings: Sequence[LayerPruning | None]) -> dict[str, list[float]]:
        """Time each layer with each pruning. Those that the engine cannot run are left out."""
        if not self._nodes:
            return {}
        variants = [self._zeros(dict.fromkeys(self._nodes, p)) if p else {} for p in prunings]
        seconds, whole = self._what_if.layer_seconds(variants)
        unit = self._timer.stopwatch.dense_seconds
        latencies = {
            name: [sum(variant[number] for number in numbers) / unit for variant in seconds]
            for name, numbers in self._nodes.items()
        }
        latencies[WHOLE] = [whole / unit] * len(variants)
        return {name: own for name, own in latencies.items() if all(own)}

    def latency(self, prunings: Mapping[str, LayerPruning]) -> float:
        """Time the whole file with some of its layers pruned."""
        engine, stream = self._what_if.engine(self._zeros(prunings)), self._timer.stream
        outputs = engine.planner.graph.outputs
        return self._timer.latencies(lambda: [engine.run(outputs, feeds) for feeds in stream])[0]

    def _zeros(self, prunings: Mapping[str, LayerPruning]) -> Zeros:
        return {
            number: (pruning.sparsity, 4 if pruning.pattern == BLOCK4 else 1)
            for name, pruning in prunings.items()
            for number in self._nodes.get(name, ())
        }
