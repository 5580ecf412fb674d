"""Giving each thread a stripe of one image, in memory of its own.

Threads that share a matrix take lines from each other's caches, which on a server costs as much as
the second thread gains. So while an image is large, each thread lowers the same nodes for its own
rows of it. Only the *halo*, the rows that a window reads across the edge, passes between them:

    thread 0   Conv 1x1 -> rows 0..27  --+-> rows 0..28  -> Conv 3x3 -> rows 0..27
                                          x  halos
    thread 1   Conv 1x1 -> rows 28..55 --+-> rows 27..55 -> Conv 3x3 -> rows 28..55

The stripes are joined for a node that needs the whole image, and begin again at the next window.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

from recipemgr.engine.graph.layers import CONVOLUTIONS
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.kernels.formulas import Expression
from recipemgr.engine.kernels.geometry import SlidingWindow
from recipemgr.engine.kernels.sizes import is_symbolic
from recipemgr.engine.kernels.views import LINE, Buffer, View, allocate
from recipemgr.engine.lowering import elementwise
from recipemgr.engine.lowering.algebra import Quantized, add, without_factor
from recipemgr.engine.lowering.context import Lowering, Value
from recipemgr.engine.lowering.reductions import mean_of, reduce
from recipemgr.engine.lowering.resampling import copy_planes
from recipemgr.engine.lowering.windows import image_layout, window_of

_FEWEST_ROWS = 3  # of a stripe
_FEWEST_PIXELS = 10  # of a stripe, times the threads, as each of them reads all the weights
_POOLS = ("MaxPool", "AveragePool")
_LAYOUT = image_layout(4)


class Stripes:
    """Lowers each node by ``apply_rule``, either for each stripe or for the ``whole``."""

    def __init__(self, whole: Lowering, apply_rule: Callable[[Lowering, Node], None]) -> None:
        self._whole, self._apply_rule = whole, apply_rule
        self._striped: set[str] = set()
        self._stripes = [_for_one_thread(whole) for _ in range(whole.threads) if whole.threads > 1]

    def lower(self, node: Node) -> None:
        """Lower a node. The whole's segment gets it and its steps, whichever way it goes."""
        for lowering in (self._whole, *self._stripes):
            lowering.segment.nodes.append(node)
        if node.op == "GlobalAveragePool" and self._has_exact_sums(node.inputs[0]):
            self._average(node)
            return
        if not self._stripes or not self._suits(node):
            for name in node.reads:
                self.join(name)
            self._apply_rule(self._whole, node)
            return
        for name in node.outputs:
            for stripe, rows in zip(self._stripes, self._rows_of(name), strict=True):
                _set_height(stripe, name, len(rows))
        for name in node.reads:
            self._hand_out(name)
        restore = self._give_halos(node) if node.op in (*CONVOLUTIONS, *_POOLS) else []
        try:
            for stripe in self._stripes:
                self._apply_rule(stripe, node)
        finally:  # after a refusal, lowering goes on in order to find any others
            for stripe, value, height in restore:
                stripe.values[node.inputs[0]] = value
                _set_height(stripe, node.inputs[0], height)
        self._striped.update(node.outputs)
        self._flush()

    def join(self, name: str) -> None:
        """Give the whole a value that so far only the stripes have."""
        whole = self._whole
        if name not in self._striped or name in whole.values:
            return
        stored = [_stored(stripe, name) for stripe in self._stripes]
        self._flush()
        joined = _stacked(whole, [view for view, _ in stored])
        whole.values[name] = stored[0][1](joined)

    def _has_exact_sums(self, name: str) -> bool:
        """Tell whether the stripes have bytes, so few that floats add them alike in any order."""
        value = self._stripes[0].values.get(name) if name in self._striped else None
        is_small = value is not None and math.prod(self._whole.shape(name)[2:]) <= 2**16
        return is_small and isinstance(value, Quantized) and value.grid.is_uniform

    def _average(self, node: Node) -> None:
        """Combine the stripes' own sums, which is far less to pass on than the image."""
        name, sums = node.inputs[0], list[Expression]()
        for stripe in self._stripes:
            x, factor = without_factor(stripe.materialized(name))
            sums.append(_compact(stripe, stripe.store(reduce(stripe, "add", x, (2, 3)))))
        self._flush()
        total = self._whole.store(functools.reduce(add, sums), layout=_LAYOUT)
        count = math.prod(self._whole.shape(name)[2:])
        self._whole.values[node.outputs[0]] = mean_of(total, count, factor)

    def _suits(self, node: Node) -> bool:
        """Tell whether a node works row by row on a large image."""
        whole = self._whole
        shape, count = whole.shape(node.outputs[0]), len(self._stripes)
        if len(shape) != 4 or shape[0] != 1 or is_symbolic(*shape):
            return False
        if shape[2] // count < max(_FEWEST_ROWS, _FEWEST_PIXELS * count / shape[3]):
            return False
        images = [name for name in node.reads if self._is_image(name)]
        if any(len(whole.shape(name)) != 4 for name in images):
            return False
        if node.op in _POOLS or (node.op in CONVOLUTIONS and node in whole.layers):
            return images == [node.inputs[0]] and all(rows for rows, _ in self._windows(node))
        # The others only go on with stripes, or begin them where nothing is there to fuse with.
        if not any(n in self._striped or n in whole.info.inputs for n in images):
            return False
        others = (whole.shape(name)[-2:-1] for name in node.reads if name not in images)
        is_on_channels = node.op in ("Concat", "Split") and node.attributes.get("axis") in (1, -3)
        return (node.op in elementwise.RULES or is_on_channels) and set(others) <= {(), (1,)}

    def _is_image(self, name: str) -> bool:
        return not self._whole.info.is_known(name) and math.prod(self._whole.shape(name)[-2:-1]) > 1

    def _rows_of(self, name: str) -> list[range]:
        height, count = self._whole.shape(name)[2], len(self._stripes)
        return [range(height * n // count, height * (n + 1) // count) for n in range(count)]

    def _hand_out(self, name: str) -> None:
        """Give each stripe its part of a value of the whole's, or all of one that is broadcast."""
        if name in self._stripes[0].values or self._whole.info.is_known(name):
            return
        view, restored = _stored(self._whole, name)
        for number, stripe in enumerate(self._stripes):
            own = view
            if self._is_image(name):
                own = _rows(view, self._rows_of(name)[number])
                _set_height(stripe, name, own.shape[2])
            stripe.values[name] = restored(own)

    def _windows(self, node: Node) -> list[tuple[range, SlidingWindow]]:
        """Give each stripe's rows of a node's input, and its window on those."""
        layer = self._whole.layers.get(node)
        kernel = layer.shape[2:] if layer else tuple(node.attributes["kernel_shape"])
        window, found = window_of(self._whole, node, kernel), []
        for outputs in self._rows_of(node.outputs[0]):
            own = dataclasses.replace(window, outputs=(len(outputs), window.outputs[1]))
            top = outputs.start * window.strides[0] - window.pads[0]
            rows = range(max(top, 0), min(top + own.padded_inputs[0], window.inputs[0]))
            inputs, pads = (len(rows), window.inputs[1]), (rows.start - top, window.pads[1])
            found.append((rows, dataclasses.replace(own, inputs=inputs, pads=pads)))
        return found

    def _give_halos(self, node: Node) -> list[tuple[Lowering, Value, int]]:
        """Replace each stripe's input by the rows that its window reads. List what was there."""
        name, windows = node.inputs[0], self._windows(node)
        owned = self._rows_of(name)
        stored = [_stored(stripe, name) for stripe in self._stripes]
        if name in self._striped:
            pieces = self._exchange([view for view, _ in stored], owned, [n for n, _ in windows])
        else:
            image, _ = _stored(self._whole, name)
            pieces = [[_rows(image, needed)] for needed, _ in windows]
        before = []
        each = zip(self._stripes, windows, pieces, stored, owned, strict=True)
        for stripe, (needed, window), views, (_, restored), rows in each:
            before.append((stripe, stripe.values[name], len(rows)))
            stripe.windows[node] = window
            stripe.values[name] = restored(_stacked(stripe, views) if views[1:] else views[0])
            _set_height(stripe, name, len(needed))
        return before

    def _exchange(
        self, views: Sequence[View], owned: Sequence[range], needed: Sequence[range]
    ) -> list[list[View]]:
        """List for each stripe the rows that it needs: its own, and copies of the others'."""
        pieces: list[list[View]] = [[] for _ in views]
        for reader, owner in itertools.product(range(len(views)), repeat=2):
            rows = owned[owner]
            first, end = max(needed[reader].start, rows.start), min(needed[reader].stop, rows.stop)
            if first < end:
                view = _rows(views[owner], range(first - rows.start, end - rows.start))
                is_own = reader == owner
                pieces[reader].append(view if is_own else _compact(self._stripes[owner], view))
        self._flush()
        return pieces

    def _flush(self) -> None:
        """Move the stripes' steps to the whole, side by side."""
        for steps in itertools.zip_longest(*(stripe.segment.steps for stripe in self._stripes)):
            work = [list(itertools.chain(*step.work)) if step else [] for step in steps]
            self._whole.segment.steps.append(next(filter(None, steps))._replace(work=work))
        for stripe in self._stripes:
            stripe.segment.steps.clear()


def _for_one_thread(whole: Lowering) -> Lowering:
    info = copy.copy(whole.info)
    info.types = dict(info.types)
    return Lowering(
        info,
        whole.layers,
        whole.fusable,
        whole.target,
        1,
        overwritable=whole.overwritable,
        packed=whole.packed,
    )


def _set_height(stripe: Lowering, name: str, height: int) -> None:
    batch, channels, _, width = stripe.shape(name)
    types = stripe.info.types
    types[name] = types[name]._replace(shape=(batch, channels, height, width))


def _rows(view: View, rows: range) -> View:
    return view.sliced(2, slice(rows.start, rows.stop))


def _stored(lowering: Lowering, name: str) -> tuple[View, Callable[[View], Value]]:
    """Store a value, as bytes if it is quantized. The function makes a value of such a view."""
    value = lowering.value(name)
    layout = _LAYOUT if len(lowering.shape(name)) == 4 else None
    if isinstance(value, Quantized) and value.grid.is_uniform:
        codes = lowering.store(value.codes, value.grid.dtype, layout)
        return codes, lambda view: Quantized(view, value.grid)
    return lowering.view(name, layout), lambda view: view


def _compact(lowering: Lowering, view: View) -> View:
    """Copy what another thread will read to as few lines as it fits."""
    size = view.dtype.itemsize
    flat = View(Buffer(LINE * (view.size * size // LINE + 2)), view.dtype, (view.size,), (size,))
    output = flat.reshaped(view.shape)
    assert output
    copy_planes(lowering, [(view, output)])
    return output


def _stacked(lowering: Lowering, views: Sequence[View]) -> View:
    """Copy images of one width into one, each below the last."""
    _, channels, _, width = views[0].shape
    edges = list(itertools.accumulate((view.shape[2] for view in views), initial=0))
    output = allocate((1, channels, edges[-1], width), views[0].dtype, _LAYOUT, LINE)
    places = (_rows(output, range(*pair)) for pair in itertools.pairwise(edges))
    copy_planes(lowering, list(zip(views, places, strict=True)))
    return output
