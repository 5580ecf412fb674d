"""Running a model on smaller images."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from recipemgr.errors import UserError
from recipemgr.model.calling import map_tensors, tensors_in


class Shrinking(NamedTuple):
    """Scales all images among some inputs."""

    scale: float

    @classmethod
    def to(cls, side: int, example: Any) -> Shrinking:
        if (image := next(filter(_is_image, tensors_in(example)), None)) is None:
            raise UserError(
                "lower resolutions need a batch of images, but the model's input has none"
            )
        return cls(side / min(image.shape[2:]))

    def __call__(self, inputs: Any) -> Any:
        return map_tensors(inputs, lambda t: self._shrunk(t) if _is_image(t) else t)

    def before(self, model: nn.Module) -> RemovableHandle:
        """Shrink whatever ``model`` is called with, until the handle is removed."""
        return model.register_forward_pre_hook(
            lambda _, args, kwargs: self((args, kwargs)), with_kwargs=True, prepend=True
        )

    def _shrunk(self, images: Tensor) -> Tensor:
        size = [round(length * self.scale) for length in images.shape[2:]]
        # Bilinear would blur the image, on top of the resizing that it has had already.
        shrunk: Tensor = F.interpolate(images.float(), size, mode="bicubic", antialias=True)
        return shrunk.to(images.dtype)


def _is_image(tensor: Tensor) -> bool:
    return tensor.dim() == 4 and tensor.is_floating_point()
