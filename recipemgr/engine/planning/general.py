"""One plan for images and batches of every size, so that a new shape costs no planning.

The graph is lowered once, with symbolic sizes. Such a *general* plan has few kernels, which take
any size. A shape that recurs gets a *tuned* plan, with the kernels that suit it best. That places
and fuses the nodes as the general plan does, so that the two give the same bits.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from recipemgr.engine.graph.layers import CONVOLUTIONS
from recipemgr.engine.graph.shapes import ShapeInfo, TensorType
from recipemgr.engine.graph.symbolic_shapes import SymbolicShapes
from recipemgr.engine.kernels.sizes import SizeNeeded, Symbols, is_symbolic, typical
from recipemgr.engine.planning import batching
from recipemgr.engine.planning.batching import BatchPlan, Inputs
from recipemgr.engine.plans import ExecutionPlan, Planner

# Kernels are chosen for these sizes, by the number of an input's free axes besides its first.
# They differ from each other, and survive being halved five times.
_TYPICAL_BATCH, _TYPICAL_SIDES = 2, {0: (), 1: (2048,), 2: (192, 128), 3: (32, 64, 96)}
_VECTOR = 16  # rows of an MLP's batch, with fewer of which other layers belong in the engine

Declared = Mapping[str, tuple[np.dtype[Any], Sequence[object]]]
"""The type of each input, and its sizes, of which those that are no integers are free."""


def least_batch(planner: Planner, declared: Declared) -> int | None:
    """Find the least batch that a general plan should serve: 0 for all calls, or None for none.

    Where only the batch varies, its least sizes are few and common, so each gets its own plan.
    """
    free = {axis for _, sizes in declared.values() for axis in _free_axes(sizes)}
    if any(node.op in CONVOLUTIONS for node in planner.layers):
        return None if not free else 2 if free == {0} else 0
    return _VECTOR if free == {0} else None


class GeneralPlan:
    """The plan of a model for all sizes of its inputs.

    Raises:
        SizeNeeded: If the model has no such plan.
    """

    def __init__(self, planner: Planner, declared: Declared, threads: int) -> None:
        self._planner, self._threads, symbols = planner, threads, Symbols()
        least = least_batch(planner, declared) or 0
        inputs = _symbolic_inputs(declared, symbols, 4 * least or _TYPICAL_BATCH)
        self._typical = {name: tensor.at(typical) for name, tensor in inputs.items()}
        self._has_free_batch = all(is_symbolic(tensor.shape[0]) for tensor in inputs.values())
        self._cuts: dict[tuple[int, int], bool] = {}
        self._info = info = SymbolicShapes(planner.graph, inputs, symbols)
        if not all(map(info.is_typed, planner.layers)):
            raise SizeNeeded("the shape of a layer is not known")
        self._largest = batching.largest_stored(info)
        symbols.wanted(self._largest)
        self._shapes_at = symbols.evaluator()
        self._plan = planner.plan(info, threads)
        if least and not self._plan.stages:
            raise SizeNeeded("only larger batches may gain")
        self._plan.register(symbols)
        self._varying = info.varying(self._plan.reads | set(planner.graph.outputs))
        self._values_at = symbols.evaluator()

    def at(self, inputs: Inputs) -> BatchPlan | None:
        """Give the plan for a call's shapes, or None if those fail one of its conditions."""
        if not self._plan.stages:
            return BatchPlan([(self._plan, slice(None))])
        return batching.in_pieces(inputs, self._pieces(inputs, 1), self._plan_at)

    def tuned(self, inputs: Inputs) -> BatchPlan | None:
        """Plan anew for shapes that ``at`` takes, with the kernels that suit those best."""
        sizes = self._pieces(inputs, self._threads)
        return batching.in_pieces(inputs, sizes, self._tuned_at, self._threads)

    def _tuned_at(self, inputs: Inputs, threads: int) -> ExecutionPlan | None:
        info = self._info_at(inputs) if self._plan.stages else None
        return self._planner.shared_plan(info, threads, self._plan) if info else None

    def _info_at(self, inputs: Inputs) -> ShapeInfo | None:
        values = self._shapes_at(_sizes_of(inputs))
        return self._info.at(values) if values else None

    def _plan_at(self, inputs: Inputs, _: int) -> ExecutionPlan | None:
        with suppress(SizeNeeded):
            if values := self._values_at(_sizes_of(inputs)):
                return self._plan.at(values, self._info.values_at(self._varying, values))
        return None

    def _pieces(self, inputs: Inputs, threads: int) -> list[int]:
        if (batch := batching.batch_of(inputs)) < 2 or not self._has_free_batch:
            return []
        values = self._shapes_at(_sizes_of(batching.resized(inputs, 1)))
        sizes = (
            batching.piece_sizes(batch, batch * values(self._largest), threads) if values else []
        )
        return sizes * all(self._may_cut(batch, size) for size in set(sizes))

    def _may_cut(self, batch: int, size: int) -> bool:
        if (batch, size) not in self._cuts:
            piece, whole = (
                self._info_at(batching.resized(self._typical, n)) for n in (size, batch)
            )
            for info in filter(None, (piece, whole)):
                info.static |= info.derived
            self._cuts[batch, size] = bool(piece and whole and batching.is_piece(piece, whole))
        return self._cuts[batch, size]


def _free_axes(sizes: Sequence[object]) -> list[int]:
    return [axis for axis, size in enumerate(sizes) if not isinstance(size, int)]


def _symbolic_inputs(declared: Declared, symbols: Symbols, batch: int) -> dict[str, TensorType]:
    inputs, count = {}, 0
    for name, (dtype, sizes) in declared.items():
        free = _free_axes(sizes)
        sides = _TYPICAL_SIDES.get(len(set(free) - {0}))
        if sides is None or not sizes:
            raise SizeNeeded("too little is known of an input")
        usual = dict(zip(reversed(free), (*reversed(sides), batch), strict=False))
        shape = (
            size if isinstance(size, int) else symbols.free(count + axis, usual[axis])
            for axis, size in enumerate(sizes)
        )
        inputs[name], count = TensorType(dtype, tuple(shape)), count + len(sizes)
    return inputs


def _sizes_of(inputs: Inputs) -> list[int]:
    return [size for tensor in inputs.values() for size in tensor.shape]
