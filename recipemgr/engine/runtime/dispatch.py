"""Finding the plans for a call's shapes, and running them."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.graph.shapes import Facts, TensorType
from recipemgr.engine.kernels.views import Array
from recipemgr.engine.planning import batching
from recipemgr.engine.planning.memory import Workspaces
from recipemgr.engine.planning.plans import Plan, Planner, whole_file
from recipemgr.engine.runtime.programs import ShapeMismatch, run_on_threads
from recipemgr.engine.runtime.regions import run_session
from recipemgr.errors import warn
from recipemgr.utils.onnx_runtime import open_session

CACHED_SHAPES = 64


class Route(NamedTuple):
    """How a call at one set of input shapes runs.

    Attributes:
        pieces: For each piece of the batch, its plan and the images that it takes.
        threads: How many pieces run at once.
    """

    pieces: list[tuple[Plan, slice]]
    threads: int = 1


class Dispatcher:
    """Runs calls, and keeps the plans for the shapes that it has seen last.

    Calls from several threads are safe, as each borrows a workspace of its own.
    """

    def __init__(self, planner: Planner, threads: int) -> None:
        self.planner, self._threads = planner, threads
        self.workspaces = Workspaces(threads)
        self._helpers: dict[int, ThreadPoolExecutor] = {}
        self._routes: dict[tuple[TensorType, ...], Route] = {}  # the last used comes last
        self._lock, self._planning = threading.Lock(), threading.Lock()

    @property
    def helpers(self) -> ThreadPoolExecutor:
        """The other threads of a call. A forked process needs its own, as it inherits none."""
        if (process := os.getpid()) not in self._helpers:
            self._helpers[process] = ThreadPoolExecutor(max(self._threads - 1, 1), "recipemgr")
        return self._helpers[process]

    @functools.cached_property
    def session(self) -> Any:
        """The whole file in ONNX Runtime."""
        return open_session(self.planner.graph.original().SerializeToString(), self._threads)

    def route(self, feeds: Mapping[str, Array]) -> Route:
        key = _types_of(feeds)
        route = self._routes.get(key)
        if route is None:
            with self._planning:
                route = self._routes.get(key) or self._new_route(dict(zip(feeds, key, strict=True)))
        self._remember(key, route)
        return route

    def _remember(self, key: tuple[TensorType, ...], route: Route) -> None:
        with self._lock:
            self._routes.pop(key, None)
            self._routes[key] = route
            if len(self._routes) > CACHED_SHAPES:
                del self._routes[next(iter(self._routes))]

    def _new_route(self, inputs: Mapping[str, TensorType]) -> Route:
        try:
            pieces = batching.pieces(Facts(self.planner.graph, inputs), self._threads)
            at_once = self._threads if len(pieces) >= self._threads else 1
            plans = {
                piece: self.planner.plan(piece, self._threads // at_once) for piece in set(pieces)
            }
        except Unsupported as reason:
            return self._fallback(str(reason))
        except Exception as error:  # a fault of ours must not stop a valid file from running
            warn(f"ONNX Runtime runs this file, as the engine failed to plan it: {error!r}")
            return self._fallback("the engine failed to plan it")
        for plan in plans.values():
            if not plan.stages or len(pieces) == 1:
                return Route([(plan, slice(None))])
        sizes = [next(iter(piece.inputs.values())).shape[0] for piece in pieces]
        ends = np.cumsum(sizes).tolist()
        parts = [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]
        return Route(list(zip(map(plans.__getitem__, pieces), parts, strict=True)), at_once)

    def _fallback(self, reason: str) -> Route:
        return Route([(whole_file(dict.fromkeys(self.planner.graph.nodes, reason)), slice(None))])

    def run(self, names: Sequence[str], feeds: Mapping[str, Array]) -> list[Any]:
        route = self.route(feeds)
        plan = route.pieces[0][0]
        if not plan.stages:
            return run_session(self.session, names, feeds)
        try:
            if len(route.pieces) == 1:
                return self._run_plan(plan, names, feeds)
            return self._run_pieces(route, names, feeds)
        except ShapeMismatch as reason:
            self._remember(_types_of(feeds), self._fallback(str(reason)))
            return run_session(self.session, names, feeds)

    def _run_plan(self, plan: Plan, names: Sequence[str], feeds: Mapping[str, Array]) -> list[Any]:
        with self.workspaces.borrowed(plan.arena) as workspace:
            values = plan.run(feeds, workspace, self.helpers)
        return [values[name].copy() if name in feeds else values[name] for name in names]

    def _run_pieces(
        self, route: Route, names: Sequence[str], feeds: Mapping[str, Array]
    ) -> list[Any]:
        waiting, results = iter(list(enumerate(route.pieces))), {}

        def take(_: int) -> None:
            for number, (plan, images) in waiting:
                own = {name: array[images] for name, array in feeds.items()}
                results[number] = self._run_plan(plan, names, own)

        run_on_threads(take, route.threads, self.helpers)
        in_order = (results[number] for number in sorted(results))
        return [np.concatenate(parts) for parts in zip(*in_order, strict=True)]


def _types_of(feeds: Mapping[str, Array]) -> tuple[TensorType, ...]:
    return tuple(TensorType(array.dtype, array.shape) for array in feeds.values())
