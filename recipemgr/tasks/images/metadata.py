"""What an exported classifier says about itself: its classes, preprocessing and recipe."""

from __future__ import annotations

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from recipemgr.errors import UserError
from recipemgr.recipe.manager import ScheduledModifierManager
from recipemgr.tasks.images import models
from recipemgr.tasks.images.classifier import Classifier
from recipemgr.tasks.images.run_files import portable_name


def describe(
    classifier: Classifier, one_shot: ScheduledModifierManager | None, mapping: Path | None
) -> dict[str, Any]:
    """Describe the classifier as it is after ``one_shot``, with the class names of ``mapping``."""
    saved = classifier.checkpoint
    recipe, phase, epoch = saved.recipe, saved.phase, saved.epoch
    if one_shot is not None:
        whole = one_shot if recipe is None else one_shot.compose_staged(recipe, one_shot)
        recipe, phase, epoch = str(whole), whole.phase(math.inf), None
    count = models.class_count(classifier.model)
    return {
        "arch_key": portable_name(classifier.arch_key),
        "class_names": classifier.class_names
        if mapping is None
        else _read_class_names(mapping, count),
        "preprocessing": dataclasses.asdict(classifier.preprocessing),
        "recipe": recipe,
        "phase": phase,
        "epoch": None if epoch == math.inf else epoch,
    }


def _read_class_names(path: Path, count: int) -> list[str]:
    try:
        given = json.loads(path.read_bytes())
        names = [given[str(i) if isinstance(given, dict) else i] for i in range(len(given))]
    except (ValueError, LookupError, TypeError) as error:
        problem = f'{path} must hold JSON such as {{"0": "cat", "1": "dog"}}'
        raise UserError(problem, setting="labels_to_class_mapping") from error
    if len(names) != count:
        raise UserError(
            f"{len(names)} names for {count} classes", setting="labels_to_class_mapping"
        )
    return [str(name) for name in names]
