"""From expressions to kernel calls, and the slots that those read and write.

A *stage* is one kernel call. Elementwise arithmetic joins the stage of the layer before it, or a
stage of its own, and a term gets a slot only if another stage reads it. A *phase* is the stages
that run one after another on a tile, while that is in the caches. A new phase begins only where a
kernel reads other tokens than its tile's, as attention does.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.kernels.formulas import Apply
from recipemgr.engine.kernels.jit import Argument, Kernel, KernelCall
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Buffer, round_up
from recipemgr.engine.planning.memory import place
from recipemgr.engine.tokens.kernels.dense import DenseKernel
from recipemgr.engine.tokens.kernels.dots import TILE
from recipemgr.engine.tokens.kernels.frame import FRAME_BYTES
from recipemgr.engine.tokens.kernels.linear import LinearKernel, panel_rows
from recipemgr.engine.tokens.kernels.rows import SelectKernel
from recipemgr.engine.tokens.kernels.slot_formulas import PACKED, UNROLL, FormulaKernel, SlotFormula
from recipemgr.engine.tokens.kernels.streams import OUTPUT_STEP, pack_linear
from recipemgr.engine.tokens.sources import (
    FormulaBuilder,
    Permuted,
    Product,
    Reduction,
    Result,
    Source,
    Term,
    by_channel,
    operands_of,
    terms_of,
    width_of,
)


class Schedule(NamedTuple):
    """The phases, each a list of calls with the nodes that they belong to.

    Attributes:
        arena: The bytes of all global slots, for each vector of tokens.
        scratch: The bytes of the frame and the local slots.
        selects: Whether the last phase works on just the tokens that the outputs need.
        phase_of: The number of the phase that each of the results asked for is in.
    """

    phases: list[list[tuple[Node, KernelCall]]]
    arena: int
    scratch: int
    selects: bool
    phase_of: dict[Result, int]


@dataclass(eq=False)
class _Slot(Buffer):
    """``size`` is the bytes of one vector of tokens."""

    is_global: bool = False


@dataclass(eq=False)
class _Stage:
    """``outputs`` lists what it stores or reduces, and ``phase`` counts back from the last."""

    order: int
    node: Node
    width: int
    source: Source | None = None
    outputs: dict[tuple[Term, str], _Slot] = field(default_factory=dict)
    reads: list[tuple[_Stage, bool]] = field(default_factory=list)
    phase: int = 0


class _Call(NamedTuple):
    node: Node
    kernel: Kernel
    arguments: list[Any]


class _Ready(NamedTuple):
    """When a term can first be had: in the registers of a stage, or only after it."""

    order: int
    is_after: bool


_CHEAP_STEPS = 5
_CALL_SCRATCH = _Slot(0)  # which begins after the local slots, and is as long as the call needs


def schedule(exports: Sequence[Result], may_select: bool, target: Target) -> Schedule:
    """Schedule all that the exports, and the islands' imports, need."""
    scheduler = _Scheduler(exports, target)
    phases = scheduler.phases()
    selects = may_select and len(phases) > 1
    if selects:
        phases[-1] = _on_selected_tokens(phases, scheduler.of_all_tokens)
    phase_of = {each: len(phases) - 1 - scheduler.stage_of[each].phase for each in exports}
    return Schedule(*_laid_out(phases), selects, phase_of)


