"""What the search needs to know of a way to make a model faster."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from recipemgr.compression.plan import Option
from recipemgr.modifiers.base import Modifier

if TYPE_CHECKING:
    from recipemgr.compression.profiler import Profiler

Settings = Mapping[str, Any]  # by part


class Lever(Protocol):
    """One way to make a model faster. ``plan.py`` defines the terms.

    Attributes:
        name: Its key in a plan.
        reshapes: Whether it changes the shapes of layers. If not, its parts are single weights.
    """

    name: str
    reshapes: bool

    def probes(self, profiler: Profiler) -> Iterable[tuple[str, str]]:
        """Name the weights whose sensitivity to pruning it needs, each with a pattern.

        Those of all levers are measured in one pass, as ``profiler.pruning_sensitivities``.
        """
        return ()

    def options(self, profiler: Profiler) -> Mapping[str, Sequence[Option]]:
        """List the options for each part of the model."""

    def modifiers(self, settings: Settings, batches: int) -> Iterable[tuple[str, Modifier]]:
        """Give the modifiers that carry out a choice from so many batches, each after a comment."""

    def describe(self, settings: Settings, sizes: Mapping[str, int]) -> str:
        """Say in a few words what a choice does to a model whose weights have ``sizes``."""
