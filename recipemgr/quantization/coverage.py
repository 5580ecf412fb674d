"""Which weights of a model are quantized, and why the others are not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from recipemgr.model.names import Targets
from recipemgr.quantization import layers
from recipemgr.quantization.control import is_calibrated
from recipemgr.quantization.forward import Quantizer, Setup
from recipemgr.quantization.grid import Grid, has_seen_data
from recipemgr.quantization.install import policies, quantizers
from recipemgr.quantization.placement.schemes import Coverage
from recipemgr.quantization.policy import Format
from recipemgr.utils.text import abridged


class Use(NamedTuple):
    """One module's rounding of a weight."""

    quantizer: Quantizer
    setup: Setup
    path: str

    @property
    def format(self) -> Format:
        return self.setup.plan.weights[self.path]

    @property
    def holder(self) -> nn.Module:
        return layers.holder_of(self.quantizer.module, self.path)[0]

    @property
    def weight(self) -> Tensor:
        weight: Tensor = getattr(self.holder, self.path.rpartition(".")[2])
        return weight

    def grid_of(self, weight: Tensor) -> Grid:
        return self.quantizer.weight_grid(self.setup, self.path, weight)

    @property
    def is_pinned(self) -> bool:
        return self.path in self.setup.plan.pinned

    @property
    def is_read_by_parent(self) -> bool:
        """Whether a parent module reads the weight, instead of calling its layer."""
        return self.path not in layers.weight_names(self.quantizer.module)

    @property
    def is_uncalibrated(self) -> bool:
        """Whether its layer has activation observers, none of which has seen data."""
        ranges = self.quantizer.ranges().values()
        return bool(ranges) and not any(map(has_seen_data, ranges))


def weight_uses(model: nn.Module) -> dict[Tensor, list[Use]]:
    """For each parameter, the modules that are quantizing it now."""
    found = defaultdict(list)
    for _, quantizer in quantizers(model):
        if setup := quantizer.active:
            for path in setup.plan.weights:
                use = Use(quantizer, setup, path)
                found[use.weight].append(use)
    return dict(found)


def always_rounded(model: nn.Module) -> dict[Tensor, list[Use]]:
    """The weights whose float values the model never reads, with their uses."""
    uses = weight_uses(model)
    holders = {(use.holder, weight) for weight, own in uses.items() for use in own}
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if (module, weight) not in holders:  # tied to a layer that stays in float
                uses.pop(weight, None)
    if is_calibrated(model):
        # A layer that has never run may have its weight read by code that no trace shows.
        return {
            weight: own for weight, own in uses.items() if not all(u.is_uncalibrated for u in own)
        }
    return uses


def weight_states(model: nn.Module) -> dict[str, tuple[int | None, str]]:
    """The bits of each parameter, None for float, and a note. Empty without quantizers."""
    coverages = [Coverage(model, policy) for policy in policies(model)]
    if not coverages:
        return {}
    targets, uses, calibrated = Targets(model), weight_uses(model), is_calibrated(model)
    states: dict[str, tuple[int | None, str]] = {}
    for name, param in targets.parameters.items():
        path, _, attribute = name.rpartition(".")
        if param in uses:
            use = min(uses[param], key=lambda use: (use.is_uncalibrated, use.is_read_by_parent))
            states[name] = use.format.bits, _caveat(use, calibrated)
        elif param.dim() > 1:
            states[name] = None, _why_float(targets.modules[path], attribute, coverages)
    return states


def _caveat(use: Use, calibrated: bool) -> str:
    if use.is_uncalibrated:
        return "its layer has not run since quantization began" if calibrated else "not calibrated"
    if use.is_read_by_parent:
        return "input in float: its parent passes the weight to a function"
    return (
        ""
        if "input0" in use.setup.plan.sites or not layers.input_names(use.holder)
        else "weight only"
    )


def _why_float(module: nn.Module, attribute: str, coverages: list[Coverage]) -> str:
    if attribute not in layers.weight_names(module):
        computed = attribute.startswith(("original", "weight_orig", "weight_v"))
        return (
            "computed from other parameters"
            if computed
            else f"no integer form for this {type(module).__name__}"
        )
    if not coverages[-1].exclusion(module) and (caution := coverages[-1].caution(module)):
        return caution
    if any(coverage.layer_scheme(module).weights for coverage in coverages):
        return "quantization has not started for it"
    return coverages[-1].exclusion(module) or "its scheme leaves weights in float"


def float_operations(model: nn.Module) -> Iterator[str]:
    """A line for each class of module whose functional adds, cats and pools stay in float."""
    found, calibrated = defaultdict(list), is_calibrated(model)
    for name, quantizer in quantizers(model):
        if quantizer.active is None:
            continue
        obstacle = quantizer.active.plan.obstacle
        if calibrated and quantizer.active.plan.rewrites and not quantizer.activations():
            obstacle = "none has run as its trace showed"
        if obstacle:
            found[type(quantizer.module).__name__, obstacle].append(name or "the model")
    for (kind, obstacle), names in found.items():
        where = abridged(names, most=1)
        yield f"Any add, gate, cat or pool written in {kind} ({where}) stays in float: {obstacle}"
