"""Finding the plans for a call's shapes, and running them."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.graph.shapes import ShapeInfo, TensorType
from recipemgr.engine.kernels.jit import require_spare_memory
from recipemgr.engine.kernels.views import Array
from recipemgr.engine.planning import batching
from recipemgr.engine.planning.memory import Workspaces
from recipemgr.engine.planning.plans import ExecutionPlan, Planner, whole_file
from recipemgr.engine.runtime.helpers import Helpers
from recipemgr.engine.runtime.programs import ShapeMismatch, run_on_threads
from recipemgr.engine.runtime.regions import open_in_runtime, run_session
from recipemgr.engine.tokens.choice import FasterInRuntime, token_plan
from recipemgr.engine.tokens.plan import TokenPlan
from recipemgr.errors import UserError, warn
from recipemgr.utils.garbage import collection_paused

CACHED_SHAPES = 512

# A fork waits for any planning to end. Its child would inherit this lock, and LLVM's, for ever.
_PLANNING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_PLANNING.acquire,
        after_in_parent=_PLANNING.release,
        after_in_child=_PLANNING.release,
    )


class BatchPlan(NamedTuple):
    """How a call at one set of input shapes runs.

    Attributes:
        pieces: For each piece of the batch, its plan and the images that it takes.
        threads: How many pieces run at once.
    """

    pieces: list[tuple[ExecutionPlan, slice]]
    threads: int = 1


class Dispatcher:
    """Runs calls: a transformer's by its one plan, and others by a plan for each set of shapes.

    Calls from several threads are safe, as each borrows a workspace of its own.

    Attributes:
        token_plan: The plan for inputs of every shape, if the graph is a transformer.
    """

    def __init__(self, planner: Planner, threads: int, skip_padding: bool = False) -> None:
        self.planner, self._threads = planner, threads
        self.workspaces = Workspaces(threads)
        self._helpers: dict[int, Helpers] = {}
        self._batch_plans = OrderedDict[tuple[TensorType, ...], BatchPlan]()  # the last used last
        self._plans = WeakValueDictionary[object, ExecutionPlan]()
        self._failed_once: set[tuple[TensorType, ...]] = set()
        self._session: Any = None
        self.token_plan: TokenPlan | None = None
        self._for_all_shapes: BatchPlan | None = None
        with _PLANNING, suppress(Unsupported):
            try:
                self.token_plan = token_plan(planner, threads, skip_padding)
            except FasterInRuntime as reason:
                self._for_all_shapes = self._fallback(str(reason))

    @property
    def helpers(self) -> Helpers:
        """Give the pool of a call's other threads. A forked process gets its own."""
        if (process := os.getpid()) not in self._helpers:
            self._helpers[process] = Helpers(max(self._threads - 1, 1))
        return self._helpers[process]

    @property
    def session(self) -> Any:
        """Open the whole file in ONNX Runtime, once."""
        if self._session is None:
            with _PLANNING:
                self._session = self._session or open_in_runtime(
                    self.planner.graph.original().SerializeToString(), self._threads
                )
        return self._session

    def batch_plan(self, feeds: Mapping[str, Array]) -> BatchPlan:
        """Find the plan for a call's shapes, or make it."""
        if self._for_all_shapes:
            return self._for_all_shapes
        key = _types_of(feeds)
        if batch_plan := self._batch_plans.get(key):
            with suppress(KeyError):  # another thread has just dropped it
                self._batch_plans.move_to_end(key)
            return batch_plan
        with _PLANNING, collection_paused():
            try:
                inputs = dict(zip(feeds, key, strict=True))
                batch_plan = self._batch_plans.get(key) or self._new_batch_plan(inputs)
            except Exception as error:  # a fault of ours must not stop a valid file from running
                batch_plan = self._fallback(_reason_for(error))
                if self._may_pass(key, error):
                    return batch_plan
            self._remember(key, batch_plan)
        return batch_plan

    def _may_pass(self, key: tuple[TensorType, ...], error: Exception) -> bool:
        """Tell whether to plan these shapes again: after a lack of memory, or a first failure."""
        if isinstance(error, Unsupported) and error.__cause__ is None:
            return False
        is_first = key not in self._failed_once and len(self._failed_once) < CACHED_SHAPES
        if is_first:
            self._failed_once.add(key)
        return is_first or isinstance(error, MemoryError)

    def _remember(self, key: tuple[TensorType, ...], batch_plan: BatchPlan) -> None:
        with _PLANNING:
            self._batch_plans[key] = batch_plan
            if len(self._batch_plans) > CACHED_SHAPES:
                self._batch_plans.popitem(last=False)

    def _new_batch_plan(self, inputs: Mapping[str, TensorType]) -> BatchPlan:
        require_spare_memory()
        pieces = batching.pieces(ShapeInfo(self.planner.graph, inputs), self._threads)
        at_once = self._threads if len(pieces) >= self._threads else 1
        plans = {piece: self._plan(piece, self._threads // at_once) for piece in set(pieces)}
        for plan in plans.values():
            if not plan.stages or len(pieces) == 1:
                return BatchPlan([(plan, slice(None))])
        sizes = [next(iter(piece.inputs.values())).shape[0] for piece in pieces]
        ends = np.cumsum(sizes).tolist()
        parts = [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]
        return BatchPlan(list(zip(map(plans.__getitem__, pieces), parts, strict=True)), at_once)

    def _plan(self, piece: ShapeInfo, threads: int) -> ExecutionPlan:
        """Plan a piece of a batch, unless a batch of another size has the same piece."""
        key = (*piece.inputs.values(), threads)
        return self._plans.get(key) or self._plans.setdefault(
            key, self.planner.plan(piece, threads)
        )

    def _fallback(self, reason: str) -> BatchPlan:
        return BatchPlan(
            [(whole_file(dict.fromkeys(self.planner.graph.nodes, reason)), slice(None))]
        )

    def run(self, names: Sequence[str], feeds: Mapping[str, Array]) -> list[Any]:
        if self.token_plan:
            # A call that does not fit the plan goes on, to run or to be refused as any other.
            with suppress(ShapeMismatch, UserError):
                values = self.token_plan.run(feeds, self.workspaces, self.helpers)
                return [values[name].copy() if name in feeds else values[name] for name in names]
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


def _reason_for(error: Exception) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    warn(f"ONNX Runtime runs this file, as the engine failed to plan it: {error!r}")
    return "the engine failed to plan it"


def _types_of(feeds: Mapping[str, Array]) -> tuple[TensorType, ...]:
    return tuple(TensorType(array.dtype, array.shape) for array in feeds.values())
