"""Switching quantizers on, fixing their ranges, and making ranks agree on them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn

from recipemgr.model.ranks import average_, world_size
from recipemgr.quantization.description import describe, rebuild
from recipemgr.quantization.forward import Quantizer
from recipemgr.quantization.grid import has_seen_data, normalized
from recipemgr.quantization.install import install, is_quantizer_key, policies, quantizers
from recipemgr.quantization.plan import ON
from recipemgr.quantization.policy import Policy
from recipemgr.quantization.rounding import Rounding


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
        on = -ON if quantizer.active is chosen and quantizer.is_narrow else ON
        for setup in quantizer.setups:
            flags = [on, ranges_fixed, statistics_fixed] if setup is chosen else [0] * 3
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


def take_ranges_seen_in_eval(members: Iterable[Quantizer]) -> None:
    """Before a step, move the ranges of modules that train in eval mode, as frozen backbones do."""
    for quantizer in members:
        if not quantizer.seen_in_eval:
            continue
        static = quantizer.ranges()
        if not quantizer.module.training:
            for name in [name for name in quantizer.seen_in_eval if name in static]:
                quantizer.move_range(name, quantizer.seen_in_eval.pop(name))


def fill_ranges_seen_in_eval(members: Iterable[Quantizer]) -> None:
    """After training: a layer that only evaluation calls takes the range that it last saw."""
    for quantizer in members:
        seen = quantizer.seen_in_eval or {}
        for name, observed in quantizer.ranges().items():
            if name in seen and not has_seen_data(observed):
                quantizer.move_range(name, seen[name])


def agree_on_ranges(members: Iterable[Quantizer]) -> None:
    """Average the moving ranges over the ranks. All ranks must call."""
    if world_size() > 1:
        ranges = [r for q in members if not q.ranges_fixed for r in q.ranges().values()]
        average_(ranges)
        for observed in ranges:
            observed.copy_(normalized(observed))


def is_quantized(model: nn.Module) -> bool:
    """Whether any quantizer is switched on."""
    plans = (q.active.plan for _, q in quantizers(model) if q.active)
    return any(plan.weights or plan.sites for plan in plans)


def is_calibrated(model: nn.Module) -> bool:
    """False if activations are to be quantized, and no quantizer has seen any."""
    ranges = [observed for _, q in quantizers(model) for observed in q.ranges().values()]
    return not ranges or any(map(has_seen_data, ranges))


def adapt(model: nn.Module) -> None:
    """Prepare for transfer: quantize new layers, and unfreeze observers and batch norms."""
    on = {q.active.policy for _, q in quantizers(model) if q.active}
    for policy in policies(model):
        members = install(model, policy)
        if policy in on:
            switch_on(members, policy)


def mirror(source: nn.Module, copy: nn.Module) -> None:
    """Give a copy of a model, such as its moving average, the same quantizers in the same state."""
    rebuild(copy, describe(source))
    originals = dict(quantizers(source))
    for name, quantizer in quantizers(copy):
        for key in filter(is_quantizer_key, quantizer.module._buffers):
            quantizer.buffer(key).copy_(originals[name].buffer(key))
        quantizer.refresh(force=True)


def suspended(model: nn.Module) -> AbstractContextManager[None]:
    """Within the block, the model computes in float."""
    return _with_attribute(model, "suspended", True)


def rounding_by(model: nn.Module, rounding: Rounding) -> AbstractContextManager[None]:
    """Within the block, ``rounding`` gets every weight and activation that is quantized."""
    return _with_attribute(model, "rounding", rounding)


@contextmanager
def _with_attribute(model: nn.Module, name: str, value: object) -> Iterator[None]:
    before = {quantizer: getattr(quantizer, name) for _, quantizer in quantizers(model)}
    try:
        for quantizer in before:
            setattr(quantizer, name, value)
        yield
    finally:
        for quantizer, earlier in before.items():
            setattr(quantizer, name, earlier)
