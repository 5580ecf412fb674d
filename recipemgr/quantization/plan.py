"""What one policy asks of one module.

Plans are stored in checkpoints and pickles, so a new field needs an immutable default.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from recipemgr.quantization.policy import Format

PREFIX = "quantizer_"  # of every buffer that quantization adds
PER_CHANNEL = "_channels"
OUT_PROJ = "input_of_out_proj"  # the place inside a MultiheadAttention
LATER_CALL = "_call"
PINNED = ("weight_scale", "weight_zero_point")  # how the keys of ``pin_keys`` end
BALANCE = f"{PREFIX}balance"  # the buffer with the logarithms of ``calibration.balancing``
# The flag of a plan that is on. Release 0.1.0 stored 1, and what it stored still rounds as it did
# then, on narrow grids. The two differ in their sign, which a moving average of the buffers keeps.
ON = -1


@dataclass(frozen=True)
class Site:
    """The quantizer of one activation. With an ``axis``, it has a range per channel."""

    format: Format
    axis: int | None = None
    channels: int = 1


@dataclass
class Functions:
    """How to recognize, while a ``forward`` runs, the functions whose operands have sites."""

    children: list[str] = field(default_factory=list)  # the paths of the modules that it calls
    # By ``operations.Position``: a site for each operand, or one site for all items of a list.
    operands: dict[str, list[str] | str] = field(default_factory=dict)


@dataclass
class Plan:
    """Other modules are named by their path in the model."""

    sites: dict[str, Site] = field(default_factory=dict)  # by ``site_name``
    weights: dict[str, Format] = field(default_factory=dict)  # by path in the module
    pinned: tuple[str, ...] = ()  # the weights whose scales are stored instead of derived
    balanced: bool = False  # its input's channels are divided, and its weight's multiplied
    rewrites: bool = False  # some sites are the operands of functions in its forward
    functions: Functions | None = None
    norm: str | None = None  # the fused batch norm, if it shapes the weight's grid
    repeats: list[str] = field(default_factory=list)  # modules whose calls it counts
    # The policy does not cover this module, so the plan yields to that of any that does.
    bystander: bool = False
    obstacle: str | None = None  # why the adds, cats and pools of its forward stay in float

    def range_keys(self) -> dict[str, str]:
        """The buffer that holds the range of each site. A dynamic one needs none."""
        return {n: range_key(n, site) for n, site in self.sites.items() if not site.format.dynamic}


def site_name(place: str, turn: int) -> str:
    """``place`` is ``input0``, ``output`` or the name of an operand."""
    return f"{place}{LATER_CALL}{turn + 1}" if turn else place


def range_key(name: str, site: Site) -> str:
    return PREFIX + name + ("" if site.axis is None else PER_CHANNEL)


def flags_key(index: int) -> str:
    """The buffer of a module's plan number ``index``: on, ranges fixed, statistics fixed."""
    return f"{PREFIX}flags{index or ''}"


def pin_keys(path: str) -> tuple[str, str]:
    """The buffers of a pinned weight's scale and zero point."""
    stem = PREFIX + path.replace(".", "_")
    return f"{stem}_scale", f"{stem}_zero_point"