class _Scheduler:
    def __init__(self, exports: Sequence[Result], target: Target) -> None:
        self._target = target
        self.of_all_tokens: set[_Slot] = set()
        self._stages: list[_Stage] = []
        self._followers: dict[tuple[int, int], _Stage] = {}
        self._ready: dict[Term, _Ready] = {}
        self._nodes: dict[int, Node] = {}  # whose time the stages after each one are
        self._users: defaultdict[Term, list[_Stage]] = defaultdict(list)
        self.stage_of: dict[Term, _Stage] = {}
        terms = _in_order(exports)
        for term in terms:
            self._ready[term] = self._first_chance(term)
        # Arithmetic waits for its first user, so that it is stored only if there are several.
        for term in reversed(terms):
            if isinstance(term, Apply | Permuted):
                stage = self.stage_of[term] = min(self._users[term], key=lambda s: s.order)
                for operand in operands_of(term) if isinstance(term, Apply) else ():
                    if width_of(operand) == stage.width:
                        self._users[operand].append(stage)

    def _new_stage(self, node: Node, width: int, source: Source | None = None) -> _Stage:
        self._stages.append(_Stage(len(self._stages), node, width, source))
        return self._stages[-1]

    def _first_chance(self, term: Term) -> _Ready:
        operands = operands_of(term)
        if isinstance(term, Apply):
            width = width_of(term)
            order, is_after = max(
                self._ready[each] if width_of(each) == width else self._once_stored(each)
                for each in operands
            )
            return _Ready(order, is_after or self._stages[order].width != width)
        if isinstance(term, Permuted):
            return self._once_stored(operands[0])
        if isinstance(term, Reduction):
            if term.size == 1:
                stage = self._computing(operands[0])
            else:
                stage = self._new_stage(term.node, width_of(operands[0]), term)
                self._users[operands[0]].append(stage)
            self._nodes[stage.order] = term.node
        else:
            for operand in operands:
                self._once_stored(operand)
            stage = self._new_stage(term.node, term.size, term)
        self.stage_of[term] = stage
        return _Ready(stage.order, not isinstance(term, Product))

    def _computing(self, term: Term) -> _Stage:
        """Give the first stage that can have a term in registers, and make that a user of it."""
        order, is_after = self._ready[term]
        stage, key = self._stages[order], (order, width_of(term))
        if is_after:
            if key not in self._followers:
                self._followers[key] = self._new_stage(self._nodes.get(order, stage.node), key[1])
            stage = self._followers[key]
        self._users[term].append(stage)
        return stage

    def _once_stored(self, term: Term) -> _Ready:
        is_stored = isinstance(term, Result | Reduction)
        return self._ready[term] if is_stored else _Ready(self._computing(term).order, True)

    def phases(self) -> list[list[_Call]]:
        """Make the calls, from the last to the first: a stage stores what later ones ask for."""
        for term in self.stage_of:
            if isinstance(term, Result | Reduction) and term.size:
                self._slot(term, self.stage_of[term])
        phases = defaultdict[int, list[_Call]](list)
        for stage in reversed(self._stages):
            if stage.outputs or isinstance(stage.source, Result):
                phases[stage.phase].insert(0, self._call(stage))
                for earlier, is_barrier in stage.reads:
                    earlier.phase = max(earlier.phase, stage.phase + is_barrier)
        return [phases[number] for number in sorted(phases, reverse=True)]

    def _slot(
        self, term: Term, reader: _Stage, kind: str = "store", is_barrier: bool = False
    ) -> _Slot:
        """Give the slot in which ``reader`` finds a term, and have its stage store it there."""
        stage = self.stage_of[term]
        if isinstance(term, Reduction) and kind == "store":
            kind = term.combine
        if (term, kind) not in stage.outputs:
            width = width_of(term)
            step = OUTPUT_STEP if isinstance(stage.source, Product) and kind == "store" else UNROLL
            rows = round_up(width, step) // PACKED.get(kind, 1)
            # With an odd number of rows, vectors do not compete for the same sets of the cache.
            stage.outputs[term, kind] = _Slot((rows | 1) * self._target.vector_bytes)
        if stage is not reader:
            reader.reads.append((stage, is_barrier))
        return stage.outputs[term, kind]

    def _call(self, stage: _Stage) -> _Call:
        source = stage.source
        if isinstance(source, Result):
            return self._result_call(stage, source)
        formula, arguments = self._formula(stage)
        if isinstance(source, Product):
            return self._linear_call(stage, source, formula, arguments)
        length = stage.width // source.size if source else stage.width
        kernel = FormulaKernel(formula, 1 if stage.width == 1 else UNROLL)
        return _Call(stage.node, kernel, [stage.width, length, *arguments])

    def _result_call(self, stage: _Stage, result: Result) -> _Call:
        whole, slots = terms_of(result.of_all_tokens), []
        stage.reads += [(self.stage_of[each], not each.size) for each in result.after]
        for operand in terms_of(result.operands):
            slots.append(self._slot(operand, stage, is_barrier=operand in whole))
            if operand in whole:
                self.of_all_tokens.add(slots[-1])
        slots += [*stage.outputs.values(), *[_CALL_SCRATCH] * result.uses_scratch]
        return _Call(stage.node, result.kernel, [*slots, *result.arguments])

    def _linear_call(
        self, stage: _Stage, product: Product, epilogue: SlotFormula, arguments: list[Any]
    ) -> _Call:
        arithmetic, target = product.arithmetic, self._target
        in_any_order = PACKED.keys().isdisjoint(dict(epilogue.outputs))
        packed = pack_linear(product.weights(), target, in_any_order)
        kind = arithmetic if arithmetic in PACKED else "store"
        inputs = self._slot(operands_of(product)[0], stage, kind)
        size, dense_kernel = target.vector_bytes, packed.dense and DenseKernel(arithmetic)
        # Sums that lie where their results will be take no room of their own in the caches.
        sums = next((slot for (_, kind), slot in stage.outputs.items() if kind == "store"), None)
        keeps_all = sums is not None or packed.block < packed.depth
        sums = sums or _Slot((packed.outputs if keeps_all else packed.band) * size)
        slots = inputs, sums, _Slot(panel_rows(packed) * size)
        streams = [part or 0 for part in (packed.dense, packed.sparse, dense_kernel)]
        sizes = product.size, packed.outputs, packed.band, packed.depth, packed.block
        kernel = LinearKernel(
            arithmetic, bool(packed.dense), packed.terms, packed.is_fused, epilogue
        )
        return _Call(stage.node, kernel, [*slots, *streams, *sizes, keeps_all * size, *arguments])

    def _is_cheap(self, term: Term) -> bool:
        """Tell whether a term just scales and shifts a stored one, as a norm's result does.

        Each stage computes such a term anew, which is quicker than to store it.
        """
        stage = self.stage_of[term]
        for _ in range(_CHEAP_STEPS):
            if not isinstance(term, Apply) or term.operation not in ("add", "subtract", "multiply"):
                return False
            wide = [operand for operand in operands_of(term) if width_of(operand) > 1]
            if len(wide) != 1:
                return False
            if self.stage_of[term := wide[0]] is not stage:
                return True
        return False

    def _formula(self, stage: _Stage) -> tuple[SlotFormula, list[Any]]:
        def leaf(term: Term) -> tuple[str, list[Any]] | None:
            if isinstance(term, Permuted) and term.size == stage.width:
                slot = self._slot(operands_of(term)[0], stage)
                return "permuted", [slot, by_channel(term.channels, np.int32)]
            if self.stage_of[term] is stage:
                return ("result", []) if isinstance(term, Product) else None
            if width_of(term) == stage.width and self._is_cheap(term):
                return None
            return "load" if width_of(term) == stage.width else "broadcast", [
                self._slot(term, stage)
            ]

        builder = FormulaBuilder(leaf)
        outputs = tuple(
            (kind, builder.number(term if kind in ("store", *PACKED) else operands_of(term)[0]))
            for term, kind in stage.outputs
        )
        formula = SlotFormula(tuple(builder.instructions), outputs)
        return formula, [*builder.arguments, *stage.outputs.values()]


