"""The placeholder for a layer that was taken out of a model."""

import inspect
from typing import Any

from torch import nn


class RemovedLayer(nn.Module):
    """Stands where ``layer`` was, and returns its first input in the form that the caller takes."""

    paired = False  # as in the pickles that lack it

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.training, self.paired = layer.training, _returns_attention(layer)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else next(iter(kwargs.values()))
        return (first, None) if self.paired else first


def _returns_attention(layer: nn.Module) -> bool:
    """Whether it is a Transformers block that returns a tuple of its output and its attention.

    Nearly all do in version 4, and some in 5. Their annotations are often out of date, and a few
    that return a bare tensor have kept the argument.
    """
    forward = type(layer).forward
    return (
        forward.__module__.startswith("transformers")
        and "output_attentions" in inspect.signature(forward).parameters
        and not inspect.getsource(forward).endswith((" hidden_states\n", " layer_output\n"))
    )
