"""The table of what each choice costs, and the plan that loses least within a latency.

A *lever* is one way to make a model faster. It has *options* for some *parts* of the model, such
as a layer or a group of channels. An option's *cost* is the share of each layer's latency that
remains. Its *sensitivity* is how far it is expected to move the model's outputs, in the units of
``model/outputs.py``. A *plan* takes one option for each part.

Shapes are chosen first. What is left is the knapsack problem of SPDY (Frantar and Alistarh,
arXiv:2201.13096), which is solved as there, by dynamic programming over small steps of latency.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

REST = ""  # stands for a layer in a cost, and is the time that is spent outside all layers
_STEPS, _PRICES, _HALVINGS = 4096, 256, 10
_ROUNDING = 1.01  # by so much those steps may let a plan miss its latency
# A layer that has lost channels bears zeros less well: its sensitivity is divided by the share
# that it keeps, to this power.
_CROWDING = 0.75

Part = tuple[str, str]  # the name of a lever, and of one of its parts
Floats = NDArray[np.float64]


class Option(NamedTuple):
    """One way to treat a part. A ``setting`` of None leaves the part as it is."""

    setting: Any
    cost: Mapping[str, float]
    sensitivity: float


UNCHANGED = Option(None, {}, 0.0)
Shapes = Mapping[Part, Option]


@dataclass(frozen=True)
class CompressionPlan:
    """All that a recipe does to a model.

    Attributes:
        settings: By lever, and then by part.
        steps: For how many steps the model is trained afterwards, to recover.
        latency: What the table expects, as a fraction of the dense float model's.
        sensitivity: The sum over its options.
        size: The share of the dense model's work that its shapes leave.
    """

    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    latency: float = field(default=1.0, compare=False)
    sensitivity: float = field(default=0.0, compare=False)
    steps: int = 0
    size: float = field(default=1.0, compare=False)

    def of(self, lever: str) -> Mapping[str, Any]:
        """Return the settings of one lever, by part."""
        return self.settings.get(lever, {})


DENSE = CompressionPlan()


class _Menu(NamedTuple):
    """The combinations of options for one layer that no other beats in both respects."""

    costs: Floats
    sensitivities: Floats
    options: list[dict[Part, Option]]


@dataclass(frozen=True)
class CostTable:
    """The options of all levers for one model. Latencies are fractions of the dense model's.

    Attributes:
        latencies: Of each layer, by the name of its weight, and of the ``REST``.
        options: Those of each part.
        reshaping: The levers that change the shapes of layers. Each of their parts has
            ``UNCHANGED`` first. The parts of any other lever are single weights.
    """

    latencies: Mapping[str, float]
    options: Mapping[Part, Sequence[Option]]
    reshaping: Collection[str] = ()

    @cached_property
    def fastest(self) -> CompressionPlan:
        return self.within_latency(0)

    @cached_property
    def lightest(self) -> CompressionPlan:
        return self.within_latency(math.inf)

    def without(self, levers: Collection[str]) -> CostTable:
        options = {part: own for part, own in self.options.items() if part[0] not in levers}
        return replace(self, options=options)

    def within_latency(self, latency: float) -> CompressionPlan:
        """Return the least sensitive plan that is fast enough, or else the fastest."""
        found: list[Shapes] = []
        for series in self._series:
            fitting = (n for n, (_, reached) in enumerate(series) if reached <= latency)
            first = next(fitting, len(series) - 1)
            # Shapes change in leaps, so more zeros in the ones before may cost less.
            found += [own for own, _ in series[max(first - 1, 0) : first + 1] if own not in found]
        plans = [self._plan(shapes, latency) for shapes in found]
        return min(plans, key=lambda p: (max(p.latency, latency * _ROUNDING), p.sensitivity))

    def _plan(self, shapes: Shapes, latency: float) -> CompressionPlan:
        """Choose the options of the layers that these shapes leave."""
        kept = self._kept(shapes.values())
        menus = self._menus
        scaled = {
            name: (
                menu.costs * self.latencies[name] * kept[name],
                menu.sensitivities / kept[name] ** _CROWDING,
            )
            for name, menu in menus.items()
        }
        fixed = sum(time * kept[name] for name, time in self.latencies.items() if name not in menus)
        chosen = least_sensitive(scaled, latency - fixed)
        options = dict(shapes)
        for name, index in chosen.items():
            options |= menus[name].options[index]
        settings: dict[str, dict[str, Any]] = {}
        for (lever, part), option in options.items():
            if option.setting is not None:
                settings.setdefault(lever, {})[part] = option.setting
        return CompressionPlan(
            settings,
            fixed + sum(float(scaled[name][0][index]) for name, index in chosen.items()),
            sum(option.sensitivity for option in shapes.values())
            + sum(float(scaled[name][1][index]) for name, index in chosen.items()),
            size=float(np.average([*kept.values()], weights=[*self.latencies.values()])),
        )

    def within_sensitivity(self, sensitivity: float) -> CompressionPlan:
        """Return the fastest plan that is insensitive enough, or else the lightest."""
        if self.fastest.sensitivity <= sensitivity:
            return self.fastest
        best, fast, slow = self.lightest, self.fastest.latency, self.lightest.latency
        for _ in range(_HALVINGS):
            plan = self.within_latency(middle := math.sqrt(fast * slow))
            if plan.sensitivity <= sensitivity:
                best, slow = plan, middle
            else:
                fast = middle
        return best

    def plan_of(self, settings: Mapping[str, Mapping[str, Any]]) -> CompressionPlan:
        """Work out the latency and the sensitivity of settings that change no shape."""
        options = [
            option
            for (lever, part), own in self.options.items()
            for option in own
            if option.setting == settings.get(lever, {}).get(part)
        ]
        kept = self._kept(options)
        latency = sum(time * kept[name] for name, time in self.latencies.items())
        return CompressionPlan(settings, latency, sum(option.sensitivity for option in options))

    def _kept(self, options: Collection[Option]) -> dict[str, float]:
        kept = dict.fromkeys(self.latencies, 1.0)
        for option in options:
            for name in kept.keys() & option.cost.keys():
                kept[name] *= option.cost[name]
        return kept

    @cached_property
    def _menus(self) -> dict[str, _Menu]:
        by_layer: dict[str, list[Part]] = {}
        for part in self.options:
            if part[0] not in self.reshaping:
                by_layer.setdefault(part[1], []).append(part)
        return {name: self._menu(name, parts) for name, parts in by_layer.items()}

    def _menu(self, layer: str, parts: Sequence[Part]) -> _Menu:
        every = list(itertools.product(*(self.options[part] for part in parts)))
        costs = np.array([math.prod(o.cost.get(layer, 1.0) for o in some) for some in every])
        losses = np.array([sum(option.sensitivity for option in some) for some in every], float)
        order = np.lexsort((losses, costs))
        best_before = np.minimum.accumulate(np.r_[np.inf, losses[order][:-1]])
        order = order[losses[order] < best_before]
        options = [dict(zip(parts, every[index], strict=True)) for index in order]
        return _Menu(costs[order], losses[order], options)

    @cached_property
    def _series(self) -> list[list[tuple[Shapes, float]]]:
        """The shapes by price, also without the parts that scale every layer, as resolution does.

        Such a part makes so great a leap that it would hide all plans that stop short of it.
        """
        parts = {part: own for part, own in self.options.items() if part[0] in self.reshaping}
        local = {p: own for p, own in parts.items() if self.latencies.keys() - own[-1].cost.keys()}
        return [
            self._shapes_by_price(own) for own in ([parts] if local == parts else [parts, local])
        ]

    def _shapes_by_price(
        self, parts: Mapping[Part, Sequence[Option]]
    ) -> list[tuple[Shapes, float]]:
        """Choose shapes for ever higher prices of time, each with the latency that is then best.

        At a given price, a part takes the option that minimizes its sensitivity plus all that its
        layers are then worth, with their own options chosen at the same price.
        """
        shapes = {part: own[0] for part, own in parts.items()}
        losses = [o.sensitivity for own in parts.values() for o in own if o.sensitivity > 0]
        found: list[tuple[Shapes, float]] = [(dict(shapes), self._latency_at(0.0, shapes))]
        prices = np.geomspace(min(losses, default=1), 1e3 * max(losses, default=1), _PRICES)
        for price in prices if parts else ():
            for part, own in parts.items():
                others = self._kept([option for p, option in shapes.items() if p != part])
                totals = np.array([option.sensitivity for option in own])
                for name in others.keys() & own[-1].cost.keys():
                    kept = others[name] * np.array([option.cost.get(name, 1.0) for option in own])
                    totals += self._totals(name, kept, price).min(1)
                shapes[part] = own[int(totals.argmin())]
            # Until the next shapes pay, zeros alone make these ones faster.
            found[-1] = (found[-1][0], min(found[-1][1], self._latency_at(price, found[-1][0])))
            if shapes != found[-1][0]:
                found.append((dict(shapes), self._latency_at(price, shapes)))
        return found

    def _totals(self, layer: str, kept: Floats, price: float) -> Floats:
        """Compute sensitivity plus priced latency, as [share that is kept, option of the layer]."""
        menu, kept = self._menus.get(layer, _NO_CHOICE), kept[:, None]
        priced: Floats = price * self.latencies[layer] * kept * menu.costs
        return menu.sensitivities / kept**_CROWDING + priced

    def _latency_at(self, price: float, shapes: Shapes) -> float:
        latency = 0.0
        for name, kept in self._kept(shapes.values()).items():
            best = self._totals(name, np.array([kept]), price).argmin()
            latency += self.latencies[name] * kept * self._menus.get(name, _NO_CHOICE).costs[best]
        return latency


_NO_CHOICE = _Menu(np.ones(1), np.zeros(1), [{}])


def least_sensitive(layers: Mapping[str, tuple[Floats, Floats]], budget: float) -> dict[str, int]:
    """Pick an option for each layer, from its costs and its sensitivities, and return its index.

    The sum of the sensitivities is least among all picks whose costs add up to ``budget`` at
    most. If there is no such pick, each layer gets its cheapest option.
    """
    cheapest = {name: int(np.lexsort(own[::-1])[0]) for name, own in layers.items()}
    extra = {name: costs - costs[cheapest[name]] for name, (costs, _) in layers.items()}
    room = budget - sum(costs.min() for costs, _ in layers.values())
    if (room := min(room, sum(own.max() for own in extra.values()))) <= 0:
        return cheapest
    steps = {name: (own / room * _STEPS).astype(int) for name, own in extra.items()}

    # By the steps that may be spent: the least sensitivity of the layers so far, and its pick.
    least, picks = np.zeros(_STEPS + 1), {}
    for name, (_, sensitivities) in layers.items():
        sums = np.full((len(sensitivities), _STEPS + 1), np.inf)
        for row, spent, own in zip(sums, steps[name], sensitivities, strict=True):
            if spent <= _STEPS:
                row[spent:] = least[: len(least) - spent] + own
        least, picks[name] = sums.min(0), sums.argmin(0)

    chosen, left = {}, _STEPS
    for name in reversed(list(layers)):
        chosen[name] = int(picks[name][left])
        left -= steps[name][chosen[name]]
    return {name: chosen[name] for name in layers}
