"""A timeline as a table, and as plain data."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from recipemgr.modifiers.base import Modifier
from recipemgr.modifiers.forecast import SPARSITY
from recipemgr.recipe.preview.overall import MOST_APART, overall_sparsity
from recipemgr.recipe.run.forecast.timeline import UNKNOWN, Series, Timeline, other_epochs
from recipemgr.utils.table import Table
from recipemgr.utils.text import counted, few

_MOST_PLAIN_ROWS = 30


def heading(plan: Timeline) -> str:
    modifiers = counted(len(plan.recipe.ordered), "modifier")
    steps = f"{plan.clock.steps_per_epoch:g} steps an epoch"
    return f"{modifiers}, {counted(plan.epochs, 'epoch')}, planned at {steps}"


def table(plan: Timeline) -> Table:
    """A row for each epoch at which something begins or ends, and for round epochs between."""
    events = _events(plan)
    epochs = _epochs(plan, events)
    steps = [plan.clock.first_step(epoch) for epoch in epochs]
    columns = {
        "epoch": [f"{epoch:.10g}" for epoch in epochs],
        "phase": [plan.phase_at(epoch) for epoch in epochs],
        **dict(_columns(plan, steps)),
        "events": [few(events.get(epoch, []), 4) for epoch in epochs],
    }
    return Table(list(columns), list(zip(*columns.values(), strict=True)))


def legend(plan: Timeline) -> list[str]:
    """Which groups or parameters each column is about."""
    lines = [
        f"{title}: {few(names)}"
        for kind, curves in plan.quantities.items()
        for title, members in _titled(kind, curves).items()
        if (names := [name for series in members for name in series.names])
    ]
    if any(UNKNOWN in series.values for some in plan.quantities.values() for series in some):
        lines.append("?: depends on the model's weights")
    return lines


def as_data(plan: Timeline) -> dict[str, Any]:
    events = _events(plan)
    kinds = {kind.replace(" ", "_"): curves for kind, curves in plan.quantities.items()}

    def row(epoch: float) -> dict[str, Any]:
        step = plan.clock.first_step(epoch)
        values = {kind: [_known(s.at(step)) for s in curves] for kind, curves in kinds.items()}
        about = {"epoch": epoch, "step": step, "phase": plan.phase_at(epoch)}
        return {**about, **values, "events": events.get(epoch, [])}

    def changes(series: Series) -> dict[str, Any]:
        return {"of": series.names, "steps": series.steps, "values": [*map(_known, series.values)]}

    overall = overall_sparsity(plan)
    return {
        **({"overall_sparsity": changes(overall)} if overall else {}),
        "epochs": plan.epochs,
        "steps_per_epoch": plan.clock.steps_per_epoch,
        "phases": [phase._asdict() for phase in plan.phases],
        "rows": [row(epoch) for epoch in _epochs(plan, events)],
        **{kind: [changes(series) for series in curves] for kind, curves in kinds.items()},
    }


def _known(value: float | None) -> float | str | None:
    return "unknown" if value == UNKNOWN else value


def _titled(kind: str, curves: Sequence[Series]) -> dict[str, Sequence[Series]]:
    if 1 < len(curves) <= MOST_APART:
        return {f"{kind} {number}": [series] for number, series in enumerate(curves, 1)}
    return {kind: curves}


def _columns(plan: Timeline, steps: Sequence[int]) -> Iterator[tuple[str, list[str]]]:
    def cell(members: Sequence[Series], step: int, style: str) -> str:
        values = sorted(value for series in members if (value := series.at(step)) is not None)
        ends = ("?" if v == UNKNOWN else format(v, style) for v in values[:1] + values[-1:])
        return " to ".join(dict.fromkeys(ends))

    for kind, curves in plan.quantities.items():
        style = ".1%" if kind == SPARSITY else ".3g"
        if kind == SPARSITY and (overall := overall_sparsity(plan)):
            yield overall.names[0], [cell([overall], step, style) for step in steps]
        for title, members in _titled(kind, curves).items():
            yield title, [cell(members, step, style) for step in steps]


def _epochs(plan: Timeline, events: dict[float, list[str]]) -> list[float]:
    strides = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    stride = next(stride for stride in strides if plan.epochs <= stride * _MOST_PLAIN_ROWS)
    return sorted({*range(0, plan.epochs, stride), plan.epochs, *events})


def _events(plan: Timeline) -> dict[float, list[str]]:
    found: dict[float, Counter[str]] = {}
    for modifier in plan.recipe.ordered:
        for epoch, event in _events_of(modifier):
            if epoch <= plan.epochs:
                found.setdefault(round(epoch, 9), Counter())[event] += 1
    return {
        epoch: [event if count == 1 else f"{event} (x{count})" for event, count in counts.items()]
        for epoch, counts in found.items()
    }


def _events_of(modifier: Modifier) -> Iterator[tuple[float, str]]:
    name, window = modifier.tag.removesuffix("Modifier"), modifier.window
    if "epoch" in modifier.kinds:
        return
    if modifier.ignores_end or window.start == window.end:
        yield window.start, name
    else:
        yield window.start, f"{name} starts"
        yield window.end, f"{name} ends"
    for field, epoch in other_epochs(modifier):
        yield epoch, field.removesuffix("_epoch")
