"""What a run leaves in its output folder. Every rank calls these, and the first writes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from recipemgr import quantization
from recipemgr.adapters.torchvision.training.outputs import (
    ARGS,
    BEST,
    FINAL_RECIPE,
    LATEST,
    ORIGINAL_RECIPE,
    Outputs,
)
from recipemgr.adapters.torchvision.training.session import Session
from recipemgr.errors import UserError
from recipemgr.storage import checkpoint


def begin(run: Session, outputs: Outputs) -> None:
    flags, resumed = run.flags, run.request.resumed
    outputs.folder.mkdir(parents=True, exist_ok=True)
    outputs.sweep()
    if resumed is None or not run.request.continues_in(outputs.folder):
        sources = (flags.checkpoint_path, flags.distill_teacher, flags.recipe, flags.resume)
        outputs.clear(spare=[str(source) for source in sources if source])
    outputs.write_json(ARGS, run.request.args)
    if run.schedule.original is not None:
        outputs.write_text(ORIGINAL_RECIPE, run.schedule.original)
        outputs.write_text(FINAL_RECIPE, run.schedule.printed)


def phase(run: Session) -> str | None:
    """The phase in which the last step ran, or at the end the one that was reached."""
    epoch = run.step / run.feed.steps_per_epoch
    name = run.manager.phase(epoch - 1e-6)
    if name is None and run.progress.finalized:
        name = run.manager.phase(math.inf)
    quantized = quantization.is_quantized(run.model)  # perhaps by an earlier recipe
    if name is None or quantized == ("quantized" in name):
        return name
    return ("pruned" if "pruned" in name else "dense") + "_quantized" * quantized


def save(run: Session, outputs: Outputs | None, row: Mapping[str, Any] | None = None) -> None:
    """Save the run as it stands: after an epoch with its scores in ``row``, or in mid-epoch."""
    if not all(param.isfinite().all() for param in run.model.parameters()):
        raise UserError(
            f"the weights are no longer finite at step {run.step}, and were not saved: "
            "lower the learning rate, or give --clip-grad-norm"
        )
    best = _as_best(run, row) if row else []
    random = run.ranks.gather(run.ranks.random_state())
    if outputs is None:
        return
    contents = checkpoint.contents(run.model, run.manager, run.optimizer) | _about(run, row)
    if run.average is not None:
        with run.average.applied(run.model):
            averaged = {key: value.clone() for key, value in run.model.state_dict().items()}
        contents["model_ema"] = averaged
    contents["run"] = {
        "schedule": vars(run.schedule),
        "structure": run.structure,
        "progress": vars(run.progress),
        "random": random,
        "average": run.average and vars(run.average),
    }
    if run.average is not None and row:
        alone = {
            "state_dict": averaged,
            "top1": row["ema_top1"],
            "optimizer": None,
            "manager": None,
        }
        ema = {key: value for key, value in contents.items() if key not in ("run", "model_ema")}
        outputs.write_checkpoint(["checkpoint-ema.pth"], ema | alone, None)
    # The latest comes last: a kill before that repeats the epoch, and so all of these.
    outputs.write_checkpoint([*best, LATEST], contents, row)


def _as_best(run: Session, row: Mapping[str, Any]) -> list[str]:
    """checkpoint-best.pth is always of the present phase. Between phases it is the latest."""
    name, best = row["phase"], run.progress.best
    if row["epoch"] < run.flags.save_best_after:
        return []
    if name is None:
        return [BEST]
    if row["top1"] <= best.get(name, -1):
        return []
    best[name] = row["top1"]
    return [f"checkpoint-best-{name}.pth", BEST]


def _about(run: Session, row: Mapping[str, Any] | None) -> dict[str, Any]:
    progress = run.progress
    about = {
        "recipe": run.schedule.history,
        "clock": {"epoch": run.schedule.earlier_epochs + run.step / run.feed.steps_per_epoch},
        "phase": phase(run),
        "arch_key": run.arch_key,
        "class_names": run.feed.class_names,
        "preprocessing": dataclasses.asdict(run.feed.preprocessing),
        "args": run.request.args,
        "data_fingerprint": run.feed.fingerprint,
        "epoch": -1 if progress.finalized else run.schedule.earlier_epochs + progress.epoch - 1,
        "top1": row and row["top1"],
    }
    return about if run.scaler is None else about | {"scaler": run.scaler.state_dict()}
