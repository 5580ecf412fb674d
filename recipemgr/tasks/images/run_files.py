"""The files in a run's folder, and the flags that they record. This needs no torch."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recipemgr.storage.saved import SavedModel

LATEST = "checkpoint.pth"
BEST = "checkpoint-best.pth"
ARGS = "args.json"
METRICS = "metrics.jsonl"
REPORT = "report.json"
BOARD = "tensorboard"
ORIGINAL_RECIPE = "original_recipe.yaml"
FINAL_RECIPE = "final_recipe.yaml"

RUN_VERSION = 2  # of what `train` adds to a checkpoint. Version 1 has no number, and holds paths.
UNKNOWN_PATH = "<path>"
_PATHS = ("checkpoint_path", "resume", "dataset_path", "output_dir", "distill_teacher", "recipe")
_FACTORIES = ("arch_key", "teacher_arch_key")


def holds_run(folder: Path) -> bool:
    """Tell whether ``train`` has written there. Other programs leave an args.json too."""
    return (folder / ARGS).is_file() and b'"rescale_epochs"' in (folder / ARGS).read_bytes()


def read_args(folder: Path) -> dict[str, Any]:
    """Read the flags of the run in ``folder``, with their paths."""
    return dict(json.loads((folder / ARGS).read_text(encoding="utf-8")))


def without_paths(args: Mapping[str, Any]) -> dict[str, Any]:
    """Return flags as a checkpoint keeps them. It may be shared, so it names no file of ours."""
    paths = (name for name in _PATHS if args.get(name) not in (None, "self", "disable"))
    factories = {name: portable_name(args[name]) for name in _FACTORIES if args.get(name)}
    return {**args, **dict.fromkeys(paths, UNKNOWN_PATH), **factories}


def portable_name(arch_key: str) -> str:
    """Drop the folders from ``folder/file.py:factory``. Other names stay as they are."""
    source, _, factory = arch_key.rpartition(":")
    return f"{PureWindowsPath(source).name}:{factory}" if source else arch_key


def stored_args(checkpoint: SavedModel) -> dict[str, Any]:
    """Return the flags in a checkpoint, with their paths if it still lies in its run's folder."""
    args, folder = dict(checkpoint.extra["args"]), checkpoint.path.parent
    local = read_args(folder) if holds_run(folder) else {}
    if local.get("data_fingerprint") == checkpoint.extra.get("data_fingerprint"):
        args |= {name: local.get(name) for name in _PATHS if args.get(name) == UNKNOWN_PATH}
    return args
