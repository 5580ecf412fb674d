"""Running a file as if its layers were pruned, to learn what pruning would gain."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recipemgr.engine.graph.layers import WeightLayer
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Graph, Unsupported, read_graph
from recipemgr.engine.kernels.targets import host_targets
from recipemgr.engine.kernels.views import Array
from recipemgr.engine.plans import Planner
from recipemgr.engine.runtime.dispatch import Dispatcher
from recipemgr.engine.runtime.profile import seconds_by_node
from recipemgr.engine.runtime.selfcheck import passes

# By a layer's number: its share of zeros, and how many neighbouring inputs are zeroed together.
Zeros = Mapping[int, tuple[float, int]]
_LEAST_ROUNDS, _MOST_ROUNDS, _ENOUGH_SECONDS = 9, 40, 12


class WhatIf:
    """A file with zeros at random places. It gives wrong results, in the right time.

    Attributes:
        names: The name of each layer's stored weight, in the order of the graph.

    Raises:
        Unsupported: If the engine cannot run the file.
    """

    def __init__(self, path: Path, feeds: Mapping[str, Array], threads: int) -> None:
        if not (targets := host_targets()):
            raise Unsupported("the engine has no kernels for this CPU, or may not run them")
        self._feeds, self._threads = feeds, threads
        self._dense = Planner(read_graph(path), next(iter(targets)), threads, passes, True)
        self.names = _weight_names(self._dense.graph, self._dense.layers)

    def engine(self, zeros: Zeros, everything: bool = False) -> Dispatcher:
        """Make a runner with these zeros. It places layers as ``Engine`` does, or takes all."""
        graph = self._dense.graph
        layers = {
            node: _Thinned(layer, graph, *zeros[number]) if number in zeros else layer
            for number, (node, layer) in enumerate(self._dense.layers.items())
        }
        return Dispatcher(self._dense.with_layers(layers, everything), self._threads)

    def layer_seconds(self, variants: Sequence[Zeros]) -> tuple[list[list[float]], float]:
        """Time each layer of each variant, and under the same load the first variant as a whole.

        A layer that cannot run in the engine gets 0.
        """
        engines = [self.engine(zeros, everything=True) for zeros in variants]
        rounds, wholes = list[list[list[float]]](), list[float]()
        end = time.perf_counter() + _ENOUGH_SECONDS
        while len(rounds) < (_MOST_ROUNDS if time.perf_counter() < end else _LEAST_ROUNDS):
            rounds.append([self._layer_seconds(engine) for engine in reversed(engines)][::-1])
            start = time.perf_counter()  # the first variant has the caches now
            engines[0].run(self._dense.graph.outputs, self._feeds)
            wholes.append(time.perf_counter() - start)
        return _usual(rounds), _usual(wholes)

    def _layer_seconds(self, engine: Dispatcher) -> list[float]:
        if token_plan := engine.token_plan:
            call = self._feeds, engine.workspaces, engine.helpers
            token_plan.run(*call)  # the variant before has taken the caches
            seconds = token_plan.seconds_by_node(*call)
            return [seconds[n] if n in token_plan.kernels else 0.0 for n in self._dense.layers]
        pieces = engine.route(self._feeds).pieces
        plan, images = pieces[0]
        feeds = {name: x[images] if pieces[1:] else x for name, x in self._feeds.items()}
        seconds_by_node(plan, feeds, engine)  # the variant before has taken the caches
        seconds = seconds_by_node(plan, feeds, engine)
        return [len(pieces) * seconds[n] if n in plan.kernels else 0.0 for n in self._dense.layers]


def _usual(rounds: Sequence[Any]) -> Any:
    """Average the times without the slowest rounds, in which the process may have had to wait.

    A shared core flips between two speeds, and a quantile would flip with it.
    """
    return np.sort(rounds, axis=0)[: len(rounds) * 4 // 5].mean(axis=0).tolist()


def _weight_names(graph: Graph, nodes: Iterable[Node]) -> list[str]:
    """Follow each node's weight back to the initializer that it is computed from."""
    made = graph.skeleton.graph.node
    sources = {name: node.input[0] for node in made if node.input for name in node.output}

    def stored(name: str) -> str:
        return stored(sources[name]) if name in sources else name

    return [stored(node.inputs[1]) for node in nodes]


class _Thinned(WeightLayer):
    def __init__(self, layer: WeightLayer, graph: Graph, sparsity: float, block: int) -> None:
        self._kept_fraction = (1 - sparsity) / max(1 - layer.sparsity, 1e-9)
        self._block = block
        super().__init__(layer.node, graph)

    def _read(self) -> tuple[Array, Array]:
        weights, scale = super()._read()
        rows, channels, *taps = weights.shape
        blocks = (rows, -(-channels // self._block), *taps)
        draws = np.random.default_rng(0).integers(256, size=blocks, dtype=np.uint8)
        keep = (draws < round(256 * self._kept_fraction)).repeat(self._block, axis=1)
        return weights * keep[:, :channels], scale
