"""The nodes before and after a transformer's body, which ONNX Runtime runs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from recipemgr.engine.graph.reading import Graph, Unsupported, consumers_in
from recipemgr.engine.kernels.views import Array
from recipemgr.engine.runtime.regions import open_nodes, run_session
from recipemgr.engine.tokens.sizes import ancestors

Kinds = Mapping[str, tuple[np.dtype[Any], int]]


class Outside:
    """The nodes that compute the ``wanted`` values from some whose types and ranks are ``given``.

    Attributes:
        inputs: The given values that it reads.
        read_by_value: Those of which it reads more than the shape.
    """

    def __init__(self, graph: Graph, wanted: Iterable[str], given: Kinds, threads: int) -> None:
        names = [name for name in dict.fromkeys(wanted) if name not in given]
        self._constants = {name: graph.constant(name) for name in names if graph.is_constant(name)}
        self._outputs = [name for name in names if name not in self._constants]
        self.nodes = ancestors(graph, self._outputs, given.__contains__)
        consumers = consumers_in(self.nodes)
        self.inputs = [name for name in consumers if name in given]
        self.read_by_value = {
            name for name in self.inputs if any(node.op != "Shape" for node in consumers[name])
        }
        made = {name for node in self.nodes for name in node.outputs}
        if not all(name in made or name in given or graph.is_constant(name) for name in consumers):
            raise Unsupported("an input does not say what rank it has")
        if self.nodes:
            kinds = {name: given[name] for name in self.inputs}
            self._session = open_nodes(graph, self.nodes, kinds, self._outputs, threads)

    def run(self, values: dict[str, Array]) -> None:
        """Read the inputs from ``values``, and add the wanted values to it."""
        values.update(self._constants)
        if self.nodes:
            feeds = {name: values[name] for name in self.inputs}
            results = run_session(self._session, self._outputs, feeds)
            values.update(zip(self._outputs, results, strict=True))
