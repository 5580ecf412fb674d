"""Finding the plans for a call's shapes, and running them."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, cast

import numpy as np

from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.graph.shapes import ShapeInfo, TensorType
from recipemgr.engine.kernels.jit import require_spare_memory
from recipemgr.engine.kernels.sizes import SizeNeeded
from recipemgr.engine.kernels.views import Array
from recipemgr.engine.planning import batching
from recipemgr.engine.planning.batching import BatchPlan, Inputs
from recipemgr.engine.planning.general import Declared, GeneralPlan, least_batch
from recipemgr.engine.planning.memory import Workspaces
from recipemgr.engine.plans import ExecutionPlan, Planner, whole_file
from recipemgr.engine.runtime.helpers import Helpers
from recipemgr.engine.runtime.programs import ShapeMismatch, run_on_threads
from recipemgr.engine.runtime.regions import open_in_runtime, run_session
from recipemgr.engine.tokens.choice import FasterInRuntime, token_plan
from recipemgr.engine.tokens.plan import TokenPlan
from recipemgr.errors import UserError, warn
from recipemgr.utils.garbage import collection_paused

CACHED_SHAPES = 512
_Key = tuple[TensorType, ...]

# A fork waits for any planning to end. Its child would inherit this lock, and LLVM's, for ever.
_PLANNING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_PLANNING.acquire,
        after_in_parent=_PLANNING.release,
        after_in_child=_PLANNING.release,
    )


@dataclass
class _Entry:
    """The plan for one set of shapes. While that is the general one, its ``calls`` are counted."""

    batch_plan: BatchPlan
    calls: int | None = None


class Dispatcher:
    """Runs calls: by one plan for all shapes where there is one, or else by a plan for each.

    Calls from several threads are safe, as each borrows a workspace of its own.

    Attributes:
        token_plan: The plan for inputs of every shape, if the graph is a transformer.
    """

    def __init__(self, planner: Planner, threads: int, skip_padding: bool = False) -> None:
        self.planner, self._threads = planner, threads
        self.workspaces = Workspaces(threads)
        self._helpers: dict[int, Helpers] = {}
        self._entries = OrderedDict[_Key, _Entry]()  # the last used last
        self._declared: Declared = {}
        self._least_batch: int | None = None
        self._failed_once: set[_Key] = set()
        self._session: Any = None
        self.token_plan: TokenPlan | None = None
        self._for_all_shapes: BatchPlan | None = None
        with _PLANNING, suppress(Unsupported):
            try:
                self.token_plan = token_plan(planner, threads, skip_padding)
            except FasterInRuntime as reason:
                self._for_all_shapes = self._fallback(str(reason))

    def plan_for_all_sizes(self, declared: Declared) -> None:
        """Make the general plan of a model whose images may vary. Any other's waits for a batch."""
        if not (self.token_plan or self._for_all_shapes):
            self._declared, self._least_batch = declared, least_batch(self.planner, declared)
            with _PLANNING:
                self._general_for({})

    def _general_for(self, inputs: Inputs) -> GeneralPlan | None:
        least = self._least_batch
        return None if least is None or batching.batch_of(inputs) < least else self._general

    @cached_property
    def _general(self) -> GeneralPlan | None:
        try:
            with suppress(SizeNeeded, Unsupported):
                require_spare_memory()
                return GeneralPlan(self.planner, self._declared, self._threads)
        except MemoryError:
            raise
        except Exception as error:  # a fault of ours must not stop a valid file from running
            warn(
                f"the engine failed to plan this file for all shapes ({error!r}), so it plans "
                "each, and ONNX Runtime runs what that leaves"
            )
        return None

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

    def route(self, feeds: Mapping[str, Array], tunes: bool = True) -> BatchPlan:
        """Find the plan for a call's shapes, or make it.

        Unless it ``tunes`` at once, the general plan serves a shape until that has had more calls
        than there are shapes. So a stream of mixed shapes never waits for a plan.
        """
        if self._for_all_shapes:
            return self._for_all_shapes
        key = _types_of(feeds)
        if entry := self._entries.get(key):
            with suppress(KeyError):  # another thread has just dropped it
                self._entries.move_to_end(key)
            if (calls := entry.calls) is None:
                return entry.batch_plan
            if not tunes and calls < len(self._entries):
                entry.calls = calls + 1
                return entry.batch_plan
        with _PLANNING, collection_paused():
            return self._planned(key, feeds, tunes or entry is not None)

    def _planned(self, key: _Key, feeds: Mapping[str, Array], tunes: bool) -> BatchPlan:
        inputs, entry = dict(zip(feeds, key, strict=True)), self._entries.get(key)
        if entry and entry.calls is None:  # another thread was first
            return entry.batch_plan
        general = None
        try:
            general = (for_all := self._general_for(inputs)) and for_all.at(inputs)
            if general and not tunes:
                self._remember(key, _Entry(general, 1))
                return general
            require_spare_memory()
            batch_plan = self._tuned(general, feeds) if general else self._own_plan(inputs)
        except Exception as error:  # a fault of ours must not stop a valid file from running
            reason = _reason_for(error)
            batch_plan = general or self._fallback(reason)
            if self._may_pass(key, error):
                return batch_plan
        self._remember(key, _Entry(batch_plan))
        return batch_plan

    def _tuned(self, general: BatchPlan, feeds: Mapping[str, Array]) -> BatchPlan:
        """Give the tuned plan, unless it rounds otherwise, as it may where its layouts differ."""
        assert self._general
        tuned = self._general.tuned(dict(zip(feeds, _types_of(feeds), strict=True)))
        if tuned is None or not tuned.pieces[0][0].stages:
            return general
        names, noise = self.planner.graph.outputs, {name: _noise(x) for name, x in feeds.items()}
        with suppress(ShapeMismatch, UserError):
            ours, theirs = (self._run_batch(plan, names, noise) for plan in (tuned, general))
            if all(map(partial(np.array_equal, equal_nan=True), ours, theirs)):
                return tuned
        return general

    def _may_pass(self, key: _Key, error: Exception) -> bool:
        """Tell whether to plan these shapes again: after a lack of memory, or a first failure."""
        if isinstance(error, Unsupported) and error.__cause__ is None:
            return False
        is_first = key not in self._failed_once and len(self._failed_once) < CACHED_SHAPES
        if is_first:
            self._failed_once.add(key)
        return is_first or isinstance(error, MemoryError)

    def _remember(self, key: _Key, entry: _Entry) -> None:
        with _PLANNING:
            self._entries[key] = entry
            if len(self._entries) > CACHED_SHAPES:
                self._entries.popitem(last=False)

    def _own_plan(self, inputs: Inputs) -> BatchPlan:
        """Plan for shapes that no general plan takes."""
        graph = self.planner.graph
        shapes = cache(lambda *types: ShapeInfo(graph, dict(zip(inputs, types, strict=True))))
        whole, batch = shapes(*inputs.values()), batching.batch_of(inputs)
        sizes = batching.piece_sizes(batch, batching.largest_stored(whole), self._threads)
        pieces = (shapes(*batching.resized(inputs, size).values()) for size in set(sizes))
        is_exact = all(batching.is_piece(piece, whole) for piece in pieces)

        def plan(piece: Inputs, threads: int) -> ExecutionPlan:
            return self.planner.shared_plan(shapes(*piece.values()), threads)

        return cast(BatchPlan, batching.in_pieces(inputs, sizes * is_exact, plan, self._threads))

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
        batch_plan = self.route(feeds, tunes=False)
        if batch_plan.pieces[0][0].stages:
            try:
                return self._run_batch(batch_plan, names, feeds)
            except ShapeMismatch as reason:
                self._remember(_types_of(feeds), _Entry(self._fallback(str(reason))))
        return run_session(self.session, names, feeds)

    def _run_plan(
        self, plan: ExecutionPlan, names: Sequence[str], feeds: Mapping[str, Array]
    ) -> list[Any]:
        with self.workspaces.borrowed(plan.arena) as workspace:
            values = plan.run(feeds, workspace, self.helpers)
        return [values[name].copy() if name in feeds else values[name] for name in names]

    def _run_batch(
        self, batch_plan: BatchPlan, names: Sequence[str], feeds: Mapping[str, Array]
    ) -> list[Any]:
        if len(batch_plan.pieces) == 1:
            return self._run_plan(batch_plan.pieces[0][0], names, feeds)
        waiting, results = iter(list(enumerate(batch_plan.pieces))), {}

        def take(_: int) -> None:
            for number, (plan, images) in waiting:
                own = {name: array[images] for name, array in feeds.items()}
                results[number] = self._run_plan(plan, names, own)

        run_on_threads(take, batch_plan.threads, self.helpers)
        in_order = (results[number] for number in sorted(results))
        return [np.concatenate(parts) for parts in zip(*in_order, strict=True)]


def _noise(x: Array) -> Array:
    """Make an input on which rounding shows, as it may not on a warm-up's zeros."""
    random = np.random.default_rng(0)
    if x.dtype == np.uint8:
        return random.integers(256, size=x.shape, dtype=np.uint8)
    return random.standard_normal(x.shape, np.float32) if x.dtype == np.float32 else x


def _reason_for(error: Exception) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    warn(f"ONNX Runtime runs this file, as the engine failed to plan it: {error!r}")
    return "the engine failed to plan it"


def _types_of(feeds: Mapping[str, Array]) -> _Key:
    return tuple(TensorType(array.dtype, array.shape) for array in feeds.values())
