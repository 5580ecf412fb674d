"""INT8, but for the layers that it would slow down or whose rounding moves the outputs too far."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from recipemgr.compression.levers.base import Lever, Settings
from recipemgr.compression.plan import Option
from recipemgr.model.layers import is_depthwise
from recipemgr.modifiers.base import Modifier
from recipemgr.modifiers.layerwise.quantization import GPTQModifier
from recipemgr.modifiers.quantization.modifier import QuantizationModifier
from recipemgr.quantization.layers import kind_of

if TYPE_CHECKING:
    from recipemgr.compression.profiler import Profiler

INT8, FLOAT = "INT8", "float"
CLIPPED = "INT8, without the outermost activations"
FUSED = "the same, rounded only where the engine's kernels need it"
_FITTED = {kind: f"{kind}, with weights fitted to their inputs" for kind in (CLIPPED, FUSED)}
# Fitting is slow, so it is for models that rounding moves by this distance. It leaves this share.
_WORTH_FITTING, _LEFT_BY_FITTING = 0.005, 0.4
_FOR_RANGES = 0.25  # of the samples. An image gives thousands of values to a percentile
_CONVERSIONS = 0.2  # what a float layer among integer ones costs besides, over its time in INT8


class Precision(Lever):
    """Its parts are the prunable weights, and a setting is ``FLOAT`` or a kind of INT8."""

    name = "precision"
    reshapes = False

    def options(self, profiler: Profiler) -> Mapping[str, Sequence[Option]]:
        if not profiler.quantizes:
            return {}
        floats, in_int8 = map(profiler.unpruned_latencies, (False, True))
        options, usual = {}, max(1 / profiler.base_timing.latency, 1)
        integers, whole = integers_for(profiler), sum(profiler.rounding_sensitivities.values())
        shares = _shares_among_int8(profiler)
        for name in profiler.targets.prunable:
            is_timed = name in floats and name in in_int8
            slowdown = floats[name] / in_int8[name] if is_timed else usual
            cost = max(slowdown * shares.get(name, 1), min(slowdown, 1)) + _CONVERSIONS
            rounding = profiler.rounding_sensitivities.get(_module_of(name), 0.0)
            options[name] = [Option(integers, {}, rounding), Option(FLOAT, {name: cost}, 0.0)]
            if integers in _FITTED and whole > _WORTH_FITTING:
                options[name].append(Option(_FITTED[integers], {}, _LEFT_BY_FITTING * rounding))
        return options

    def modifiers(self, settings: Settings, batches: int) -> Iterable[tuple[str, Modifier]]:
        if not is_quantized(settings):
            return
        fields: dict[str, Any] = {"num_calibration_steps": batches}
        if is_fused(settings):
            fields["scheme"] = "engine"
        if spared := in_float(settings):
            fields["ignore"] = spared
        if _is_fitted(settings):
            why = "Rounds the weights so that each layer's outputs change least."
            yield why, GPTQModifier(targets=("re:.*",), num_calibration_steps=batches)
        if INT8 not in settings.values():
            few = math.ceil(batches * _FOR_RANGES)
            fields |= {"num_calibration_steps": few, "calibration_method": "percentile"}
        else:
            fields["balance_channels"] = True
        why = "INT8" + ", but for the layers that it harms or slows" * bool(spared)
        yield f"{why}.", QuantizationModifier.model_validate(fields)

    def describe(self, settings: Settings, sizes: Mapping[str, int]) -> str:
        if not is_quantized(settings):
            return FLOAT
        name = f"fitted {INT8}" if _is_fitted(settings) else INT8
        return f"{name} ({len(spared)} in float)" if (spared := in_float(settings)) else name


def integers_for(profiler: Profiler) -> str:
    """Choose the kind of INT8. Clipping halves a CNN's noise, but a transformer needs its peaks."""
    if not profiler.is_convolutional:
        return INT8
    if profiler.runtime == "engine" and any(map(is_depthwise, profiler.model.modules())):
        from recipemgr.engine import runs_dense_int8

        return FUSED if runs_dense_int8() else CLIPPED
    return CLIPPED


def _shares_among_int8(profiler: Profiler) -> dict[str, float]:
    """Give what is left of each float layer's time, as the engine runs a transformer's in INT16."""
    kinds = set(map(kind_of, profiler.model.modules()))
    if profiler.runtime != "engine" or profiler.is_convolutional or "layer_norm" not in kinds:
        return {}
    from recipemgr.engine import share_among_int8

    return {name: share_among_int8(w.shape) for name, w in profiler.targets.prunable.items()}


def is_fused(settings: Settings) -> bool:
    return not {FUSED, _FITTED[FUSED]}.isdisjoint(settings.values())


def _is_fitted(settings: Settings) -> bool:
    return not set(_FITTED.values()).isdisjoint(settings.values())


def is_quantized(settings: Settings) -> bool:
    return any(precision != FLOAT for precision in settings.values())


def in_float(settings: Settings) -> list[str]:
    """Name the modules that stay in float."""
    spared = (_module_of(name) for name, precision in settings.items() if precision == FLOAT)
    return list(dict.fromkeys(filter(None, spared)))


def _module_of(weight: str) -> str:
    return weight.rpartition(".")[0]
