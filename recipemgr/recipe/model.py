"""A validated recipe: its modifiers by stage, and what follows from them alone."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from recipemgr.errors import RecipeError
from recipemgr.modifiers.base import Kind, Modifier
from recipemgr.recipe.overrides import plain
from recipemgr.utils.clock import TOLERANCE, UNSET, reached

METADATA = "__metadata__"


@dataclass(frozen=True)
class Recipe:
    """The modifiers of a recipe, by stage, with its metadata.

    ``stages`` is in file order, and its only key is None if the recipe has none.
    The metadata of a stage is kept in ``metadata`` under the stage's name.
    """

    stages: Mapping[str | None, tuple[Modifier, ...]]
    metadata: dict[str, Any] = field(default_factory=dict)
    steps_per_epoch: float | None = None

    @classmethod
    def of(
        cls,
        modifiers: Iterable[Modifier] | Mapping[Any, Iterable[Modifier]],
        metadata: Mapping[str, Any] | None = None,
        steps_per_epoch: float | None = None,
    ) -> Recipe:
        """From a list of modifiers, or a mapping of stage names to such lists."""
        given = modifiers if isinstance(modifiers, Mapping) else {None: modifiers}
        for name in given if list(given) != [None] else ():
            if not isinstance(name, str) or name == METADATA:
                raise RecipeError(f"{name!r:.60} cannot be the name of a stage")
        stages = {name: as_modifiers(stage, name or "modifiers") for name, stage in given.items()}
        if not any(stages.values()):
            raise RecipeError("the recipe has no modifiers")
        return cls(stages, plain(as_metadata(metadata), "metadata"), steps_per_epoch)

    @property
    def staged(self) -> bool:
        return None not in self.stages

    @cached_property
    def ordered(self) -> tuple[Modifier, ...]:
        """All modifiers, in the order in which they act in a step."""
        stages = sorted(filter(None, self.stages.values()), key=_stage_order)
        return tuple(m for stage in stages for m in sorted(stage, key=_order))

    def of_kind(self, kind: Kind) -> list[Modifier]:
        return [m for m in self.ordered if kind in m.kinds]

    @cached_property
    def min_epochs(self) -> int:
        starts = [m.start_epoch for m in self.ordered if m.start_epoch != UNSET]
        return math.floor(min(starts) + TOLERANCE) if starts else UNSET

    @cached_property
    def max_epochs(self) -> int:
        last = max([*(m.start_epoch for m in self.ordered), *_ends(self.ordered)])
        return UNSET if last == UNSET else math.ceil(last - TOLERANCE)

    def phase(self, epoch: float) -> str | None:
        """The phase at ``epoch``, such as ``pruned``, or None while the model is changing."""
        name = self.phase_or_change(epoch)
        return None if name in ("pruning", "quantizing") else name

    @cached_property
    def changes(self) -> dict[str, tuple[float, float]]:
        """The first and last epoch of ``pruning`` and of ``quantizing``, if the recipe has any."""
        spans = {
            "pruning": [(m.start_epoch, _last_epoch(m)) for m in self.of_kind("pruning")],
            "quantizing": [(m.start_epoch, m.start_epoch) for m in self.of_kind("quantization")],
        }
        return {
            name: (min(start for start, _ in some), max(end for _, end in some))
            for name, some in spans.items()
            if some
        }

    def phase_or_change(self, epoch: float) -> str:
        """The phase at ``epoch``, or the name of the change that is under way."""
        for name, (start, end) in self.changes.items():
            if reached(epoch, start) and reached(end, epoch):
                return name
        pruned_at, quantized_at = (
            self.changes.get(name, (0, math.inf))[1] for name in ("pruning", "quantizing")
        )
        pruned, quantized = epoch > pruned_at, epoch > quantized_at
        if pruned and quantized:
            return "quantized_pruned" if reached(pruned_at, quantized_at) else "pruned_quantized"
        return "pruned" if pruned else "dense_quantized" if quantized else "dense"

    def metadata_by_stage(self) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        """The metadata of the root, and that of each stage that has some."""
        own = {k: v for k, v in self.metadata.items() if k in self.stages and isinstance(v, dict)}
        own = {name: value for name, value in own.items() if name is not None and value}
        return {k: v for k, v in self.metadata.items() if k not in own}, own


def as_modifiers(given: Any, field: str) -> tuple[Modifier, ...]:
    is_many = isinstance(given, Iterable) and not isinstance(given, (str, Modifier))
    items = tuple(given) if is_many else (given,)
    for item in items:
        if not isinstance(item, Modifier):
            hint = "; to load a recipe, use from_yaml" if isinstance(item, str) else ""
            raise RecipeError(f"expected modifier objects, not {item!r:.60}{hint}", field=field)
    return items


def as_metadata(given: Any) -> Mapping[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise RecipeError(f"must be a mapping, not {given!r:.60}", field="metadata")
    return given or {}


def _last_epoch(modifier: Modifier) -> float:
    acts_once = modifier.window.end == modifier.window.start
    return max(modifier.start_epoch, modifier.end_epoch) if acts_once else modifier.end_epoch


def _ends(modifiers: Iterable[Modifier]) -> list[float]:
    return [m.window.end for m in modifiers if math.isfinite(m.window.end)]


def _order(modifier: Modifier) -> tuple[float, float, str]:
    return round(modifier.window.end, 9), round(modifier.start_epoch, 9), modifier.tag


def _stage_order(stage: tuple[Modifier, ...]) -> tuple[float, float]:
    end = max(_ends(stage), default=math.inf)
    return round(end, 9), round(min(m.start_epoch for m in stage), 9)
