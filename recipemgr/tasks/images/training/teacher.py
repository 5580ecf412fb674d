"""The teacher of a run that distills."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.recipe.manager import ScheduledModifierManager
from recipemgr.tasks.images import models
from recipemgr.tasks.images.classifier import load_classifier
from recipemgr.tasks.images.preprocessing import Preprocessing
from recipemgr.tasks.images.training.data import TrainingData


class Teacher(NamedTuple):
    """The ``distillation_teacher`` of a run, and what makes its images from the student's."""

    model: nn.Module | str | None
    convert: Callable[[Tensor], Tensor] = lambda images: images


def load_teacher(manager: ScheduledModifierManager, data: TrainingData) -> Teacher:
    """Load the teacher that the flags name, and check it against the student's data."""
    source, distillers = data.flags.distill_teacher, manager.distillation_modifiers
    if source not in (None, "disable") and not distillers:
        raise UserError("`distill_teacher` needs a recipe with a distillation modifier")
    if source is None and distillers:
        raise UserError(
            "the recipe distils: give a checkpoint, self or disable", setting="distill_teacher"
        )
    if source is None or source in ("self", "disable"):
        return Teacher(source)
    try:
        teacher = load_classifier(source, data.flags.teacher_arch_key)
        if any(modifier.distills_outputs for modifier in distillers):
            teacher.check_classes(data.class_names)  # only logits need the same classes
    except UserError as error:
        error.setting = "teacher_arch_key" if error.setting == "arch_key" else "distill_teacher"
        raise
    own, seen = teacher.preprocessing, data.preprocessing
    if teacher.checkpoint.preprocessing is None:
        own = seen
    # Layers are compared pixel by pixel, so only logits allow another size.
    resizes = all(modifier.distills_outputs for modifier in distillers)
    convert = functools.partial(_convert, seen, own, resizes)
    try:
        models.check_input(
            teacher.model.to(data.ranks.device), convert(data.example), "the teacher"
        )
    except UserError as error:
        error.setting = "distill_teacher"
        raise
    return Teacher(teacher.model, convert)


def _convert(seen: Preprocessing, own: Preprocessing, resizes: bool, images: Tensor) -> Tensor:
    """Turn the student's images into those of the teacher's size and normalization."""
    if (own.rgb_mean, own.rgb_std) != (seen.rgb_mean, seen.rgb_std):
        constants = (seen.rgb_mean, seen.rgb_std, own.rgb_mean, own.rgb_std)
        mean, std, own_mean, own_std = (images.new_tensor(c).view(-1, 1, 1) for c in constants)
        images = (own.with_channels(images * std + mean) - own_mean) / own_std
    if resizes and own.val_crop_size != seen.val_crop_size:
        size = own.train_crop_size
        images = nn.functional.interpolate(images, size, mode="bilinear", antialias=True)
    return images
