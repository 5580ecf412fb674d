"""What some modifiers need from the trainer: a teacher, gradient samples, calibration data."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from recipemgr.adapters.torchvision import models
from recipemgr.adapters.torchvision.classifier import load_classifier
from recipemgr.adapters.torchvision.flags import Flags
from recipemgr.adapters.torchvision.training.data import TrainingData
from recipemgr.errors import UserError, warn
from recipemgr.manager import ScheduledModifierManager

_CALIBRATION_BATCHES = 8  # where a recipe names no count; training refines the ranges


def supplies(
    manager: ScheduledModifierManager, feed: TrainingData, flags: Flags, step: Callable[[], int]
) -> dict[str, Any]:
    """The keywords for ``modify``. ``step`` tells the run's present step."""
    options: dict[str, Any] = {
        "example_input": feed.example,
        "grad_sampler": {
            "data_loader_builder": _sample_builder(feed, step),
            "loss_function": nn.functional.cross_entropy,
        },
    }
    for modifier in manager.iter_modifiers():
        if unknown := set(getattr(modifier, "grad_sampler_kwargs", None) or ()) - {"batch_size"}:
            raise UserError(f"grad_sampler_kwargs: train knows batch_size, not {min(unknown)!r}")
    if counts := [getattr(m, "num_calibration_steps", 0) for m in manager.quantization_modifiers]:
        batches = max(count or _CALIBRATION_BATCHES for count in counts)
        options["calibration_dataloader"] = feed.plain(flags.seed, flags.batch_size, batches)
    if flags.distill_teacher not in (None, "disable") and not manager.distillation_modifiers:
        raise UserError("--distill-teacher needs a recipe with a distillation modifier")
    if flags.distill_teacher in ("self", "disable"):
        options["distillation_teacher"] = flags.distill_teacher
    elif flags.distill_teacher is not None:
        on_logits = any(m.tag == "DistillationModifier" for m in manager.distillation_modifiers)
        teacher = _teacher(flags.distill_teacher, flags.teacher_arch_key, feed, on_logits)
        options["distillation_teacher"] = teacher
    return options


def _sample_builder(feed: TrainingData, step: Callable[[], int]) -> Callable[..., Iterator[Any]]:
    calls: Counter[int] = Counter()

    def build(settings: Mapping[str, Any] | None = None, /, **spread: Any) -> Iterator[Any]:
        """Fresh images for each call, and the same ones after a resume."""
        batch_size = (settings or spread).get("batch_size", feed.flags.batch_size)
        calls[step()] += 1
        seed = hash((feed.flags.seed, step(), calls[step()], feed.ranks.rank)) % 2**32
        passes = (feed.plain(seed + turn, batch_size) for turn in itertools.count())
        return (([images], {}, labels) for loader in passes for images, labels in loader)

    return build


def _teacher(path: str, arch_key: str | None, feed: TrainingData, on_logits: bool) -> nn.Module:
    try:
        teacher = load_classifier(path, arch_key)
    except UserError as error:
        problem = str(error).replace("--arch-key", "--teacher-arch-key")
        raise UserError(f"--distill-teacher: {problem}") from error
    if on_logits:
        try:
            teacher.check_classes(feed.class_names)
        except UserError as error:
            raise UserError(f"--distill-teacher: {error}") from error
    model = teacher.model.to(feed.ranks.device)
    models.check_input(model, feed.example, "--distill-teacher: the teacher")
    own, seen = teacher.preprocessing, feed.preprocessing
    differs = (own.shape, own.rgb_mean, own.rgb_std) != (seen.shape, seen.rgb_mean, seen.rgb_std)
    if differs and teacher.checkpoint.preprocessing is not None:
        warn(
            "--distill-teacher: the teacher gets the student's images, "
            "but was trained on another size or normalization"
        )
    return model
