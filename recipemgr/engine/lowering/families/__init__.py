"""The families of kernels. A new one needs a module here, and one line in ``FAMILIES``."""

from __future__ import annotations

import math

from recipemgr.engine.graph.layers import WeightLayer
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import Shape
from recipemgr.engine.lowering.families import (
    amx,
    by_channel,
    elementwise,
    resample,
    spmm,
    window,
    winograd,
)
from recipemgr.engine.lowering.family import Family

FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (
        amx.FAMILY,
        by_channel.FAMILY,
        elementwise.FAMILY,
        resample.FAMILY,
        *spmm.FAMILIES,
        *window.FAMILIES,
        winograd.FAMILY,
    )
}


def ranked(layer: WeightLayer, positions: Shape, target: Target) -> list[tuple[float, Family]]:
    """List the families that can run a layer with their cycles, the one to prefer first."""
    costs = [(family.cycles(layer, positions, target), family) for family in FAMILIES.values()]
    possible = [(cycles, family) for cycles, family in costs if cycles < math.inf]
    return sorted(possible, key=lambda pair: (pair[1].name != layer.preferred_family, pair[0]))
