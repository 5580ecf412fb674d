"""Timing the layers of an exported file, as they are and as if they were pruned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from recipemgr.compression.sensitivity import BLOCK4, LayerPruning
from recipemgr.export.runtime import Stopwatch

if TYPE_CHECKING:
    from recipemgr.engine import Zeros


class LayerTimer:
    """Times a file in the engine, with zeros at random places. No weights are fitted.

    Layers go by the names of their weights, which export keeps. Latencies are fractions of the
    dense float model's in ONNX Runtime.
    """

    def __init__(self, path: Path, stopwatch: Stopwatch) -> None:
        from recipemgr.engine import Unsupported, WhatIf

        self._stopwatch, self._nodes = stopwatch, dict[str, list[int]]()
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
        seconds, whole = self._what_if.layer_seconds(variants), self._stopwatch.dense_seconds
        latencies = {
            name: [sum(variant[number] for number in numbers) / whole for variant in seconds]
            for name, numbers in self._nodes.items()
        }
        return {name: own for name, own in latencies.items() if all(own)}

    def latency(self, prunings: Mapping[str, LayerPruning]) -> float:
        """Time the whole file with some of its layers pruned."""
        engine, feeds = self._what_if.engine(self._zeros(prunings)), self._stopwatch.feeds
        outputs = engine.planner.graph.outputs
        return self._stopwatch.relative_latency(lambda: engine.run(outputs, feeds))

    def _zeros(self, prunings: Mapping[str, LayerPruning]) -> Zeros:
        return {
            number: (pruning.sparsity, 4 if pruning.pattern == BLOCK4 else 1)
            for name, pruning in prunings.items()
            for number in self._nodes.get(name, ())
        }
