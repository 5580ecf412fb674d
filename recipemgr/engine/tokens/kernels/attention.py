"""Fused attention: ``softmax(queries @ keys + bias) @ values`` for one tile of queries.

    for each sequence that has tokens in the tile:
        for each head:
            scores = the tile's queries times the sequence's keys      # a vector for each key
            weights = softmax of the scores over the keys              # each lane on its own
            output = weights times the sequence's values               # for its own lanes only

The scores of one head and one tile are all that is ever stored. ``heads.py`` describes the inputs.

In an INT8 model both products are done in integers, and in bytes where that is faster. Bytes would
blur large scores, so a query whose scores may be large takes 16-bit integers. Each query chooses
for itself, so that no result depends on what else is in the tile.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from recipemgr.engine.kernels.code import F32, I32, I64, Code, Type, Value, Variable
from recipemgr.engine.kernels.functions import (
    OPERATIONS,
    across_lanes,
    exp,
    in_step,
    nearest_integer,
    quick_exp,
)
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import LINE, round_up
from recipemgr.engine.tokens.kernels import dots
from recipemgr.engine.tokens.kernels.dots import LENGTH, TILE, Arithmetic
from recipemgr.engine.tokens.kernels.frame import POSITION, SEQUENCE, Frame
from recipemgr.engine.tokens.kernels.heads import has_byte_scores, has_byte_weights
from recipemgr.engine.tokens.kernels.rows import load_rows, point_at_rows
from recipemgr.engine.tokens.kernels.slot_formulas import FormulaWriter, SlotFormula, reduced

HIGHEST_FILL = -1e9  # of a mask that replaces scores
_TOP_WEIGHT = 254  # rounding a running total may add 1 to a weight
# The most for the scales of a query's and a key's bytes, times the root of their depth. Rounding
# moves a score by about 20 times that, and the scores of most keys by far less.
_COARSEST = 5e-3
_IN_CELL = {"float": 1, "INT16": 2, "INT8": 4}
_KEY_STEP = 8  # the keys are rounded up to it in scratch memory


def attention_scratch(keys: int, target: Target) -> int:
    """Count the bytes for the scores and the bias of a tile, at so many keys."""
    return 2 * (round_up(keys, _KEY_STEP) + _KEY_STEP) * TILE * target.vector_bytes


class _Operand(NamedTuple):
    """The addresses of one head's queries, keys or values. Only integers have scales."""

    cells: Value
    scales: Value
    bytes: Value
    byte_scales: Value


class _Head(NamedTuple):
    """One head of one sequence, which has tokens in ``width`` vectors of the tile from ``low``."""

    number: Value
    low: Value
    width: Value
    key_count: Value
    queries: _Operand
    keys: _Operand
    values: _Operand


@dataclass(frozen=True)
class AttentionKernel:
    """It takes the slots of queries, keys, values, output and scratch memory, and the bias array.

    Then come the heads, the channels of a query and of a value, the factor of all scores, the floor
    of a query's largest score, and the formulas' arguments. With a finite floor, a query with every
    key at minus infinity gives zeros, and not NaN.

    Attributes:
        arithmetic: That of queries and keys, and ``mixing`` that of weights and values.
        fills: Whether a bias of at most ``HIGHEST_FILL`` replaces the score, and is not added.
        before_bias: A formula of the scores, such as a cap. ``after_bias`` is another.
        of_weights: A formula of the softmax's result, such as a rounding, if there is any.
    """

    arithmetic: Arithmetic
    mixing: Arithmetic
    fills: bool
    before_bias: SlotFormula
    after_bias: SlotFormula
    of_weights: SlotFormula | None

    @property
    def family(self) -> str:
        return f"attention {self.arithmetic}"

    def write(self, code: Code) -> None:
        _Writer(self, Frame(code)).write()


