"""Fewer channels, which make a layer faster in any runtime."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import nn

from recipemgr.compression.levers.base import Lever, Settings
from recipemgr.compression.plan import UNCHANGED, Option
from recipemgr.compression.progress import TIMING
from recipemgr.compression.sensitivity import CHANNEL, narrowing
from recipemgr.errors import UserError, warn
from recipemgr.model.layers import is_depthwise
from recipemgr.modifiers.base import Modifier
from recipemgr.modifiers.layerwise.shapes import ChannelPruningModifier
from recipemgr.structure.channels import mixes_channels, widths
from recipemgr.structure.coupling import find_coupling
from recipemgr.utils.text import counted

if TYPE_CHECKING:
    from recipemgr.compression.profiler import Profiler

# Several readers are each probed with their own choice of channels, but must agree on one.
_WEIGHT_OF_SHARED = 1.7


class Width(NamedTuple):
    """How many of its channels, or its heads, a part keeps."""

    kept: int
    whole: int

    @property
    def sparsity(self) -> float:
        return round(1 - self.kept / self.whole, 6)


class Channels(Lever):
    """A part is a group of coupled channels, such as a residual stream's, by their first maker."""

    name = "channels"
    reshapes = True

    def probes(self, profiler: Profiler) -> Iterable[tuple[str, str]]:
        groups = _groups(profiler).values()
        return [(name, CHANNEL) for group in groups for name in group["readers"]]

    def options(self, profiler: Profiler) -> Mapping[str, Sequence[Option]]:
        options = {}
        for name, group in _groups(profiler).items():
            smaller = [Width(kept, group["width"]) for kept in fast_widths(group["width"])][::-1]
            probed = [profiler.pruning_sensitivities.get(reader) for reader in group["readers"]]
            if smaller and (curves := [own[CHANNEL] for own in probed if own]):
                kept = [width.kept for width in smaller]
                losses = np.sum([narrowing(own, group["width"], kept) for own in curves], axis=0)
                losses *= 1 if len(curves) == 1 else _WEIGHT_OF_SHARED
                sides = Counter(group["weights"])  # a layer may both read and make the channels
                options[name] = [UNCHANGED] + [
                    Option(width, {w: (1 - width.sparsity) ** n for w, n in sides.items()}, loss)
                    for width, loss in zip(smaller, losses.tolist(), strict=True)
                ]
        return options

    def modifiers(self, settings: Settings, batches: int) -> Iterable[tuple[str, Modifier]]:
        keep = {name: width.kept for name, width in settings.items()}
        yield (
            "How many channels stay. Each width fills whole vectors.",
            ChannelPruningModifier(keep=keep, num_calibration_steps=batches),
        )

    def describe(self, settings: Settings, sizes: Mapping[str, int]) -> str:
        return f"{counted(sum(w.whole - w.kept for w in settings.values()), 'channel')} cut"


def _groups(profiler: Profiler) -> dict[str, Any]:
    """Find the groups that their ``readers`` read whole, with all ``weights`` that they size."""

    def trace() -> dict[str, Any]:
        profiler.progress.step("Tracing the channels", TIMING)
        try:
            groups = find_coupling(profiler.model, profiler.example).groups
        except UserError as error:
            warn(f"cutting channels is left out of the search: {error}")
            return {}
        modules, found = profiler.targets.modules, {}
        for group in groups:
            ports = [p for p in group.ports if _has_filters(modules[p.layer])]
            readers, makers = ([p.layer for p in ports if p.side == side] for side in ("in", "out"))
            are_whole = all(widths(modules[name])["in"] == group.width for name in readers)
            if readers and are_whole and group.sections == 1:
                found[min(makers, key=list(modules).index)] = {
                    "width": group.width,
                    "readers": [f"{name}.weight" for name in readers],
                    "weights": [f"{port.layer}.weight" for port in ports],
                }
        return found

    return profiler.cache.value("channels", trace)


def _has_filters(layer: nn.Module) -> bool:
    return mixes_channels(layer) or is_depthwise(layer)


def fast_widths(width: int) -> list[int]:
    """List smaller widths that fill whole vectors: of 16 channels, or if narrow of 8 or 4."""
    unit = 16 if width >= 64 else 8 if width >= 32 else 4
    unit *= max(width // (32 * unit), 1)
    return [kept for kept in range(unit, width, unit) if kept >= width / 10]
