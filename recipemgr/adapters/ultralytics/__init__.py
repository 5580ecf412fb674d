"""Recipes in the trainer of Ultralytics, and exports that Ultralytics can run."""

from recipemgr.adapters.ultralytics.callback import RecipeCallback
from recipemgr.adapters.ultralytics.export import export_yolo, unfused

__all__ = ["RecipeCallback", "export_yolo"]

_unfused = unfused  # the name in the checkpoints of release 0.1.0
