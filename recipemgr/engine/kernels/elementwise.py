"""A formula over strided views, which may first be reduced along one axis.

This kernel runs all that is not a layer: copies, activations, norms, softmax, and the product of
two activations, which is a sum along an axis of a broadcast product. Its terms:

- A *view* is a tensor given by an address and strides (``views.py``), and a *formula* is the
  arithmetic that is done for each element (``formulas.py``).
- A *loop* walks one axis of the output, or several that are evenly spaced in every view. SIMD
  vectors lie along the innermost loop.
- A *reduction* combines *terms* along one more axis. It runs *across* vectors if each lane has
  an output of its own, and *along* them if the lanes hold neighbouring terms of one output.
- A *tile* is the rows and vectors that are computed at once, in registers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from recipemgr.engine.kernels.code import I32, Code, Value, Variable
from recipemgr.engine.kernels.epilogue import Epilogue, Finisher, epilogue_of
from recipemgr.engine.kernels.formulas import (
    Evaluator,
    Expression,
    Formula,
    Work,
    formula_of,
    substituted,
    views_in,
)
from recipemgr.engine.kernels.functions import NEUTRAL, OPERATIONS, across_lanes
from recipemgr.engine.kernels.jit import KernelCall
from recipemgr.engine.kernels.sizes import is_symbolic, larger, typical
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import LINE, Array, Layout, Shape, View, ceil_div, constant

Combine = Literal["add", "at_least", "at_most", "maximum", "minimum"]


class Reduction(NamedTuple):
    """A sum, maximum or minimum of ``terms`` along their last axis, which has ``length``."""

    combine: Combine
    terms: Expression
    length: int


def elementwise_work(
    output: View,
    layout: Layout,
    expression: Expression,
    reduction: Reduction | None,
    threads: int,
    target: Target,
) -> Work:
    """Make the kernel calls that write ``expression`` to ``output``, one for each thread.

    ``output`` must be whole rows of a matrix of ``layout``, as vectors spill past their ends.
    """
    order = layout.rows + layout.columns
    expression = _with_views(expression, output.shape, order)
    views = [output, *views_in(expression)]
    along = False
    if reduction:
        shape = (*output.shape, reduction.length)
        terms = _with_views(reduction.terms, shape, (len(order), *order))
        reduction = reduction._replace(terms=terms)
        views += views_in(terms)
        along = _lies_along_vectors(terms, layout)
    loops = _loops(output.shape, layout, views, along)
    rows = 1
    if reduction and not along:
        loops, rows = _sharing_loads(loops, views_in(reduction.terms))
    widest = 1 if along else 3 if rows > 1 and target.registers == 16 else 4
    tiling = _Tiling(rows, widest, along)
    return [
        [_call(part, output, expression, reduction, tiling, target)]
        for part in _parts(loops, threads)
    ]


class _Loop(NamedTuple):
    """A loop over neighbouring axes, of which ``axis`` is the innermost."""

    axis: int | None
    start: int
    stop: int
    is_row: bool


class _Tiling(NamedTuple):
    """The size of a tile in rows and vectors, and whether vectors lie along the reduction."""

    rows: int
    widest: int
    along: bool


def _with_views(expression: Expression, shape: Shape, order: Sequence[int]) -> Expression:
    def view(tensor: View | Array) -> View:
        if isinstance(tensor, np.ndarray):
            tensor = constant(
                tensor.reshape((1,) * (len(shape) - tensor.ndim) + tensor.shape), order
            )
        return tensor.broadcast(shape)

    return substituted(expression, view)


def _lies_along_vectors(terms: Expression, layout: Layout) -> bool:
    """Tell whether the reduced axis is the one that is contiguous in memory."""
    views = views_in(terms)
    columns = [axis for axis in layout.columns if terms.shape[axis] != 1]
    return all(view.strides[-1] in (0, view.dtype.itemsize) for view in views) and not any(
        view.strides[axis] == view.dtype.itemsize for view in views for axis in columns[-1:]
    )


def _loops(shape: Shape, layout: Layout, views: Sequence[View], along: bool) -> list[_Loop]:
    """List the kernel's loops, outermost first. There are always at least two.

    Axes that are evenly spaced in all views share one loop.
    """
    loops: list[_Loop] = []
    for axis in layout.rows + layout.columns:
        size, is_row = shape[axis], axis in layout.rows
        if size == 1:
            continue
        outer = loops[-1].axis if loops and loops[-1].is_row == is_row else None
        if outer is not None and all(v.strides[outer] == v.strides[axis] * size for v in views):
            size *= loops.pop().stop
        loops.append(_Loop(axis, 0, size, is_row))
    once = _Loop(None, 0, 1, is_row=False)
    output = views[0]
    if along or not loops or output.strides[loops[-1].axis or 0] != output.dtype.itemsize:
        loops.append(once)
    return loops if len(loops) > 1 else [once, *loops]


def _sharing_loads(loops: list[_Loop], terms: Sequence[View]) -> tuple[list[_Loop], int]:
    """Find a loop whose rows all load the same vectors, so that a tile can share those loads.

    Return the loops with that one next to the innermost, and the number of rows in a tile.
    """
    last = loops[-1].axis
    vectors = [view for view in terms if last is not None and view.strides[last]]
    for loop in loops[:-1]:
        if loop.is_row and vectors and not any(view.strides[loop.axis or 0] for view in vectors):
            others = [other for other in loops[:-1] if other is not loop]
            return [*others, loop, loops[-1]], 4
    return loops, 1


def _parts(loops: list[_Loop], threads: int) -> Iterator[list[_Loop]]:
    """Split the loops among the threads.

    A row is only cut at whole cache lines, so that no thread's spill reaches another's part.
    """
    number, unit = 0, 1
    columns = [loop for loop in loops if not loop.is_row and loop.axis is not None]
    if columns == loops[-1:] and typical(columns[0].stop) >= 4 * threads * LINE:
        number, unit = len(loops) - 1, LINE
    elif not loops[0].is_row:
        threads = 1
    size = loops[number].stop
    edges = [size * part // threads // unit * unit for part in range(threads)] + [size]
    for start, stop in itertools.pairwise(edges):
        if start != stop:
            part = loops[number]._replace(start=start, stop=stop)
            yield [*loops[:number], part, *loops[number + 1 :]]


def _call(
    loops: list[_Loop],
    output: View,
    expression: Expression,
    reduction: Reduction | None,
    tiling: _Tiling,
    target: Target,
) -> KernelCall:
    reach, overrun = 0, 1

    def looped(view: View) -> View:
        nonlocal reach
        strides = [0 if loop.axis is None else view.strides[loop.axis] for loop in loops]
        if len(view.shape) > len(output.shape):
            strides.insert(len(loops) if tiling.along else -1, view.strides[-1])
        reach = larger(reach, strides[-1] * target.lanes * overrun)
        return View(view.buffer, view.dtype, (1,) * len(strides), tuple(strides), view.offset)

    *_, rows, columns = loops
    count = columns.stop - columns.start
    vectors = ceil_div(count, target.lanes)
    width = ceil_div(typical(vectors), ceil_div(typical(vectors), tiling.widest) or 1) or 1
    if is_symbolic(count):  # there may be less than a tile
        vectors, overrun = ceil_div(count, width * target.lanes) * width, width
    bounds = [bound for loop in loops for bound in (loop.start, loop.stop)]
    bounds[-1] = columns.start + vectors * target.lanes
    epilogue, arguments = epilogue_of(expression, output, looped)
    reducing = None
    if reduction:
        formula, operands = formula_of(reduction.terms, looped)
        reducing = _Reducing(reduction.combine, formula, tiling.along)
        arguments += [reduction.length, *operands]
    height = 1 if is_symbolic(rows.stop) else min(tiling.rows, rows.stop - rows.start)
    kernel = ElementwiseKernel(len(loops), height, width, reducing, epilogue)
    return KernelCall(kernel, [*bounds, *arguments], reach=reach)


class _Reducing(NamedTuple):
    combine: Combine
    terms: Formula
    along: bool


@dataclass(frozen=True)
class ElementwiseKernel:
    """The kernel of ``loops`` nested loops, with tiles of ``rows`` rows by ``width`` vectors."""

    family = "elementwise"

    loops: int
    rows: int
    width: int
    reducing: _Reducing | None
    epilogue: Epilogue

    def write(self, code: Code) -> None:
        bounds = [code.arguments(2) for _ in range(self.loops)]
        finish = Finisher(code, self.epilogue)
        if self.reducing:
            length, terms = code.argument(), Evaluator(code, self.reducing.terms)

        steps = [*[1] * (self.loops - 2), self.rows, self.width * code.target.lanes]
        for *outer, row, column in _nested(code, bounds, steps):
            rows = [(*outer, row + offset) for offset in range(self.rows)]
            results: Sequence[Sequence[Value | None]]
            if self.reducing is None:
                results = [[None] * self.width]
            elif self.reducing.along:
                results = [[_along(code, self.reducing.combine, terms, (*rows[0], column), length)]]
            else:
                results = self._across(code, self.reducing.combine, terms, rows, column, length)
            for number, position in enumerate(rows):
                finish(results[number], (*position, column))

    def _across(
        self,
        code: Code,
        combine: Combine,
        terms: Evaluator,
        rows: Sequence[Sequence[Value]],
        column: Value,
        length: Value,
    ) -> list[list[Value]]:
        """Reduce a tile in which each lane has an output of its own."""
        neutral = code.constant(code.floats, NEUTRAL[combine])
        totals = [[Variable(neutral) for _ in range(self.width)] for _ in rows]
        for index in code.range(0, length):
            for row, own in zip(rows, totals, strict=True):
                for vector, total in enumerate(own):
                    term = terms((*row, index, column), vector, None)
                    total.value = OPERATIONS[combine](total.value, term)
        return [[total.value for total in own] for own in totals]


def _along(
    code: Code, combine: Combine, terms: Evaluator, position: Sequence[Value], length: Value
) -> Value:
    """Reduce terms that lie side by side in the lanes, and give the result in every lane."""
    lanes, join = code.target.lanes, OPERATIONS[combine]
    neutral = code.constant(code.floats, NEUTRAL[combine])
    total = Variable(neutral)
    for index in code.range(0, length, lanes):
        inside = code.lane_numbers() < (length - index).to(I32).splat()
        total.value = join(total.value, inside.select(terms((*position, index), 0, None), neutral))
    return across_lanes(combine, total.value)


def _nested(
    code: Code, bounds: Sequence[Sequence[Value]], steps: Sequence[int]
) -> Iterator[tuple[Value, ...]]:
    """Write nested loops, and yield their counters.

    A last step that would go too far starts earlier instead, and repeats some work.
    """
    if not bounds:
        yield ()
        return
    (start, stop), step = bounds[0], steps[0]
    for index in code.range(start, stop, step):
        first = index if step == 1 else index.at_most(stop - step)
        for inner in _nested(code, bounds[1:], steps[1:]):
            yield (first, *inner)
