"""The placeholder for a layer that was taken out of a model."""

import inspect
from typing import Any

from torch import nn


class RemovedLayer(nn.Module):
    """Stands where ``layer`` was, and returns its first input in the form that the caller takes."""

    # The defaults are for the pickles that lack them.
    paired = False
    arguments: tuple[str, ...] = ()  # of a block that hands its position biases to the next

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.training, self.paired = layer.training, _returns_attention(layer)
        if "encoder_decoder_position_bias" in (names := _parameters(layer)):
            self.arguments = names
        # The caller may read a setting, as ModernBERT reads the kind of each block's attention.
        vars(self).update({k: v for k, v in vars(layer).items() if k.endswith("_type")})

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else next(iter(kwargs.values()))
        if self.arguments:
            given = dict(zip(self.arguments, args, strict=False)) | kwargs
            return first, given.get("position_bias"), given.get("encoder_decoder_position_bias")
        return (first, None) if self.paired else first


def _parameters(layer: nn.Module) -> tuple[str, ...]:
    forward = type(layer).forward
    return tuple(inspect.signature(forward).parameters)[1:] if inspect.isfunction(forward) else ()


def _returns_attention(layer: nn.Module) -> bool:
    """Whether it is a Transformers block that returns a tuple of its output and its attention.

    Nearly all do in version 4, and some in 5. Their annotations are often out of date, and a few
    that return a bare tensor have kept the argument.
    """
    forward = type(layer).forward
    return (
        forward.__module__.startswith("transformers")
        and "output_attentions" in _parameters(layer)
        and not inspect.getsource(forward).endswith((" hidden_states\n", " layer_output\n"))
    )
