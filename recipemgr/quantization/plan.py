"""What one policy asks of one module."""

from __future__ import annotations

from dataclasses import dataclass, field

from recipemgr.quantization.policy import Format


@dataclass(frozen=True)
class Site:
    """The quantizer of one activation. With an ``axis``, it has a range per channel."""

    format: Format
    axis: int | None = None
    channels: int = 1


@dataclass
class Plan:
    """Other modules are named by their path in the model."""

    sites: dict[str, Site] = field(default_factory=dict)  # by ``site_name``
    weights: dict[str, Format] = field(default_factory=dict)  # by path in the module
    rewrites: bool = False  # some sites are the operands of functions in its forward
    norm: str | None = None  # the fused batch norm, if it shapes the weight's grid
    repeats: list[str] = field(default_factory=list)  # modules whose calls it counts
    # The policy does not cover this module, so the plan yields to that of any that does.
    bystander: bool = False
    obstacle: str | None = None  # why the adds, cats and pools of its forward stay in float


def site_name(place: str, turn: int) -> str:
    """``place`` is ``input0``, ``output`` or the name of an operand."""
    return f"{place}_call{turn + 1}" if turn else place
