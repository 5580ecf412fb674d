"""A model's quantizers as plain data, which rebuilds them without a recipe."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError
from torch import nn

from recipemgr.errors import UserError
from recipemgr.model.names import named_modules
from recipemgr.quantization.forward import Setup
from recipemgr.quantization.install import policies, put, quantizers, remove_quantizers
from recipemgr.quantization.plan import Plan
from recipemgr.quantization.policy import Policy


@dataclass
class _Description:
    policies: list[Policy]
    plans: list[tuple[str, int, Plan]]  # a module's name, the index of a policy, and its plan


@cache
def _codec() -> TypeAdapter[_Description]:
    return TypeAdapter(_Description)


def describe(model: nn.Module) -> dict[str, Any] | None:
    """Where the quantizers are, or None. Their ranges and flags are in the state dict."""
    used = policies(model)
    if not used:
        return None
    names = {module: name for name, module in reversed(list(named_modules(model)))}
    plans = [
        (name, used.index(setup.policy), _renamed(setup, names))
        for name, quantizer in quantizers(model)
        for setup in quantizer.setups
    ]
    described = _Description(used, plans)
    plain: dict[str, Any] = _codec().dump_python(described, mode="json", exclude_defaults=True)
    return plain


def _renamed(setup: Setup, names: dict[nn.Module, str]) -> Plan:
    """The plan under today's module names: the model may have been wrapped, or lost layers."""
    now = {then: names[module] for then, module in setup.links.items() if module in names}
    repeats = [now[name] for name in setup.plan.repeats if name in now]
    return dataclasses.replace(setup.plan, norm=now.get(setup.plan.norm or ""), repeats=repeats)


def rebuild(model: nn.Module, description: dict[str, Any] | None) -> None:
    """Give the model the described quantizers, off, and no others.

    Nothing changes if the model has exactly those already, or if they do not fit it, which raises.
    """
    if description == describe(model):
        return
    plans = [] if description is None else _fitted(model, description)
    remove_quantizers(model)
    if plans:
        put(model, plans)


def _fitted(model: nn.Module, description: Any) -> list[tuple[nn.Module, Policy, Plan]]:
    try:
        described = _codec().validate_python(description)
        plans = [(name, described.policies[index], plan) for name, index, plan in described.plans]
    except (ValidationError, IndexError) as error:
        raise UserError("the saved description of the quantization is damaged") from error
    modules = dict(named_modules(model))
    for name, _, plan in plans:
        for needed in filter(None, (name, plan.norm, *plan.repeats)):
            if needed not in modules:
                raise UserError(f"the model has no {needed!r}")
        if (
            plan.weights.keys()
            - dict(modules[name].named_parameters(remove_duplicate=False)).keys()
        ):
            raise UserError(f"{name!r} is another kind of layer")
    return [(modules[name], policy, plan) for name, policy, plan in plans]
