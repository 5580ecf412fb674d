"""The state of lowering: what each value is so far, and the steps that have been emitted.

A value stays an expression for as long as possible. Only when something needs it in memory is a
step emitted, which computes the whole expression in one pass.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from recipemgr.engine.graph.layers import WeightLayer
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.graph.shapes import ShapeInfo
from recipemgr.engine.kernels.elementwise import Reduction, elementwise_work
from recipemgr.engine.kernels.formulas import (
    Expression,
    Producer,
    Work,
    producer_in,
    substituted,
    views_in,
)
from recipemgr.engine.kernels.geometry import SlidingWindow
from recipemgr.engine.kernels.sizes import SizeNeeded, typical
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Array, Buffer, Layout, Shape, View, allocate, constant
from recipemgr.engine.lowering.algebra import Quantized
from recipemgr.engine.lowering.tables import tabulated

Value = Expression | Quantized
_AnyProducer = TypeVar("_AnyProducer", bound=Producer)
_WORTH_SPLITTING = 2**15  # elements: less takes no longer than the threads need to meet


class KernelStep(NamedTuple):
    """One pass of a kernel over a tensor. A profile lists its time under ``node``.

    A node is known by the family of its last step that is not auxiliary, if it has one.
    """

    node: Node
    work: Work
    is_auxiliary: bool = False

    @property
    def family(self) -> str:
        return next(call.kernel.family for part in self.work for call in part)


@dataclass
class Segment:
    """Steps that run with no return to Python, and the arrays that are copied in and out."""

    nodes: list[Node] = field(default_factory=list)
    imports: dict[str, View] = field(default_factory=dict)
    steps: list[KernelStep] = field(default_factory=list)
    exports: dict[str, View] = field(default_factory=dict)


@dataclass
class Lowering:
    """What the rule of an operator works with.

    Attributes:
        fusable: The values that need no memory, as all of their uses end in one kernel.
        overwritable: For a buffer, those that the step which writes it may write over.
        packed: The weights that the steps read.
        windows: Those that differ from what their nodes say, as they are for a stripe of an image.
        masks: Those of the convolutions, by their geometry.
        unfused: The values that were ``fusable``, and whose layout made them need memory after all.
    """

    info: ShapeInfo
    layers: dict[Node, WeightLayer]
    fusable: Collection[str]
    target: Target
    threads: int
    segment: Segment = field(default_factory=Segment)
    values: dict[str, Value] = field(default_factory=dict)
    overwritable: dict[Buffer, list[Buffer]] = field(default_factory=dict)
    packed: list[object] = field(default_factory=list)
    windows: dict[Node, SlidingWindow] = field(default_factory=dict)
    masks: dict[object, View] = field(default_factory=dict)
    unfused: set[str] = field(default_factory=set)
    _written: list[Expression] = field(default_factory=list)
    _origins: dict[Producer, Node] = field(default_factory=dict)
    _stored: dict[object, View] = field(default_factory=dict)

    def shape(self, name: str) -> Shape:
        return self.info.types[name].shape

    def dtype(self, name: str) -> np.dtype[Any]:
        return self.info.types[name].dtype

    def threads_for(self, elements: Any) -> int:
        return self.threads if typical(elements) >= _WORTH_SPLITTING else 1

    def static(self, node: Node, number: int, attribute: str = "", default: Any = None) -> Any:
        """Read an input that must be known before the run, or an older opset's ``attribute``."""
        name = node.input(number)
        if name and not self.info.is_known(name):
            raise Unsupported(f"its input {name!r} depends on the data")
        return self.info.value(name) if name else node.attributes.get(attribute, default)

    def check_broadcast(self, node: Node, names: Iterable[str]) -> None:
        """Refuse a node unless these inputs broadcast to its output. Inference may not check."""
        output = self.shape(node.outputs[0])
        for shape in map(self.shape, filter(None, names)):
            sizes = zip(reversed(shape), reversed(output), strict=False)
            if len(shape) > len(output) or any(size not in (1, full) for size, full in sizes):
                raise Unsupported("its inputs do not broadcast to its output")

    def value(self, name: str) -> Value:
        if name not in self.values:
            if self.info.holds_sizes(name):
                raise SizeNeeded("a size is used as data")
            if self.info.is_known(name):
                return self.info.value(name)
            imported = allocate(self.shape(name), self.dtype(name))
            self.values[name] = self.segment.imports[name] = imported
        return self.values[name]

    def expression(self, name: str) -> Expression:
        """Give a value as an expression, perhaps not yet computed. A rule may use it only once."""
        value = self.value(name)
        return value.values() if isinstance(value, Quantized) else value

    def materialized(self, name: str) -> Expression:
        """Store a value, if only as its integer codes, so that it is cheap to read many times."""
        value = self.value(name)
        if isinstance(value, Quantized):
            return Quantized(self.store(value.codes, value.grid.dtype), value.grid).values()
        return value if isinstance(value, np.ndarray) else self.view(name)

    def operands(self, node: Node) -> list[Expression]:
        """Give an elementwise node's inputs, of which only the latest kernel's stays unstored."""
        names = [name for name in node.inputs if name]
        shape = self.shape(node.outputs[0])
        is_free = {name: name in self.fusable and self.shape(name) == shape for name in names}
        operands = {n: self.expression(n) if is_free[n] else self.materialized(n) for n in names}
        producers = [producer for found in operands.values() if (producer := producer_in(found))]
        latest = max(producers, key=list(self._origins).index, default=None)
        for name, operand in operands.items():
            if producer_in(operand) not in (None, latest):
                operands[name] = self.materialized(name)
        return [operands[name] for name in names]

    def view(self, name: str, layout: Layout | None = None) -> View:
        """Store a value, in ``layout`` if there is a choice, and give its view."""
        view = self.store(self.expression(name), self.dtype(name), layout)
        if name in self.values:  # a constant stays one
            self.values[name] = view
        return view

    def defer(self, producer: _AnyProducer, instead_of: Producer | None = None) -> _AnyProducer:
        """Note the current node's kernel, whose step is emitted once its result is stored."""
        node = self._origins[instead_of] if instead_of else self.segment.nodes[-1]
        self._origins[producer] = node
        return producer

    def store(
        self, expression: Expression, dtype: DTypeLike = np.float32, layout: Layout | None = None
    ) -> View:
        """Emit the step that stores an expression, unless one has, and give the view."""
        if isinstance(expression, View) and expression.dtype == dtype:
            return expression
        if (key := (id(expression), np.dtype(dtype))) not in self._stored:
            if producer := producer_in(expression):
                layout = producer.layout
            layout = layout or layout_of(expression)
            self.write(expression, allocate(expression.shape, dtype, layout), layout)
        return self._stored[key]

    def write(self, expression: Expression, output: View, layout: Layout) -> None:
        """Emit the step that computes ``expression`` into ``output``.

        ``output`` must be whole rows of a matrix of ``layout``. If the expression has a producer,
        that must be its layout too.
        """
        producer = producer_in(expression)
        node = self._origins[producer] if producer else self.segment.nodes[-1]
        quick = tabulated(expression, partial(self._table, node))
        work = producer.work(quick, output) if producer else self.elementwise(output, layout, quick)
        self.segment.steps.append(KernelStep(node, work))
        self._stored[id(expression), output.dtype] = output
        self._written.append(expression)  # kept alive, so that no other gets its id

    def emit(self, work: Work) -> None:
        """Add a step that prepares or moves data for the current node."""
        self.segment.steps.append(KernelStep(self.segment.nodes[-1], work, is_auxiliary=True))

    def _table(self, node: Node, entries: Expression, dtype: DTypeLike) -> View:
        table = allocate(entries.shape, dtype)
        self.segment.steps.append(
            KernelStep(node, self.elementwise(table, Layout((), (0,)), entries))
        )
        return table

    def copy(self, view: View, layout: Layout) -> View:
        if (view, layout) not in self._stored:
            output = self._stored[view, layout] = allocate(view.shape, view.dtype, layout)
            work = elementwise_work(
                output, layout, view, None, self.threads_for(view.size), self.target
            )
            self.emit(work)
        return self._stored[view, layout]

    def elementwise(
        self,
        output: View,
        layout: Layout,
        expression: Expression,
        reduction: Reduction | None = None,
    ) -> Work:
        def aligned(tensor: View | Array) -> View | Array:
            """Transpose a broadcast operand beforehand, as it is read many times."""
            if isinstance(tensor, np.ndarray) or tensor.size == output.size or not layout.columns:
                return tensor
            tensor = tensor.broadcast(_with_rank(tensor.shape, len(output.shape)))
            is_gathered = typical(tensor.strides[layout.columns[-1]]) > tensor.dtype.itemsize
            return self.copy(tensor, layout) if is_gathered else tensor

        threads = self.threads_for(output.size * (reduction.length if reduction else 1))
        expression = substituted(expression, aligned)
        return elementwise_work(output, layout, expression, reduction, threads, self.target)

    def as_matrix(self, shape: Shape, layout: Layout) -> Callable[[View | Array], View]:
        """Make a function that views a tensor, broadcast to ``shape``, as rows and columns."""

        def matrix(tensor: View | Array) -> View:
            if isinstance(tensor, np.ndarray):
                sizes = list(_with_rank(tensor.shape, len(shape)))
                for axes in layout:
                    if math.prod(sizes[axis] for axis in axes) > 1:
                        sizes = [shape[a] if a in axes else size for a, size in enumerate(sizes)]
                tensor = constant(np.broadcast_to(tensor, sizes), layout.rows + layout.columns)
            view = tensor.broadcast(shape)
            found = view.matrix(layout) or self.copy(view, layout).matrix(layout)
            assert found
            return found

        return matrix


def _with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def layout_of(expression: Expression) -> Layout:
    """Choose the layout of the expression's producer, or else of its largest operand."""
    if producer := producer_in(expression):
        return producer.layout
    shape = expression.shape
    views = [t.broadcast(shape) for t in views_in(expression)]
    if not views:
        return Layout((), tuple(range(len(shape))))

    def merit(view: View) -> tuple[int, bool]:
        size = math.prod(n for n, stride in zip(shape, view.strides, strict=True) if stride)
        return typical(size), any(shape[axis] != 1 for axis in view.layout().rows)

    return max(views, key=merit).layout()
