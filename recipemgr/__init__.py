"""Prune, quantize and schedule a PyTorch model from one YAML recipe."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from recipemgr.errors import RecipeError

if TYPE_CHECKING:
    from recipemgr.checkpoint import load_checkpoint, save_checkpoint
    from recipemgr.export.compact import load_compact, save_compact
    from recipemgr.export.onnx import export_onnx
    from recipemgr.export.shrink import shrink
    from recipemgr.manager import ScheduledModifierManager
    from recipemgr.optimizer import ScheduledOptimizer
    from recipemgr.report import sparsity_report

__version__ = "0.1.0"

__all__ = [
    "RecipeError",
    "ScheduledModifierManager",
    "ScheduledOptimizer",
    "export_onnx",
    "load_checkpoint",
    "load_compact",
    "save_checkpoint",
    "save_compact",
    "shrink",
    "sparsity_report",
]

# Imported on first use, so that `recipemgr --help` does not wait for torch.
_HOMES = {
    "ScheduledModifierManager": "manager",
    "ScheduledOptimizer": "optimizer",
    "export_onnx": "export.onnx",
    "load_checkpoint": "checkpoint",
    "load_compact": "export.compact",
    "save_checkpoint": "checkpoint",
    "save_compact": "export.compact",
    "shrink": "export.shrink",
    "sparsity_report": "report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