class _Writer:
    def __init__(self, kernel: AttentionKernel, frame: Frame) -> None:
        code = frame.code
        self.kernel, self.frame, self.code = kernel, frame, code
        self.queries, self.keys, self.values, self.output = (frame.slot() for _ in range(4))
        self.scratch, self.bias = frame.slot().origin, frame.array()
        self.heads, self.depth, self.value_depth = code.arguments(3)
        self.factor, self.floor = (code.argument(F32).splat() for _ in range(2))
        formulas = kernel.before_bias, kernel.after_bias, kernel.of_weights
        self.formulas = [FormulaWriter(frame, formula) for formula in formulas if formula]
        self.is_integer = kernel.arithmetic != "float"
        self.size, self.rows = code.target.vector_bytes, dots.dense_rows(code.target)
        self.pitch = frame.capacity * self.size
        # Scratch memory has a row for the largest scores and then the outputs' factors, one that
        # marks the lanes to store, and one for each key's scores.
        self.step = TILE * self.size
        self.tops, self.marks, self.scores = (self.scratch + self.step * row for row in range(3))

    def write(self) -> None:
        code, frame, lanes = self.code, self.frame, self.code.target.lanes
        for sequence in frame.each_sequence():
            begin, end, first_key, keys, key_position = frame.sequence(sequence)
            low = (begin / lanes - frame.first).at_least(0)
            high = ((end + lanes - 1) / lanes - frame.first).at_most(frame.count)
            biases = self.scores + (keys + _KEY_STEP) * self.step
            for number in code.range(0, self.heads):
                head = _Head(number, low, high - low, keys, *self._operands(number, low, first_key))
                start = sequence * self.bias.by_sequence + key_position * 4
                self._load_bias(number, start, (low, high), keys, biases)
                for in_bytes in self._each_turn(head, sequence):
                    self._score(head, in_bytes, biases)
                    for vector in code.range(0, head.width):
                        self._softmax(head, vector)
                    for arithmetic in self._each_type(self.kernel.mixing, has_byte_weights(keys)):
                        for width in dots.each_width(code, head.width):
                            self._mix(head, arithmetic, width)

    def _each_type(self, narrowest: Arithmetic, in_bytes: Value) -> Iterator[Arithmetic]:
        """Write a ``for``'s body for each type that the operands may have, to run if they do."""
        if narrowest != "INT8":
            yield narrowest
            return
        with self.code.branches(in_bytes) as (narrow, wide):
            with narrow:
                yield "INT8"
            with wide:
                yield "INT16"

    def _operands(self, number: Value, low: Value, first_key: Value) -> list[_Operand]:
        def operand(start: Value, depth: Value, pitch: Value | int, first: Value) -> _Operand:
            each = 2 if self.is_integer else 1
            scales = start + self.heads * (depth / each) * pitch
            as_bytes = scales + self.heads * pitch
            return _Operand(
                start + number * (depth / each) * pitch + first * (4 // each),
                scales + number * pitch + first * 4,
                as_bytes + (number * depth * pitch >> 2) + first,
                as_bytes + (self.heads * (depth >> 2) + number) * pitch,
            )

        return [
            operand(self.queries.at(low), self.depth, self.size, low.like(0)),
            operand(self.keys.origin + first_key * 4, self.depth, self.pitch, low.like(0)),
            operand(self.values.origin, self.value_depth, self.pitch, first_key),
        ]

    def _each_turn(self, head: _Head, sequence: Value) -> Iterator[Value]:
        """Write a loop that marks the queries in 16 bits, then those in bytes, if there are any."""
        code, has_bytes = self.code, self.kernel.arithmetic == "INT8"
        limit, turns = Variable(code.constant(code.floats, -math.inf)), Variable(sequence.like(1))
        if has_bytes:
            with code.when(has_byte_scores(head.key_count)):
                limit.value, turns.value = self._coarsest_query(head), sequence.like(2)
        for turn in code.range(0, turns.value):
            marked = Variable(turn.like(0))
            for vector in code.range(0, head.width):
                address = self.frame.token_address(SEQUENCE, head.low + vector)
                marks = code.load(code.integers, address).compare("==", sequence.to(I32).splat())
                if has_bytes:
                    address = head.queries.byte_scales + self.queries.stride * vector
                    is_fine = (code.load(code.floats, address) < limit.value).to(I32, signed=False)
                    marks &= is_fine.compare("==", turn.to(I32).splat())
                code.store(marks.to(I32), self.marks + vector * self.size)
                bits = marks.cast("bitcast", Type(f"i{marks.lanes}", marks.lanes))
                marked.value += bits.to(I64, signed=False)
            with code.when(marked.value > 0):
                yield turn > 0

    def _coarsest_query(self, head: _Head) -> Value:
        """Give the scale from which a query's bytes are too coarse for this head's keys."""
        code = self.code
        most = Variable(code.constant(code.floats, 0))
        for key in code.range(0, head.key_count, code.target.lanes):
            is_own = code.lane_numbers() < (head.key_count - key).to(I32).splat()
            scales = code.load(code.floats, head.keys.byte_scales + key * 4)
            most.value = most.value.at_least(is_own.select(scales, most.value))
        root = OPERATIONS["sqrt"](self.depth.to(I32).splat().cast("sitofp", code.floats))
        unit = OPERATIONS["absolute"](self.factor) * root * across_lanes("at_least", most.value)
        return unit.like(_COARSEST) / unit

    def _load_bias(
        self, head: Value, start: Value, vectors: tuple[Value, Value], keys: Value, biases: Value
    ) -> None:
        """Transpose the head's bias into scratch memory, unless the head before had the same."""
        code, frame, bias = self.code, self.frame, self.bias
        is_new = head.compare("==", 0).select(head.like(1), bias.by_head).compare("!=", 0)
        with code.when(bias.address.compare("!=", 0) & is_new):
            rows = bias.address + start + head * bias.by_head
            for vector in code.range(*vectors):
                point_at_rows(
                    frame,
                    lambda lane: rows + frame.token(POSITION, vector, lane) * bias.by_position,  # noqa: B023
                )
                load_rows(
                    frame, "float32", keys, biases + (vector - vectors[0]) * self.size, self.step
                )

    def _score(self, head: _Head, in_bytes: Value, biases: Value) -> None:
        """Store the scores, and the largest of each query. Those past the last key are not read."""
        code = self.code
        for vector in range(TILE):
            code.store(code.constant(code.floats, -math.inf), self.tops + vector * self.size)
        scales = [in_bytes.select(x.byte_scales, x.scales) for x in (head.queries, head.keys)]
        for key in code.range(0, head.key_count, self.rows):
            for arithmetic in self._each_type(self.kernel.arithmetic, in_bytes):
                for width in dots.each_width(code, head.width):
                    self._multiply(head, key, arithmetic, width)
            keys = self._some_keys(head, key)
            with code.branches(self.bias.address.compare("!=", 0)) as (biased, plain):
                with biased:
                    self._finish_scores(head, keys, scales, biases)
                with plain:
                    self._finish_scores(head, keys, scales, None)

    def _some_keys(self, head: _Head, first: Value) -> list[Value]:
        """Number the keys of one step. Past the end, the last key is repeated."""
        return [first, *((first + at).at_most(head.key_count - 1) for at in range(1, self.rows))]

    def _multiply(self, head: _Head, key: Value, arithmetic: Arithmetic, width: int) -> None:
        """Store the products of the queries and some keys, from ``key`` on."""
        code, is_bytes = self.code, arithmetic == "INT8"
        queries, keys = (x.bytes if is_bytes else x.cells for x in (head.queries, head.keys))
        starts = [code.in_register(queries + self.queries.stride * v) for v in range(width)]
        sums, row = dots.zero_sums(code, arithmetic, self.rows, width), Variable(keys + key * 4)
        for at, _, sum_ in dots.each_sum(sums) if is_bytes else ():
            first = head.keys.byte_scales + self.heads * self.pitch + key * 4
            sum_.value = code.load(I32, first + 4 * at).splat()
        end = self.depth * (self.size // _IN_CELL[arithmetic])
        for offset in code.range(0, end, self.size, is_never_empty=True):
            code.prefetch(row.value + 2 * LINE, LINE)
            tokens = [start + offset for start in starts]
            dots.add_step(arithmetic, sums, tokens, lambda at: row.value + 4 * at)
            row.value += self.pitch
        scores = code.in_register(self.scores + key * self.step)
        for at, vector, sum_ in dots.each_sum(sums):
            code.store(sum_.value, scores + (at * self.step + vector * self.size))

    def _finish_scores(
        self, head: _Head, keys: list[Value], scales: list[Value], biases: Value | None
    ) -> None:
        """Turn the products with some keys into scores."""
        code, sum_type = self.code, dots.sum_type(self.code, self.kernel.arithmetic)
        of_keys = [code.load(F32, scales[1] + key * 4).splat() for key in keys if self.is_integer]
        rows = [key * self.step for key in keys]
        for vector in code.range(0, head.width, is_never_empty=True):
            start, factor = self.scores + vector * self.size, self.factor
            scores = [code.load(sum_type, start + row).to(F32) for row in rows]
            if self.is_integer:
                factor *= code.load(code.floats, scales[0] + self.queries.stride * vector)
                scores = [score * scale for score, scale in zip(scores, of_keys, strict=True)]
            for at, row in enumerate(rows):
                score = self.formulas[0].of_result(scores[at] * factor)
                if biases is not None:
                    bias = code.load(code.floats, biases + vector * self.size + row)
                    score += bias
                    if self.kernel.fills:
                        score = (bias > HIGHEST_FILL).select(score, bias)
                scores[at] = self.formulas[1].of_result(score)
                code.store(scores[at], start + row)
            top = self.tops + vector * self.size
            code.store(reduced("at_least", code.load(code.floats, top), scores), top)

    def _softmax(self, head: _Head, vector: Value) -> None:
        """Turn one vector's scores into weights, and store the factor that its output lacks."""
        code, scores = self.code, self.scores + vector * self.size
        top = code.load(code.floats, self.tops + vector * self.size).at_least(self.floor)

        total, weighted, peak = (Variable(top.like(0)) for _ in range(3))

        def keep(weights: list[Value], keys: list[Value]) -> None:
            if self.is_integer:
                scales = (code.load(F32, head.values.scales + key * 4).splat() for key in keys)
                weights = [weight * scale for weight, scale in zip(weights, scales, strict=True)]
                weighted.value = reduced("add", weighted.value, weights)
                peak.value = reduced("at_least", peak.value, weights)
            for at, weight in enumerate(weights):
                code.store(weight, scores + keys[0] * self.step + at * self.step)

        for after in range(self.rows - 1):
            code.store(top.like(-math.inf), scores + (head.key_count + after) * self.step)
        for key in code.range(0, head.key_count, self.rows):
            rows = [scores + key * self.step + at * self.step for at in range(self.rows)]
            found = [code.load(code.floats, row) - top for row in rows]
            powers = in_step(quick_exp if self.is_integer else exp, found)
            total.value = reduced("add", total.value, powers)
            if not self.kernel.of_weights:
                keep(powers, self._some_keys(head, key))
            for power, row in zip(powers, rows, strict=True) if self.kernel.of_weights else ():
                code.store(power, row)
        # The largest score's power is 1, so only a query with no key has a smaller total.
        factor = (total.value < 0.5).select(top.like(0), top.like(1) / total.value)
        if self.kernel.of_weights:
            for key in code.range(0, head.key_count):
                power = code.load(code.floats, scores + key * self.step)
                keep([self.formulas[2].of_result(power * factor)], [key])
            factor = total.value * 0 + 1  # which keeps a NaN
        for arithmetic in self._each_type(self.kernel.mixing, has_byte_weights(head.key_count)):
            unit = top.like(1)
            if self.is_integer:
                is_bytes = arithmetic == "INT8"
                # The sum carries any NaN, which the peak has passed over.
                unit = peak.value * (1 / _TOP_WEIGHT) + weighted.value * 0
                unit = unit if is_bytes else weighted.value * (1 / LENGTH)
                self._round_weights(
                    scores, head.key_count, top.like(1) / unit, _IN_CELL[arithmetic]
                )
                unit = unit * (LENGTH / 127) if is_bytes else unit
            code.store(factor * unit, self.tops + vector * self.size)

    def _round_weights(self, scores: Value, keys: Value, factor: Value, each: int) -> None:
        """Pack the weights of ``each`` neighbouring keys into a cell, in place.

        It is their running total that is rounded, so that thousands of tiny weights are not lost.
        """
        code = self.code
        for after in range(each - 1):
            code.store(factor.like(0), scores + (keys + after) * self.step)
        total, rounded = Variable(factor.like(0)), Variable(code.constant(code.integers, 0))
        for key in code.range(0, keys, each):
            weights = (
                code.load(code.floats, scores + (key + at) * self.step) for at in range(each)
            )
            totals = [total.value + part * factor for part in itertools.accumulate(weights)]
            codes = [rounded.value, *map(nearest_integer, totals)]
            total.value, rounded.value = totals[-1], codes[-1]
            parts = ((codes[at + 1] - codes[at]) << 32 // each * at for at in range(each))
            code.store(functools.reduce(operator.xor, parts), scores + key * (self.step // each))

    def _mix(self, head: _Head, arithmetic: Arithmetic, width: int) -> None:
        """Multiply the weights by the values, and store the lanes that are marked."""
        code, each = self.code, _IN_CELL[arithmetic]
        pitch, steps = self.pitch / each, (head.key_count + each - 1) / each
        values = head.values.bytes if arithmetic == "INT8" else head.values.cells
        for next_channel in code.range(0, self.value_depth, self.rows):
            channel = next_channel.at_most(self.value_depth - self.rows)  # the last may overlap
            starts = [code.in_register(values + (channel + at) * pitch) for at in range(self.rows)]
            sums, weights = (
                dots.zero_sums(code, arithmetic, self.rows, width),
                Variable(self.scores),
            )
            for offset in code.range(0, steps * 4, 4):
                tokens = [weights.value + vector * self.size for vector in range(width)]
                dots.add_step(arithmetic, sums, tokens, lambda at: starts[at] + offset)  # noqa: B023
                weights.value += self.step
            for vector in range(width):
                is_own = code.load(code.integers, self.marks + vector * self.size) < 0
                factor = code.load(code.floats, self.tops + vector * self.size)
                first = head.number * self.value_depth + channel
                start = self.output.at(head.low + vector) + first * self.size
                for at, own in enumerate(sums):
                    address = start + at * self.size
                    result = own[vector].value.to(F32) * factor
                    code.store(is_own.select(result, code.load(code.floats, address)), address)
