"""Whole blocks, such as a transformer's layers or a ResNet's, which pass their input on instead."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from recipemgr.compression.levers.base import Lever, Settings
from recipemgr.compression.plan import REST, UNCHANGED, Option
from recipemgr.compression.progress import TIMING
from recipemgr.compression.sensitivity import direct_sensitivity
from recipemgr.modifiers.base import Modifier
from recipemgr.modifiers.pruning.layers import LayerPruningModifier
from recipemgr.structure.blocks import blocks_of
from recipemgr.structure.removed import RemovedLayer
from recipemgr.utils.text import counted

if TYPE_CHECKING:
    from recipemgr.compression.profiler import Profiler


class Blocks(Lever):
    """Its parts are the blocks that the model can run without."""

    name = "blocks"
    reshapes = True

    def options(self, profiler: Profiler) -> Mapping[str, Sequence[Option]]:
        options = {}
        losses = profiler.cache.value("blocks", lambda: _sensitivities(profiler))
        # Each was tried while the others stood in for it, so half of them must stay.
        for name in sorted(losses, key=losses.__getitem__)[: max(len(losses) // 2, 1)]:
            loss = losses[name]
            inside = [
                weight for weight in profiler.targets.prunable if weight.startswith(f"{name}.")
            ]
            share = sum(profiler.work[weight] for weight in inside) / profiler.work.total()
            cost = dict.fromkeys(inside, 0.0) | {REST: 1 - share}
            if math.isfinite(loss) and share < 0.5:
                options[name] = [UNCHANGED, Option("removed", cost, loss)]
        return options

    def modifiers(self, settings: Settings, batches: int) -> Iterable[tuple[str, Modifier]]:
        yield "The outputs miss these blocks least.", LayerPruningModifier(layers=tuple(settings))

    def describe(self, settings: Settings, sizes: Mapping[str, int]) -> str:
        return f"{counted(len(settings), 'block')} removed"


def _sensitivities(profiler: Profiler) -> dict[str, float]:
    profiler.progress.step("Trying the model without each block", TIMING)
    modules, found = profiler.targets.modules, {}
    for name in blocks_of(profiler.reference.calibration):
        parent, _, child = name.rpartition(".")
        modules[parent].add_module(child, RemovedLayer(modules[name]))
        try:
            found[name] = direct_sensitivity(profiler.reference)
        finally:
            modules[parent].add_module(child, modules[name])
    return found
