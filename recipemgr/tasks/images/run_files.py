"""The names of the files in a run's folder. This needs no torch."""

from __future__ import annotations

from pathlib import Path

LATEST = "checkpoint.pth"
BEST = "checkpoint-best.pth"
ARGS = "args.json"
METRICS = "metrics.jsonl"
REPORT = "report.json"
BOARD = "tensorboard"
ORIGINAL_RECIPE = "original_recipe.yaml"
FINAL_RECIPE = "final_recipe.yaml"


def holds_run(folder: Path) -> bool:
    """Tell whether ``train`` has written there. Other programs leave an args.json too."""
    return (folder / ARGS).is_file() and b'"rescale_epochs"' in (folder / ARGS).read_bytes()