def _in_order(roots: Sequence[Term]) -> list[Term]:
    """List each term once, after its operands. A model is too deep for recursion."""
    found: dict[Term, None] = {}
    stack = list(reversed(roots))
    while stack:
        if waiting := [term for term in operands_of(stack[-1]) if term not in found]:
            stack += reversed(waiting)
        else:
            found[stack.pop()] = None
    return list(found)


def _slots_in(calls: Sequence[_Call]) -> list[_Slot]:
    arguments = (argument for call in calls for argument in call.arguments)
    return list(dict.fromkeys(a for a in arguments if isinstance(a, _Slot) and a.size))


def _on_selected_tokens(phases: Sequence[list[_Call]], of_all_tokens: set[_Slot]) -> list[_Call]:
    """Rewrite the last phase, so that it first picks its tokens from the earlier phases' slots."""
    earlier = {slot for phase in phases[:-1] for slot in _slots_in(phase)} - of_all_tokens
    last = phases[-1]
    copies = {slot: _Slot(slot.size) for slot in _slots_in(last) if slot in earlier}
    selections = [_Call(last[0].node, SelectKernel(), list(pair)) for pair in copies.items()]

    def picked(argument: Any) -> Any:
        return copies.get(argument, argument) if isinstance(argument, _Slot) else argument

    return selections + [c._replace(arguments=list(map(picked, c.arguments))) for c in last]


def _laid_out(
    phases: Sequence[list[_Call]],
) -> tuple[list[list[tuple[Node, KernelCall]]], int, int]:
    """Give the slots their places. One that several phases use is global."""
    seen: set[_Slot] = set()
    for slots in map(_slots_in, phases):
        for slot in seen.intersection(slots):
            slot.is_global = True
        seen.update(slots)
    shared = place([[slot for slot in _slots_in(phase) if slot.is_global] for phase in phases])
    local = place([[s for s in _slots_in([call]) if not s.is_global] for p in phases for call in p])
    arena, scratch = (
        max((start + slot.size for slot, start in offsets.items()), default=0)
        for offsets in (shared, local)
    )
    local[_CALL_SCRATCH] = scratch

    def numbers(argument: Any) -> list[Argument]:
        if not isinstance(argument, _Slot):
            return [argument]
        start = FRAME_BYTES + TILE * local.get(argument, 0)
        start = shared[argument] if argument.is_global else start
        return [start, argument.size, int(argument.is_global)]

    calls = [
        [
            (call.node, KernelCall(call.kernel, [n for a in call.arguments for n in numbers(a)]))
            for call in phase
        ]
        for phase in phases
    ]
    return calls, arena, FRAME_BYTES + TILE * scratch
