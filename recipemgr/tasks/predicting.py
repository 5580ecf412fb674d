"""Choosing how ``predict`` runs a file: ONNX in the engine, and a checkpoint in torch."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from recipemgr.errors import UserError, require
from recipemgr.tasks.base import Task
from recipemgr.tasks.images.run_files import LATEST, holds_run
from recipemgr.tasks.loading import load, onnx_in


def open_for_predict(
    path: Path, arch_key: str | None, normalization: Mapping[str, Any], threads: int = 1
) -> Task:
    """Open a model. A run's folder stands for its checkpoint, as an export there may be older."""
    is_described = arch_key is not None or any(normalization.values())
    has_weights = (
        (path / LATEST).is_file() if path.is_dir() else path.exists() and not onnx_in(path)
    )
    if has_weights and (is_described or holds_run(path) or not onnx_in(path)):
        require("torchvision", "vision")
        from recipemgr.tasks.images.prediction import in_torch

        return in_torch(path, arch_key, normalization)
    if is_described and onnx_in(path):
        raise UserError(f"{path} is a whole model: leave out `arch_key`, `model` and `rgb_mean`")
    model: Task = load(path, threads)
    return model
