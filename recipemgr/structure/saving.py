"""Making a Hugging Face model's own methods keep its compression."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

from torch import nn


def is_transformers_model(model: nn.Module) -> bool:
    return hasattr(type(model), "config_class") and hasattr(type(model), "save_pretrained")


def is_peft_model(model: nn.Module) -> bool:
    return hasattr(type(model), "get_base_model")


def guard_methods(model: nn.Module, *, has_structure: bool = True) -> None:
    """Hand ``save_pretrained`` and ``merge_and_unload`` to the adapter, in all parts of a model.

    A Transformers model needs that only if it has quantizers, or has lost layers or channels.
    """
    for part in model.modules():
        if is_peft_model(part) or (has_structure and is_transformers_model(part)):
            vars(part)["save_pretrained"] = partial(call_adapter, "save_pretrained", part)
        if is_peft_model(part) and hasattr(part, "merge_and_unload"):
            vars(part)["merge_and_unload"] = partial(call_adapter, "merge_and_unload", part)


def call_adapter(method: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call the adapter's stand-in for a method. Pickled models refer to this function by name."""
    methods = importlib.import_module("recipemgr.adapters.transformers.methods")
    return getattr(methods, method)(*args, **kwargs)
