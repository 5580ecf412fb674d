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
from recipemgr.engine.graph.shapes import ShapeInfo, TensorType
from recipemgr.engine.kernels.views import Array
from recipemgr.engine.planning import batching
from recipemgr.engine.planning.memory import Workspaces
from recipemgr.engine.planning.plans import ExecutionPlan, Planner, whole_file
from recipemgr.engine.runtime.programs import ShapeMismatch, run_on_threads
from recipemgr.engine.runtime.regions import run_session
from recipemgr.errors import warn
from recipemgr.utils.onnx_runtime import open_session

CACHED_SHAPES = 64


class BatchPlan(NamedTuple):
    """How a call at one set of input shapes runs.

    Attributes:
        pieces: For each piece of the batch, its plan and the images that it takes.
        threads: How many pieces run at once.
    """

    pieces: list[tuple[ExecutionPlan, slice]]
    threads: int = 1


class Dispatcher:
    """Runs calls, and keeps the plans for the shapes that it has seen last.

    Calls from several threads are safe, as each borrows a workspace of its own.
    """

    def __init__(self, planner: Planner, threads: int) -> None:
        self.planner, self._threads = planner, threads
        self.workspaces = Workspaces(threads)
        self._helpers: dict[int, ThreadPoolExecutor] = {}
        self._batch_plans: dict[tuple[TensorType, ...], BatchPlan] = {}  # the last used comes last
        self._lock, self._planning = threading.Lock(), threading.Lock()

    @property
    def helpers(self) -> ThreadPoolExecutor:
        """Give the pool of a call's other threads. A forked process gets its own."""
        if (process := os.getpid()) not in self._helpers:
            self._helpers[process] = ThreadPoolExecutor(max(self._threads - 1, 1), "recipemgr")
        return self._helpers[process]

    @functools.cached_property
    def session(self) -> Any:
        """Open the whole file in ONNX Runtime."""
        return open_session(self.planner.graph.original().SerializeToString(), self._threads)

    def batch_plan(self, feeds: Mapping[str, Array]) -> BatchPlan:
        key = _types_of(feeds)
        batch_plan = self._batch_plans.get(key)
        if batch_plan is None:
            with self._planning:
                batch_plan = self._batch_plans.get(key) or self._new_batch_plan(
                    dict(zip(feeds, key, strict=True))
                )
        self._remember(key, batch_plan)
        return batch_plan

    def _remember(self, key: tuple[TensorType, ...], batch_plan: BatchPlan) -> None:
        with self._lock:
            self._batch_plans.pop(key, None)
            self._batch_plans[key] = batch_plan
            if len(self._batch_plans) > CACHED_SHAPES:
                del self._batch_plans[next(iter(self._batch_plans))]

    def _new_batch_plan(self, inputs: Mapping[str, TensorType]) -> BatchPlan:
        try:
            pieces = batching.pieces(ShapeInfo(self.planner.graph, inputs), self._threads)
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
                return BatchPlan([(plan, slice(None))])
        sizes = [next(iter(piece.inputs.values())).shape[0] for piece in pieces]
        ends = np.cumsum(sizes).tolist()
        parts = [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]
        return BatchPlan(list(zip(map(plans.__getitem__, pieces), parts, strict=True)), at_once)

    def _fallback(self, reason: str) -> BatchPlan:
        return BatchPlan(
            [(whole_file(dict.fromkeys(self.planner.graph.nodes, reason)), slice(None))]
        )

    def run(self, names: Sequence[str], feeds: Mapping[str, Array]) -> list[Any]:
        batch_plan = self.batch_plan(feeds)
        plan = batch_plan.pieces[0][0]
        if not plan.stages:
            return run_session(self.session, names, feeds)
        try:
            if len(batch_plan.pieces) == 1:
                return self._run_plan(plan, names, feeds)
            return self._run_pieces(batch_plan, names, feeds)
        except ShapeMismatch as reason:
            self._remember(_types_of(feeds), self._fallback(str(reason)))
            return run_session(self.session, names, feeds)

    def _run_plan(
        self, plan: ExecutionPlan, names: Sequence[str], feeds: Mapping[str, Array]
    ) -> list[Any]:
        with self.workspaces.borrowed(plan.arena) as workspace:
            values = plan.run(feeds, workspace, self.helpers)
        return [values[name].copy() if name in feeds else values[name] for name in names]

    def _run_pieces(
        self, batch_plan: BatchPlan, names: Sequence[str], feeds: Mapping[str, Array]
    ) -> list[Any]:
        waiting, results = iter(list(enumerate(batch_plan.pieces))), {}

        def take(_: int) -> None:
            for number, (plan, images) in waiting:
                own = {name: array[images] for name, array in feeds.items()}
                results[number] = self._run_plan(plan, names, own)

        run_on_threads(take, batch_plan.threads, self.helpers)
        in_order = (results[number] for number in sorted(results))
        return [np.concatenate(parts) for parts in zip(*in_order, strict=True)]


def _types_of(feeds: Mapping[str, Array]) -> tuple[TensorType, ...]:
    return tuple(TensorType(array.dtype, array.shape) for array in feeds.values())
