"""Prune, quantize and schedule a PyTorch model from one YAML recipe."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from recipemgr.errors import RecipeError, UserError
from recipemgr.utils.version import __version__

if TYPE_CHECKING:
    from recipemgr.compression.api import compress
    from recipemgr.export.onnx import export_onnx
    from recipemgr.recipe.manager import ScheduledModifierManager
    from recipemgr.report import sparsity_report
    from recipemgr.sparseml import ScheduledOptimizer
    from recipemgr.storage.checkpoint import load_checkpoint, save_checkpoint
    from recipemgr.storage.compact import load_compact, save_compact
    from recipemgr.structure.shrink import shrink
    from recipemgr.tasks.loading import load

__all__ = [
    "RecipeError",
    "ScheduledModifierManager",
    "ScheduledOptimizer",
    "UserError",
    "__version__",
    "compress",
    "export_onnx",
    "load",
    "load_checkpoint",
    "load_compact",
    "save_checkpoint",
    "save_compact",
    "shrink",
    "sparsity_report",
]

# Imported on first use, so that `recipemgr --help` does not wait for torch.
_HOMES = {
    "ScheduledModifierManager": "recipe.manager",
    "ScheduledOptimizer": "sparseml",
    "compress": "compression.api",
    "export_onnx": "export.onnx",
    "load": "tasks.loading",
    "load_checkpoint": "storage.checkpoint",
    "load_compact": "storage.compact",
    "save_checkpoint": "storage.checkpoint",
    "save_compact": "storage.compact",
    "shrink": "structure.shrink",
    "sparsity_report": "report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
