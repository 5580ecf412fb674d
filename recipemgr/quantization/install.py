"""Putting quantizers into a model, and taking them out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from recipemgr.model.calling import device_of
from recipemgr.model.layers import BatchNorm
from recipemgr.model.names import named_modules, unwrap
from recipemgr.quantization import layers
from recipemgr.quantization.flow import Flow
from recipemgr.quantization.forward import (
    ATTRIBUTE,
    PREFIX,
    Quantizer,
    Setup,
    quantizer_of,
    range_key,
)
from recipemgr.quantization.grid import unset_range
from recipemgr.quantization.placement import Coverage, place
from recipemgr.quantization.plan import Plan
from recipemgr.quantization.policy import Policy
from recipemgr.quantization.programs import Programs

_HOOKS = "_quantizer_load_hooks"


def quantizers(model: nn.Module) -> Iterator[tuple[str, Quantizer]]:
    """Each one once, under the first name of its module, and up to date with its buffers."""
    seen = set()
    for name, module in named_modules(model):
        if (quantizer := quantizer_of(module)) and module not in seen:
            seen.add(module)
            quantizer.refresh()
            yield name, quantizer


def policies(model: nn.Module) -> list[Policy]:
    setups = (setup for _, quantizer in quantizers(model) for setup in quantizer.setups)
    return list(dict.fromkeys(setup.policy for setup in setups))


def is_quantizer_key(key: str) -> bool:
    """Whether a state dict has this key only because quantizers are installed."""
    return key.rpartition(".")[2].startswith(PREFIX)


def install(model: nn.Module, policy: Policy) -> list[Quantizer]:
    """Add the quantizers of ``policy``, switched off. Those already there are kept."""
    flow = Flow(model)
    planned = place(flow, Coverage(model, policy))
    put(model, flow, ((module, policy, plan) for module, plan in planned.items()))
    return [q for _, q in quantizers(model) if any(s.policy == policy for s in q.setups)]


def put(model: nn.Module, flow: Flow, plans: Iterable[tuple[nn.Module, Policy, Plan]]) -> None:
    model = unwrap(model)
    modules = dict(named_modules(model))
    device = device_of(model)
    for module, policy, plan in plans:
        quantizer = quantizer_of(module) or module.__dict__.setdefault(ATTRIBUTE, Quantizer(module))
        if all(setup.policy != policy for setup in quantizer.setups):
            links = {name: modules[name] for name in filter(None, (plan.norm, *plan.repeats))}
            setups = [*quantizer.setups, Setup(policy, plan, links)]
            _arrange(quantizer, setups, device_of(module) or device)
        if plan.rewrites:
            quantizer.programs = quantizer.programs or Programs(module)
            for (arguments, training), traced in flow.traces[module].items():
                quantizer.programs.learn(module, arguments, training, traced)
    if _HOOKS not in vars(model):
        vars(model)[_HOOKS] = (
            model.register_load_state_dict_pre_hook(_supply_missing_keys),
            model.register_load_state_dict_post_hook(_follow_loaded_flags),
        )


def remove(model: nn.Module, members: Iterable[Quantizer], policy: Policy | None = None) -> None:
    """Take one policy's setups from ``members``, or all of them."""
    for quantizer in list(members):
        _arrange(quantizer, [s for s in quantizer.setups if policy not in (None, s.policy)], None)
    if not policies(model):
        for _, module in named_modules(model):
            for handle in vars(module).pop(_HOOKS, ()):
                handle.remove()


def _arrange(quantizer: Quantizer, setups: list[Setup], device: torch.device | None) -> None:
    """Give the module the buffers and the forward that ``setups`` need, and no others."""
    module = quantizer.module
    old = {k: module._buffers.pop(k) for k in list(module._buffers) if k.startswith(PREFIX)}
    for index, setup in enumerate(setups):
        flags = old.get(setup.key, torch.zeros(3, dtype=torch.float32, device=device))
        setup.key = f"{PREFIX}flags{index or ''}"
        module.register_buffer(setup.key, flags)
        for name, site in setup.plan.sites.items():
            key = range_key(name, site)
            module.register_buffer(key, old.get(key, unset_range(site.channels, device)))
    quantizer.setups = setups
    quantizer.refresh(force=True)
    if not quantizer.acts and any(_needs_forward(module, setup.plan) for setup in setups):
        quantizer.inner, quantizer.acts = vars(module).get("forward"), True
        vars(module).update(forward=quantizer, _replicate_for_data_parallel=quantizer.replicate)
    # If something has wrapped the quantizer since, it stays, and passes calls through.
    if not setups and (not quantizer.acts or vars(module).get("forward") is quantizer):
        vars(module).pop(ATTRIBUTE, None)
        if quantizer.acts:
            del vars(module)["forward"], vars(module)["_replicate_for_data_parallel"]
        if quantizer.inner is not None:
            vars(module)["forward"] = quantizer.inner


def _needs_forward(module: nn.Module, plan: Plan) -> bool:
    special = isinstance(module, BatchNorm) or layers.slow_path(module)
    return bool(plan.sites or plan.weights or plan.repeats or special)


def _supply_missing_keys(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A complete float state dict switches the quantizers off. A partial one leaves them."""
    if all(prefix + name in state for name, _ in model.named_parameters()):
        for name, buffer in model.named_buffers(remove_duplicate=False):
            if is_quantizer_key(name):
                state.setdefault(prefix + name, torch.zeros_like(buffer))


def _follow_loaded_flags(model: nn.Module, _: Mapping[str, Any]) -> None:
    for _name, quantizer in quantizers(model):
        quantizer.refresh(force=True)
