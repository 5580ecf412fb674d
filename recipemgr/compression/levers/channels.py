"""Fewer channels, which make a layer faster in any runtime."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from recipemgr.compression.levers.base import Lever, Settings
from recipemgr.compression.plan import UNCHANGED, Option
from recipemgr.compression.sensitivity import CHANNEL, interpolated
from recipemgr.errors import UserError, warn
from recipemgr.model.layers import is_depthwise
from recipemgr.modifiers.base import Modifier
from recipemgr.modifiers.layerwise.pruning import SparseGPTModifier
from recipemgr.modifiers.pruning.structured import StructuredPruningModifier
from recipemgr.structure.channels import mixes_channels, widths
from recipemgr.structure.coupling import find_coupling
from recipemgr.utils.text import counted

if TYPE_CHECKING:
    from recipemgr.compression.profiler import Profiler

# Lost channels are lost features, where zeros add noise. At the same distance of its outputs, a
# pretrained ResNet loses about so many times the accuracy by channels.
_WEIGHT = 2


class Width(NamedTuple):
    """How many of its channels, or its heads, a part keeps."""

    kept: int
    whole: int

    @property
    def sparsity(self) -> float:
        return round(1 - self.kept / self.whole, 6)


class Channels(Lever):
    """A part is a group of coupled channels, named by the weight that reads them."""

    name = "channels"
    reshapes = True

    def probes(self, profiler: Profiler) -> Iterable[tuple[str, str]]:
        return [(name, CHANNEL) for name in _groups(profiler)]

    def options(self, profiler: Profiler) -> Mapping[str, Sequence[Option]]:
        options = {}
        for name, group in _groups(profiler).items():
            smaller = [Width(kept, group["width"]) for kept in fast_widths(group["width"])][::-1]
            if smaller and name in profiler.pruning_sensitivities:
                probed = profiler.pruning_sensitivities[name][CHANNEL]
                losses = _WEIGHT * interpolated(CHANNEL, probed, [w.sparsity for w in smaller])
                options[name] = [UNCHANGED] + [
                    Option(width, dict.fromkeys(group["weights"], 1 - width.sparsity), float(loss))
                    for width, loss in zip(smaller, losses, strict=True)
                ]
        return options

    def modifiers(self, settings: Settings, batches: int) -> Iterable[tuple[str, Modifier]]:
        by_sparsity: dict[float, list[str]] = {}
        for name, width in settings.items():
            by_sparsity.setdefault(width.sparsity, []).append(name)
        refit = {"sparsity": [w.sparsity for w in settings.values()], "targets": list(settings)}
        yield (
            "Input channels, down to widths that fill whole vectors.",
            SparseGPTModifier.model_validate(
                {**refit, "mask_structure": CHANNEL, "num_calibration_steps": batches}
            ),
        )
        at_once = {"init_sparsity": 0, "start_epoch": 0, "end_epoch": 1, "update_frequency": 1}
        groups = {"param_groups": "auto", "params": [], "final_sparsity": by_sparsity}
        yield (
            "Zeroes these layers' weakest input channels, and all that feeds them.",
            StructuredPruningModifier.model_validate({**at_once, **groups, "mask_type": CHANNEL}),
        )

    def describe(self, settings: Settings, sizes: Mapping[str, int]) -> str:
        return f"{counted(sum(w.whole - w.kept for w in settings.values()), 'channel')} cut"


def _groups(profiler: Profiler) -> dict[str, Any]:
    """Find the channels that only one layer reads: their ``width``, and the ``weights`` on them."""

    def trace() -> dict[str, Any]:
        profiler.reporter.say("Tracing the channels")
        try:
            groups = find_coupling(profiler.model, profiler.example).groups
        except UserError as error:
            warn(f"cutting channels is left out of the search: {error}")
            return {}
        modules, found = profiler.targets.modules, {}
        for group in groups:
            readers = [port.layer for port in group.ports if port.side == "in"]
            has_one_reader = len(readers) == 1 == group.sections
            if has_one_reader and widths(modules[readers[0]])["in"] == group.width:
                layers = {port.layer: modules[port.layer] for port in group.ports}
                weighted = [n for n, m in layers.items() if mixes_channels(m) or is_depthwise(m)]
                weights = [f"{name}.weight" for name in weighted]
                found[f"{readers[0]}.weight"] = {"width": group.width, "weights": weights}
        return found

    # A recipe cannot yet put zeros into a layer that it has cut.
    return {} if profiler.runtime == "engine" else profiler.cache.value("channels", trace)


def fast_widths(width: int) -> list[int]:
    """List smaller widths that fill whole vectors: of 16 channels, or if narrow of 8 or 4."""
    unit = 16 if width >= 64 else 8 if width >= 32 else 4
    unit *= max(width // (32 * unit), 1)
    return [kept for kept in range(unit, width, unit) if kept >= width / 10]
