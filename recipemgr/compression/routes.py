"""The ways to make a model faster, each from a light touch to the most that it can do."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from recipemgr.compression.plan import (
    BLOCK4,
    CHANNEL,
    UNSTRUCTURED,
    Allocation,
    Cut,
    Option,
    least_harmful,
)
from recipemgr.compression.sensitivity import interpolated
from recipemgr.model.layers import is_depthwise
from recipemgr.model.names import named_modules
from recipemgr.structure.channels import Group, mixes_channels, widths

Harms = Mapping[str, Mapping[str, Sequence[float]]]  # by weight and pattern

# Layers are timed at these sparsities, and may get any of the others, which lie between them.
_TIMED = (0.5, 0.65, 0.8, 0.97)
_SPARSITIES = [round(1 - density, 3) for density in np.geomspace(0.5, 0.03, 40).tolist()]
_LEAST_GAIN = 0.05  # of a layer's time; less may be noise
_CLOSE = 0.03  # a time that beats its goal by no more than this needs no refining
_TIMINGS = 6
# Lost channels are lost features, where zeros add noise. At the same harm to its outputs, a
# pretrained ResNet loses about so many times the accuracy by channels.
_CHANNEL_WEIGHT = 2
_STAYS = Option(None, 0.0, 0.0)


@dataclass(frozen=True)
class Route:
    """One kind of pruning on top of a ``base``. Times are shares of the dense model's time.

    Attributes:
        time: That of the base.
        options: By weight. A cost is a change of the time, and so is negative.
    """

    base: Allocation
    time: float
    options: Mapping[str, Sequence[Option]]

    @property
    def most_saved(self) -> float:
        return -sum(min(option.cost for option in own) for own in self.options.values())

    def saving(self, time: float) -> Allocation:
        """The least harmful allocation that is expected to save so much time, or else the most."""
        chosen = least_harmful(self.options, -time)
        cuts = {name: option.cut for name, option in chosen.items() if option.cut}
        harm = self.base.harm + sum(option.harm for option in chosen.values())
        return dataclasses.replace(self.base, cuts=cuts, harm=harm)

    def reach(self, goal: float, timed: Callable[[Allocation], float]) -> tuple[Allocation, float]:
        """The lightest allocation whose time is within ``goal``, or else the fastest, and its time.

        The layers' times do not quite add up, so ``timed`` has the last word.
        """
        if self.time <= goal or not self.options:
            return self.base, self.time
        most = self.most_saved
        too_little, enough, best = 0.0, most, None
        saving, step = self.time - goal, _CLOSE * goal
        for attempt in range(1, _TIMINGS + 1):
            saving = most if attempt == _TIMINGS and best is None else min(saving, most)
            time = timed(allocation := self.saving(saving))
            if time <= goal:
                enough, best = saving, (allocation, time)
                if time >= (1 - _CLOSE) * goal:
                    break
            elif saving == most:
                break
            else:
                too_little = saving
            miss = time - (1 - _CLOSE / 2) * goal
            if best is None:  # with few zeros nothing is gained, so the steps must grow
                saving, step = saving + max(miss, step), 2 * step
            else:
                margin = (enough - too_little) / 5
                saving = min(max(saving + miss, too_little + margin), enough - margin)
        return best or (allocation, time)


def timed_cuts(patterns: Sequence[str]) -> list[Cut | None]:
    return [None, *(Cut(pattern, sparsity) for pattern in patterns for sparsity in _TIMED)]


def zero_patterns(base: Allocation) -> list[str]:
    """Integer kernels multiply four neighbouring inputs at once, so such blocks gain more."""
    return [UNSTRUCTURED, BLOCK4] if base.quantized else [UNSTRUCTURED]


def zero_options(
    patterns: Sequence[str], times: Mapping[str, Sequence[float]], harms: Harms
) -> dict[str, list[Option]]:
    """``times`` has each weight's time at the ``timed_cuts`` of the patterns."""
    options = {}
    for name in filter(times.__contains__, harms):
        (dense, *pruned), own = times[name], [_STAYS]
        for pattern, curve in zip(patterns, np.reshape(pruned, (len(patterns), -1)), strict=True):
            curve = np.maximum.accumulate(curve[::-1])[::-1]  # more zeros are never slower
            gains = curve < (1 - _LEAST_GAIN) * dense
            if gains.any():
                sparsities = [s for s in _SPARSITIES if s >= _TIMED[gains.argmax()]]
                costs = np.interp(sparsities, _TIMED, curve) - dense
                own += _options(pattern, sparsities, costs.tolist(), harms[name])
        if own[1:]:
            options[name] = own
    return options


def _options(
    pattern: str,
    sparsities: Sequence[float],
    costs: Sequence[float],
    harms: Mapping[str, Sequence[float]],
) -> list[Option]:
    each = zip(sparsities, costs, interpolated(pattern, harms[pattern], sparsities), strict=True)
    return [Option(Cut(pattern, sparsity), cost, float(harm)) for sparsity, cost, harm in each]


@dataclass(frozen=True)
class Channels:
    """Channels that only one layer reads, so that refitting it can make up for lost ones.

    Attributes:
        weights: All that get smaller with them, the reader's included.
    """

    width: int
    weights: Sequence[str]


def removable_channels(model: nn.Module, groups: Sequence[Group]) -> dict[str, Channels]:
    """By the weight that reads them."""
    modules, found = dict(named_modules(model)), {}
    for group in groups:
        readers = [port.layer for port in group.ports if port.side == "in"]
        if len(readers) == 1 == group.sections and widths(modules[readers[0]])["in"] == group.width:
            layers = {port.layer: modules[port.layer] for port in group.ports}
            weighted = [n for n, m in layers.items() if mixes_channels(m) or is_depthwise(m)]
            weights = [f"{name}.weight" for name in weighted]
            found[f"{readers[0]}.weight"] = Channels(group.width, weights)
    return found


def fast_widths(width: int) -> list[int]:
    """Smaller widths that fill whole vectors: of 16 channels, or in a narrow layer of 8 or 4."""
    unit = 16 if width >= 64 else 8 if width >= 32 else 4
    unit *= max(width // (32 * unit), 1)
    return [kept for kept in range(unit, width, unit) if kept >= width / 10]


def channel_options(
    channels: Mapping[str, Channels], times: Mapping[str, float], harms: Harms
) -> dict[str, list[Option]]:
    """A layer's time is taken to fall in proportion to its channels."""
    options = {}
    for name in filter(channels.__contains__, harms):
        width, time = channels[name].width, sum(times.get(w, 0) for w in channels[name].weights)
        if time and (sparsities := [round(1 - kept / width, 6) for kept in fast_widths(width)]):
            costs = [-time * sparsity for sparsity in sparsities]
            weighted = {CHANNEL: [_CHANNEL_WEIGHT * harm for harm in harms[name][CHANNEL]]}
            options[name] = [_STAYS, *_options(CHANNEL, sparsities, costs, weighted)]
    return options
