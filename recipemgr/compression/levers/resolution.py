"""Smaller images. No recipe can say that, so the result records it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from recipemgr.compression.levers.base import Lever, Settings
from recipemgr.compression.plan import REST, UNCHANGED, CompressionPlan, Option
from recipemgr.compression.sensitivity import direct_sensitivity
from recipemgr.model.resolution import Shrinking
from recipemgr.modifiers.base import Modifier

if TYPE_CHECKING:
    from recipemgr.compression.profiler import Profiler

_IMAGES = "images"


class Resolution(Lever):
    """Its one part is the images, and a setting is their shorter side in pixels."""

    name = "resolution"
    reshapes = True

    def options(self, profiler: Profiler) -> Mapping[str, Sequence[Option]]:
        options = [UNCHANGED]
        for side in profiler.resolutions[::-1]:
            shrinking = Shrinking.to(side, profiler.example)
            loss = profiler.cache.value(f"{side} px", partial(_sensitivity, profiler, shrinking))
            cost = dict.fromkeys([*profiler.targets.prunable, REST], shrinking.scale**2)
            if shrinking.scale < 1 and math.isfinite(loss):
                options.append(Option(side, cost, loss))
        return {_IMAGES: options} if options[1:] else {}

    def modifiers(self, settings: Settings, batches: int) -> Iterable[tuple[str, Modifier]]:
        return ()

    def describe(self, settings: Settings, sizes: Mapping[str, int]) -> str:
        return f"{settings[_IMAGES]} px"


def side_of(plan: CompressionPlan) -> int | None:
    """Return the resolution that a plan has lowered its images to, if any."""
    return plan.of(Resolution.name).get(_IMAGES)


def _sensitivity(profiler: Profiler, shrinking: Shrinking) -> float:
    with shrinking.before(profiler.model):
        try:
            return direct_sensitivity(profiler.reference)
        except (RuntimeError, ValueError, AssertionError):  # the model takes only its own size
            return math.inf
