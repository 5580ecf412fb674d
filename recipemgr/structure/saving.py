"""Making a Hugging Face model's own methods keep its compression."""

from __future__ import annotations

import importlib
from functools import cache, partial
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from recipemgr.model.history import recipes_followed

# RWKV's attribute that says whether a call has divided its weights. No state dict keeps it.
RESCALED = "layers_are_rescaled"


def is_transformers_model(model: nn.Module) -> bool:
    return hasattr(type(model), "config_class") and hasattr(type(model), "save_pretrained")


def is_peft_model(model: nn.Module) -> bool:
    return hasattr(type(model), "get_base_model")


def guard_methods(model: nn.Module, *, has_structure: bool = True) -> None:
    """Hand ``save_pretrained`` and ``merge_and_unload`` to the adapter, in all parts of a model.

    A Transformers model needs that only if it has quantizers, or has lost layers or channels.
    """
    for part in model.modules():
        if is_peft_model(part):
            _guard_peft(part, part.base_model)
        elif is_transformers_model(part):
            _watch_for_peft()
            if has_structure or any(RESCALED in vars(inner) for inner in part.modules()):
                _hand_over("save_pretrained", part)


def _hand_over(method: str, model: nn.Module) -> None:
    vars(model)[method] = partial(call_adapter, method, model)


def _guard_peft(model: nn.Module, tuner: object) -> None:
    _hand_over("save_pretrained", model)
    if hasattr(tuner, "merge_and_unload"):
        _hand_over("merge_and_unload", model)


@cache
def _watch_for_peft() -> None:
    """Guard each peft model that is built around a model that has followed a recipe.

    peft tells the base nothing of that, so this takes torch's hook on the building of all modules.
    """

    def guard(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if name == "base_model" and is_peft_model(parent) and child and recipes_followed(child):
            _guard_peft(parent, child)

    register_module_module_registration_hook(guard)


def call_adapter(method: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call the adapter's stand-in for a method. Pickled models refer to this function by name."""
    methods = importlib.import_module("recipemgr.adapters.transformers.methods")
    return getattr(methods, method)(*args, **kwargs)
