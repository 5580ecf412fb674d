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

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["Candidate", "Compressed"]


@dataclass(frozen=True)
class Candidate:
    """A model that ``compress`` built, exported and measured.

    Attributes:
        name: What was done to it, in a few words.
        speedup: How many times as fast its file is as the dense float model in ONNX Runtime.
        score: What ``evaluate`` gave, or else its agreement with the dense model in percent.
        recipe: The text of the recipe that gives it.

    Example:
        >>> max(result.candidates, key=lambda each: each.speedup).name  # doctest: +SKIP
        'INT8, 10 layers 78% sparse'
    """

    name: str
    speedup: float
    score: float
    recipe: str = field(repr=False)


@dataclass(frozen=True, repr=False)
class Compressed:
    """What ``compress`` returns. It prints as a table of the candidates, in a notebook too.

    Attributes:
        model: The compressed model, in eval mode.
        recipe: The text of a recipe that gives it, when applied with the same batches.
        speedup: How many times as fast its exported file is as the dense float model's.
        score: What ``evaluate`` gave, or else its agreement with the dense model in percent.
        candidates: All that were measured, slowest first, with the dense model and this one.
        score_name: What the score is, for the table and the plot.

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

    def _table(self) -> Table:
        rows = [
            (c.name, f"{c.speedup:.2f}", f"{c.score:.4g}", "chosen" * (c.recipe == self.recipe))
            for c in self.candidates
        ]
        header = ("candidate", "speed-up", self.score_name, "")
        return Table(header, rows, header[1:3])

    def _summary(self) -> str:
        return (
            f"{self.speedup:.2f} times as fast as dense float, {self.score_name} {self.score:.4g}"
        )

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
