"""The files of a run's output folder."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recipemgr.errors import UserError
from recipemgr.storage import torch_file

LATEST = "checkpoint.pth"
BEST = "checkpoint-best.pth"
ARGS = "args.json"
METRICS = "metrics.jsonl"
REPORT = "report.json"
BOARD = "tensorboard"
ORIGINAL_RECIPE = "original_recipe.yaml"
FINAL_RECIPE = "final_recipe.yaml"

_PHASES = ("dense", "pruned", "dense_quantized", "pruned_quantized", "quantized_pruned")
_KINDS = ("", "-best", "-ema", *(f"-best-{phase}" for phase in _PHASES))
_CHECKPOINTS = [f"checkpoint{kind}.pth" for kind in _KINDS]


@dataclass(frozen=True)
class Outputs:
    folder: Path

    def check_free(self) -> None:
        for name in _CHECKPOINTS:
            if (self.folder / name).exists():
                raise UserError(
                    f"{self.folder / name} exists: give `resume` to continue that run, "
                    "`overwrite` to replace it, or another `output_dir`"
                )

    def clear(self, spare: Sequence[str]) -> None:
        """Remove the files of an earlier run, by name, except those that this one reads."""
        scores = [name.replace(".pth", ".txt") for name in _CHECKPOINTS]
        names = (*_CHECKPOINTS, *scores, REPORT, METRICS, ORIGINAL_RECIPE, FINAL_RECIPE)
        paths = [self.folder / name for name in names]
        spared = {os.path.realpath(source) for source in spare}
        for path in (*paths, *self.folder.glob(f"{BOARD}/events.out.tfevents.*")):
            if os.path.realpath(path) not in spared:
                path.unlink(missing_ok=True)

    def sweep(self) -> None:
        """Remove the half-written checkpoint that a killed run leaves behind."""
        for partial in self.folder.glob(".checkpoint*.partial"):
            partial.unlink()

    def write_text(self, name: str, text: str) -> None:
        with torch_file.saving(self.folder / name) as partial:
            partial.write_bytes(text.encode(errors="backslashreplace"))

    def write_json(self, name: str, data: Mapping[str, Any]) -> None:
        self.write_text(name, json.dumps(data, indent=2) + "\n")

    def write_checkpoint(
        self, names: Sequence[str], contents: Mapping[str, Any], row: Mapping[str, Any] | None
    ) -> None:
        """Write it under each name in turn, with the scores of ``row`` in a text file beside it."""
        first, *others = (self.folder / name for name in names)
        torch_file.write(first, contents)
        for path in others:
            with torch_file.saving(path) as partial:
                shutil.copyfile(first, partial)
        if row is not None:
            scores = {"__loss__": row["val_loss"], "top1acc": row["top1"], "top5acc": row["top5"]}
            lines = {"epoch": row["epoch"] - 1, **scores}
            text = "".join(f"{key}: {value}\n" for key, value in lines.items())
            for name in names:
                self.write_text(name.replace(".pth", ".txt"), text)
