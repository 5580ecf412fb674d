"""The teacher of a run that distills."""

from __future__ import annotations

from torch import nn

from recipemgr.errors import UserError, warn
from recipemgr.recipe.manager import ScheduledModifierManager
from recipemgr.tasks.images import models
from recipemgr.tasks.images.classifier import load_classifier
from recipemgr.tasks.images.training.data import TrainingData


def load_teacher(manager: ScheduledModifierManager, data: TrainingData) -> nn.Module | str | None:
    """The ``distillation_teacher`` for ``manager.modify``, checked against the student's data."""
    source, distillers = data.flags.distill_teacher, manager.distillation_modifiers
    if source not in (None, "disable") and not distillers:
        raise UserError("`distill_teacher` needs a recipe with a distillation modifier")
    if source is None or source in ("self", "disable"):
        return source
    try:
        teacher = load_classifier(source, data.flags.teacher_arch_key)
        if any(modifier.distills_outputs for modifier in distillers):
            teacher.check_classes(data.class_names)  # only logits need the same classes
        models.check_input(teacher.model.to(data.ranks.device), data.example, "the teacher")
    except UserError as error:
        error.setting = "teacher_arch_key" if error.setting == "arch_key" else "distill_teacher"
        raise
    own, seen = teacher.preprocessing, data.preprocessing
    differs = (own.shape, own.rgb_mean, own.rgb_std) != (seen.shape, seen.rgb_mean, seen.rgb_std)
    if differs and teacher.checkpoint.preprocessing is not None:
        warn("`distill_teacher` was trained on another image size or normalization than it gets")
    return teacher.model
