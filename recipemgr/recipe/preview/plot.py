"""A timeline as a picture: rates above, sparsities below, and the phases behind both."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recipemgr.errors import UserError, require
from recipemgr.recipe.preview.overall import overall_sparsity
from recipemgr.recipe.run.forecast.timeline import UNKNOWN, Series, Timeline
from recipemgr.utils.files import StrPath, replacing
from recipemgr.utils.text import few, one_line

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg", "webp")
_MOST_LABELS = 6
_SHADES = {
    "dense": "#f0f0f0",
    "pruning": "#fde3c0",
    "pruned": "#dcefd8",
    "quantizing": "#ece0f4",
    "dense_quantized": "#d9e7f7",
    "pruned_quantized": "#cfdcf2",
    "quantized_pruned": "#cfdcf2",
}


def save_plot(plan: Timeline, path: Path) -> None:
    save_figure(figure(plan), path)


def save_figure(picture: Figure, path: StrPath) -> None:
    path = Path(path)
    kind = path.suffix.lower().removeprefix(".")
    if kind not in _FORMATS:
        raise UserError(f"{path}: the name of a plot ends in one of .{', .'.join(_FORMATS)}")
    with replacing(path) as partial:
        picture.savefig(partial, format=kind, dpi=130)


def figure(plan: Timeline) -> Figure:
    require("matplotlib", "plot")
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch
    from matplotlib.ticker import PercentFormatter

    picture = Figure(figsize=(8, 2.2 * (2 + len(plan.others))), layout="constrained")
    above, *between, below = picture.subplots(2 + len(plan.others), sharex=True)
    for axes, (quantity, curves) in zip(between, plan.others.items(), strict=True):
        _draw(axes, plan, curves, quantity, "")
    _draw(above, plan, plan.rates, "learning rate", "left to the optimizer")
    if (overall := overall_sparsity(plan)) is None:
        _draw(below, plan, plan.sparsities, "sparsity", "no schedule of sparsities")
    else:
        _draw(below, plan, [overall], "sparsity", "")
        layers = [_stairs(below, plan, s, color="#999999", linewidth=0.5) for s in plan.sparsities]
        line = below.patches[-len(layers) - 1]
        line.set_zorder(2)
        below.legend([line, layers[0]], [*overall.names, "single layers"], fontsize="small")
    above.set_ylim(bottom=0)
    below.set(xlabel="epoch", xlim=(0, plan.epochs or 1), ylim=(-0.02, 1.02))
    below.yaxis.set_major_formatter(PercentFormatter(1))
    names = dict.fromkeys(phase.name for phase in plan.phases[:-1] or plan.phases)
    shades = [Patch(color=_SHADES[name], label=name.replace("_", ", ")) for name in names]
    picture.legend(handles=shades, loc="outside upper center", ncols=len(shades), frameon=False)
    return picture


def _stairs(axes: Axes, plan: Timeline, series: Series, **style: Any) -> Any:
    epochs = [*map(plan.clock.epoch_of, series.steps), plan.epochs or 1]
    values = [math.nan if value in (None, UNKNOWN) else value for value in series.values]
    return axes.stairs(values, epochs, baseline=None, **style)


def _draw(axes: Axes, plan: Timeline, curves: Sequence[Series], title: str, if_empty: str) -> None:
    for phase in plan.phases[:-1]:
        axes.axvspan(phase.start, phase.end, color=_SHADES[phase.name], linewidth=0)
    for series in curves:
        _stairs(axes, plan, series, linewidth=1.8)
    axes.set_ylabel(title)
    axes.spines[["top", "right"]].set_visible(False)
    if not curves:
        axes.text(0.5, 0.5, if_empty, transform=axes.transAxes, ha="center", color="#666666")
    elif 1 < len(curves) <= _MOST_LABELS:
        # matplotlib drops a label that starts with _, and reads $...$ as mathematics.
        labels = [f" {one_line(few(series.names, 1))}".replace("$", r"\$") for series in curves]
        lines = list(axes.patches)[-len(curves) :]
        axes.legend(lines, labels, loc="best", fontsize="small")
