"""Switching quantizers on, fixing their ranges, and making ranks agree on them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor, nn

from recipemgr.model.ranks import average_, world_size
from recipemgr.quantization.forward import Quantizer, range_key
from recipemgr.quantization.grid import normalized
from recipemgr.quantization.install import install, policies, quantizers, remove
from recipemgr.quantization.policy import Policy


def switch_on(
    members: Iterable[Quantizer],
    policy: Policy,
    ranges_fixed: bool = False,
    statistics_fixed: bool = False,
) -> None:
    """Switch ``policy`` on for these modules, and any other policy off."""
    for quantizer in members:
        chosen = next((setup for setup in quantizer.setups if setup.policy == policy), None)
        quantizer.refresh()
        held = quantizer.active is not None and not quantizer.active.plan.bystander
        if chosen is None or (chosen.plan.bystander and held):
            continue
        for setup in quantizer.setups:
            flags = [True, ranges_fixed, statistics_fixed] if setup is chosen else [False] * 3
            quantizer.buffer(setup.key).copy_(torch.tensor(flags))
        quantizer.refresh(force=True)


def has_come_on(members: Iterable[Quantizer], policy: Policy) -> bool:
    """Whether ``policy`` is on for some module, or was on until a later policy replaced it."""
    for quantizer in members:
        quantizer.refresh()
        order = [setup.policy for setup in quantizer.setups]
        if quantizer.active and policy in order[: order.index(quantizer.active.policy) + 1]:
            return True
    return False


def ranges_of(quantizer: Quantizer) -> list[Tensor]:
    """The observed ranges of the activation quantizers that are on."""
    sites = quantizer.active.plan.sites if quantizer.active else {}
    return [quantizer.buffer(range_key(name, site)) for name, site in sites.items()]


def has_seen_data(observed: Tensor) -> bool:
    return bool(observed[2, 0] > 0)


def agree_on_ranges(members: Iterable[Quantizer]) -> None:
    """Average the moving ranges over the ranks. All ranks must call."""
    if world_size() > 1:
        ranges = [
            r for quantizer in members if not quantizer.ranges_fixed for r in ranges_of(quantizer)
        ]
        average_(ranges)
        for observed in ranges:
            observed.copy_(normalized(observed))


def is_quantized(model: nn.Module) -> bool:
    """Whether any quantizer is switched on."""
    plans = (q.active.plan for _, q in quantizers(model) if q.active)
    return any(plan.weights or plan.sites for plan in plans)


def is_calibrated(model: nn.Module) -> bool:
    """False if activations are to be quantized, and no quantizer has seen any."""
    ranges = [observed for _, q in quantizers(model) for observed in ranges_of(q)]
    return not ranges or any(map(has_seen_data, ranges))


def adapt(model: nn.Module) -> None:
    """Prepare for transfer: quantize new layers, and unfreeze observers and batch norms."""
    on = {q.active.policy for _, q in quantizers(model) if q.active}
    for policy in policies(model):
        members = install(model, policy)
        if policy in on:
            switch_on(members, policy)


def remove_quantizers(model: nn.Module) -> None:
    """Make the model a float one again. Its weights were never rounded."""
    remove(model, [q for _, q in quantizers(model)])


@contextmanager
def in_mode(model: nn.Module, mode: Literal["calibrating", "suspended"]) -> Iterator[None]:
    before = {quantizer: quantizer.mode for _, quantizer in quantizers(model)}
    try:
        for quantizer in before:
            quantizer.mode = mode
        yield
    finally:
        for quantizer, earlier in before.items():
            quantizer.mode = earlier


@contextmanager
def suspended(model: nn.Module) -> Iterator[None]:
    """Within the block, the model computes in float."""
    with in_mode(model, "suspended"):
        yield
