"""Fewer attention heads, which narrow all four of an attention layer's products."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from recipemgr.compression.levers.base import Lever, Settings
from recipemgr.compression.levers.channels import Width
from recipemgr.compression.plan import REST, UNCHANGED, Option
from recipemgr.compression.sensitivity import narrowing
from recipemgr.modifiers.base import Modifier
from recipemgr.modifiers.layerwise.shapes import HeadPruningModifier
from recipemgr.structure.heads import heads_of
from recipemgr.utils.text import counted

if TYPE_CHECKING:
    from recipemgr.compression.profiler import Profiler

_IN_ATTENTION = 0.5  # the share of the time outside the layers that attention takes


class Heads(Lever):
    """Its parts are the attention layers, and a setting is a ``Width``."""

    name = "heads"
    reshapes = True

    def probes(self, profiler: Profiler) -> Iterable[tuple[str, str]]:
        return [(own["reader"], own["pattern"]) for own in _attentions(profiler).values()]

    def options(self, profiler: Profiler) -> Mapping[str, Sequence[Option]]:
        options, attentions = {}, _attentions(profiler)
        for name, own in attentions.items():
            probed = profiler.pruning_sensitivities.get(own["reader"])
            if probed is None or not (kept := range(own["heads"] - 1, 0, -1)):
                continue
            smaller = [Width(count, own["heads"]) for count in kept]
            losses = narrowing(probed[own["pattern"]], own["heads"], kept)
            options[name] = [UNCHANGED]
            for width, loss in zip(smaller, losses.tolist(), strict=True):
                cost = dict.fromkeys(own["weights"], 1 - width.sparsity)
                cost[REST] = 1 - width.sparsity * _IN_ATTENTION / len(attentions)
                options[name].append(Option(width, cost, loss))
        return options

    def modifiers(self, settings: Settings, batches: int) -> Iterable[tuple[str, Modifier]]:
        keep = {name: width.kept for name, width in settings.items()}
        yield "How many heads stay.", HeadPruningModifier(keep=keep, num_calibration_steps=batches)

    def describe(self, settings: Settings, sizes: Mapping[str, int]) -> str:
        return f"{counted(sum(w.whole - w.kept for w in settings.values()), 'head')} cut"


def _attentions(profiler: Profiler) -> dict[str, Any]:
    """Describe each attention layer. A head is a tile of the weight that reads it."""

    def find() -> dict[str, Any]:
        found = {}
        for attention in heads_of(profiler.reference.calibration):
            (reader,) = (port for port in attention.group.ports if port.side == "in")
            weights = [f"{port.layer}.weight" for port in attention.group.ports]
            found[attention.name] = {
                "heads": attention.count,
                "reader": f"{reader.layer}.weight",
                "pattern": f"-1x{reader.positions.shape[1]}",
                "weights": [*weights, f"{attention.name}.in_proj_weight"],
            }
        return found

    return profiler.cache.value("heads", find)
