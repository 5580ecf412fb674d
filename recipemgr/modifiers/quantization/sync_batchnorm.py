"""Following the batch norms that ``convert_sync_batchnorm`` replaces during a run."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from recipemgr.model.layers import BatchNorm
from recipemgr.quantization.forward import quantizer_of
from recipemgr.quantization.install import move, quantizers


class NormPlace(NamedTuple):
    parent: nn.Module
    name: str
    norm: nn.Module

    @property
    def successor(self) -> nn.Module | None:
        present = self.parent._modules.get(self.name)
        return present if present is not self.norm and isinstance(present, BatchNorm) else None


def norm_places(model: nn.Module) -> list[NormPlace]:
    children = ((p, name, child) for p in model.modules() for name, child in p.named_children())
    return [NormPlace(*place) for place in children if isinstance(place[2], BatchNorm)]


def follow_replaced_norms(model: nn.Module, places: list[NormPlace]) -> list[NormPlace]:
    """Move the quantizers of replaced norms to their successors. Returns the places of today."""
    successors = {place.norm: new for place in places if (new := place.successor) is not None}
    if not successors:
        return places
    for old, new in successors.items():
        if (quantizer := quantizer_of(old)) and not quantizer_of(new):
            move(quantizer, new)
    for _, quantizer in quantizers(model):
        for setup in quantizer.setups:
            setup.links = {name: successors.get(old, old) for name, old in setup.links.items()}
    return norm_places(model)
