"""What ``compress`` returns, as a table and as a plot."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import nn

from recipemgr.errors import require
from recipemgr.recipe.preview.plot import save_figure
from recipemgr.utils.files import StrPath
from recipemgr.utils.table import Table, paragraph
from recipemgr.utils.text import counted

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["Candidate", "Compressed", "Interrupted"]


@dataclass(frozen=True)
class Candidate:
    """A model that ``compress`` built and scored.

    Attributes:
        name: What was done to it, in a few words.
        speedup: How many times as fast its file is as the dense float model in ONNX Runtime.
        score: The dense model's score, less what this one lost.
        recipe: The text of the recipe that gives it.
        timed: Whether its file was timed. If not, ``speedup`` adds up the times of its layers.

    Example:
        >>> max(result.candidates, key=lambda each: each.speedup).name  # doctest: +SKIP
        'INT8, 10 layers 78% sparse'
    """

    name: str
    speedup: float
    score: float
    recipe: str = field(repr=False)
    timed: bool = True


@dataclass(frozen=True, repr=False)
class Compressed:
    """What ``compress`` returns. It prints as a table of the candidates, in a notebook too.

    Attributes:
        model: The compressed model, in eval mode.
        recipe: The text of a recipe that gives it, when applied with the same batches.
        speedup: How many times as fast its exported file is as the dense float model's.
        score: What ``evaluate`` gave, or else its score on the samples that confirmed it.
        candidates: All that were tried, slowest first, with the dense model and this one.
        score_name: What the score is, for the table and the plot.
        dense_score: The dense model's score on the same samples.
        speedup_over_int8: How many times as fast it is as ONNX Runtime's own dense INT8, or None
            if ONNX Runtime cannot quantize the model.
        interval: Where the drop on new data lies, with a confidence of 90% or more. It is None
            with ``evaluate``.
        samples: How many samples are behind the score, or None with ``evaluate``.
        resolution: The side in pixels of the images that the model takes, if that was lowered.

    Example:
        >>> result = compress(model, loader, speedup=3)  # doctest: +SKIP
        >>> result.plot("tradeoff.png")  # doctest: +SKIP
    """

    model: nn.Module
    recipe: str
    speedup: float
    score: float
    candidates: Sequence[Candidate]
    score_name: str = "score"
    dense_score: float = 100.0
    speedup_over_int8: float | None = None
    interval: tuple[float, float] | None = None
    samples: int | None = None
    resolution: int | None = None

    @property
    def drop(self) -> float:
        """How much of the score it lost."""
        return self.dense_score - self.score

    def _table(self) -> Table:
        rows = [
            (c.name, _speedup(c), f"{c.score:.4g}", "chosen" * (c.recipe == self.recipe))
            for c in self.candidates
        ]
        header = ("candidate", "speed-up", self.score_name, "")
        return Table(header, rows, header[1:3])

    def _summary(self) -> str:
        is_timed = all(c.timed for c in self.candidates if c.recipe == self.recipe)
        speed = f"{'' if is_timed else 'About '}{self.speedup:.2f} times as fast as dense float"
        if self.speedup_over_int8 is not None:
            speed += f", and {self.speedup_over_int8:.2f} times as fast as dense INT8"
        drop = f"{self.score_name} {self.score:.4g}, a drop of {self.drop:.3g}"
        if self.interval is not None:
            low, high = self.interval
            drop += f" ({low:.2g} to {high:.2g}) on {counted(self.samples or 0, 'held-out sample')}"
        return f"{speed} in ONNX Runtime; {drop}"

    def __repr__(self) -> str:
        return f"{self._table()}\n{self._summary()}"

    def _repr_html_(self) -> str:
        return self._table().html() + paragraph(self._summary())

    def plot(self, path: StrPath | None = None) -> Figure:
        """Draw each candidate's score against its speed-up. Needs the ``plot`` extra.

        Args:
            path: A .png, .svg or .pdf file to write it to.

        Returns:
            The matplotlib figure.
        """
        require("matplotlib", "plot")
        from matplotlib.figure import Figure

        picture = Figure(figsize=(7.5, 4), layout="constrained")
        axes = picture.subplots()
        for each in self.candidates:
            is_chosen = each.recipe == self.recipe
            style = {"marker": "*", "s": 220} if is_chosen else {"marker": "o", "s": 50}
            label = f"{each.name}, chosen" if is_chosen else each.name
            axes.scatter(each.speedup, each.score, label=label, zorder=2, **style)  # type: ignore[arg-type]
        axes.set_xlabel("speed-up over the dense float model in ONNX Runtime")
        axes.set_ylabel(self.score_name)
        axes.grid(color="#e6e6e6")
        axes.spines[["top", "right"]].set_visible(False)
        picture.legend(loc="outside right upper", frameon=False, fontsize="small")
        if path is not None:
            save_figure(picture, path)
        return picture


def _speedup(candidate: Candidate) -> str:
    return f"{candidate.speedup:.2f}" if candidate.timed else f"about {candidate.speedup:.1f}"


class Interrupted(KeyboardInterrupt):
    """What ``compress`` raises on Ctrl-C.

    Attributes:
        result: The fastest model so far that is within ``max_drop``, or None if there is none.

    Example:
        >>> try:
        ...     result = compress(model, loader, max_drop=1, minutes=15)
        ... except Interrupted as stop:
        ...     result = stop.result  # doctest: +SKIP
    """

    def __init__(self, result: Compressed | None) -> None:
        super().__init__()
        self.result = result
