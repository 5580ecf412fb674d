"""Smaller images. No recipe can say that, so the result records it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from recipemgr.compression.levers.base import Lever, Settings
from recipemgr.compression.plan import REST, UNCHANGED, CompressionPlan, Option
from recipemgr.compression.sensitivity import direct_sensitivity
from recipemgr.errors import UserError
from recipemgr.model.calling import map_tensors, tensors_in
from recipemgr.modifiers.base import Modifier

if TYPE_CHECKING:
    from recipemgr.compression.profiler import Profiler

_IMAGES = "images"


class Resolution(Lever):
    """Its one part is the images, and a setting is their shorter side in pixels."""

    name = "resolution"
    reshapes = True

    def options(self, profiler: Profiler) -> Mapping[str, Sequence[Option]]:
        options = [UNCHANGED]
        for side in profiler.resolutions[::-1]:
            shrinking = Shrinking.to(side, profiler.example)
            loss = profiler.cache.value(f"{side} px", partial(_sensitivity, profiler, shrinking))
            cost = dict.fromkeys([*profiler.targets.prunable, REST], shrinking.scale**2)
            if shrinking.scale < 1 and math.isfinite(loss):
                options.append(Option(side, cost, loss))
        return {_IMAGES: options} if options[1:] else {}

    def modifiers(self, settings: Settings, batches: int) -> Iterable[tuple[str, Modifier]]:
        return ()

    def describe(self, settings: Settings, sizes: Mapping[str, int]) -> str:
        return f"{settings[_IMAGES]} px"


def side_of(plan: CompressionPlan) -> int | None:
    """Return the resolution that a plan has lowered its images to, if any."""
    return plan.of(Resolution.name).get(_IMAGES)


class Shrinking(NamedTuple):
    """Scales all images among some inputs."""

    scale: float

    @classmethod
    def to(cls, side: int, example: Any) -> Shrinking:
        if (image := next(filter(_is_image, tensors_in(example)), None)) is None:
            raise UserError("the model's input holds no batch of images", setting="resolutions")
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


def _sensitivity(profiler: Profiler, shrinking: Shrinking) -> float:
    with shrinking.before(profiler.model):
        try:
            return direct_sensitivity(profiler.reference)
        except (RuntimeError, ValueError, AssertionError):  # the model takes only its own size
            return math.inf
