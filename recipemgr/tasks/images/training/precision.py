"""What ``amp`` does on a device: the type to compute in, and the layout of the images."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.model.calling import evaluating
from recipemgr.model.precision import has_fast_bfloat16


@dataclass(frozen=True)
class MixedPrecision:
    """How a run computes. Weights and optimizer always stay in float32, in their own layout."""

    device: torch.device
    dtype: torch.dtype | None = None
    is_channels_last: bool = False

    @classmethod
    def choose(cls, amp: bool, model: nn.Module, example: Tensor) -> MixedPrecision:
        """Choose what is fastest for the model on the device of ``example``, if ``amp`` allows."""
        device = example.device
        if not amp:
            return cls(device)
        dtype = torch.bfloat16 if has_fast_bfloat16(device) else None
        dtype = torch.float16 if device.type == "cuda" else dtype
        return cls(device, dtype, _takes_channels_last(model, example))

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype) if self.dtype else nullcontext()

    def laid_out(self, images: Tensor) -> Tensor:
        """Return the images in the layout that every convolution then keeps."""
        return images.to(memory_format=torch.channels_last) if self.is_channels_last else images

    def __str__(self) -> str:
        name = str(self.dtype or torch.float32).removeprefix("torch.")
        return name + " and channels-last" * self.is_channels_last


def _takes_channels_last(model: nn.Module, example: Tensor) -> bool:
    """Try it, since a model that calls ``view`` on a feature map may need the usual layout."""
    try:
        with evaluating(model):
            model(example.to(memory_format=torch.channels_last))
    except RuntimeError:
        return False
    return any(isinstance(module, nn.Conv2d) for module in model.modules())
