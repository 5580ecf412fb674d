"""The placeholder for a layer that was taken out of a model."""

from typing import Any

from torch import nn


class RemovedLayer(nn.Module):
    """Stands where a layer was, and returns its first input."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return args[0] if args else next(iter(kwargs.values()))
