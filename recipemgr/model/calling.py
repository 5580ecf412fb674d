"""A model's inputs: a tensor, or a sequence or mapping of arguments."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn


def converted(inputs: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """With each tensor converted. Any mapping, such as a tokenizer's output, becomes a dict."""
    if isinstance(inputs, Mapping):
        return {key: converted(item, convert) for key, item in inputs.items()}
    if type(inputs) in (list, tuple):
        return type(inputs)(converted(item, convert) for item in inputs)
    return convert(inputs) if isinstance(inputs, Tensor) else inputs


def call_on(model: nn.Module, inputs: Any) -> Any:
    """A sequence or a mapping is spread as arguments."""
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, (list, tuple)) else model(inputs)
