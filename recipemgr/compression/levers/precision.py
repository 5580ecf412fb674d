"""INT8, but for the layers that it would slow down or whose rounding moves the outputs too far."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from recipemgr.compression.levers.base import Lever, Settings
from recipemgr.compression.plan import Option
from recipemgr.modifiers.base import Modifier
from recipemgr.modifiers.quantization.modifier import QuantizationModifier

if TYPE_CHECKING:
    from recipemgr.compression.profiler import Profiler

INT8, FLOAT = "INT8", "float"
CLIPPED = "INT8, without the outermost values"
_CONVERSIONS = 0.2  # what a float layer among integer ones costs besides, over its time in INT8


class Precision(Lever):
    """Its parts are the prunable weights, and a setting is ``FLOAT`` or ``integers_for``'s."""

    name = "precision"
    reshapes = False

    def options(self, profiler: Profiler) -> Mapping[str, Sequence[Option]]:
        if not profiler.quantizes:
            return {}
        floats, in_int8 = map(profiler.unpruned_latencies, (False, True))
        options, usual = {}, max(1 / profiler.base_timing.latency, 1)
        integers = integers_for(profiler)
        for name in profiler.targets.prunable:
            is_timed = name in floats and name in in_int8
            cost = (floats[name] / in_int8[name] if is_timed else usual) + _CONVERSIONS
            rounding = profiler.rounding_sensitivities.get(_module_of(name), 0.0)
            options[name] = [Option(integers, {}, rounding), Option(FLOAT, {name: cost}, 0.0)]
        return options

    def modifiers(self, settings: Settings, batches: int) -> Iterable[tuple[str, Modifier]]:
        if is_quantized(settings):
            fields: dict[str, Any] = {
                "num_calibration_steps": batches,
                "ignore": in_float(settings) or None,
            }
            method = "percentile" if CLIPPED in settings.values() else None
            fields |= {"calibration_method": method}
            given = {key: value for key, value in fields.items() if value is not None}
            why = "INT8" + ", but for the layers that it harms or slows" * ("ignore" in given)
            yield f"{why}.", QuantizationModifier.model_validate(given)

    def describe(self, settings: Settings, sizes: Mapping[str, int]) -> str:
        if not is_quantized(settings):
            return FLOAT
        return f"{INT8} ({len(spared)} in float)" if (spared := in_float(settings)) else INT8


def integers_for(profiler: Profiler) -> str:
    """Choose the kind of INT8. Clipping halves a CNN's noise, but a transformer needs its peaks."""
    return CLIPPED if profiler.is_convolutional else INT8


def is_quantized(settings: Settings) -> bool:
    return any(precision != FLOAT for precision in settings.values())


def in_float(settings: Settings) -> list[str]:
    """Name the modules that stay in float."""
    spared = (_module_of(name) for name, precision in settings.items() if precision == FLOAT)
    return list(dict.fromkeys(filter(None, spared)))


def _module_of(weight: str) -> str:
    return weight.rpartition(".")[0]
