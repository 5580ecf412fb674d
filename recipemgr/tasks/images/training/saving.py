"""What a run leaves in its output folder. Every rank calls these, and the first writes."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from recipemgr import quantization
from recipemgr.errors import UserError
from recipemgr.storage import checkpoint
from recipemgr.tasks.images.outputs import Outputs
from recipemgr.tasks.images.run_files import (
    ARGS,
    BEST,
    FINAL_RECIPE,
    LATEST,
    ORIGINAL_RECIPE,
    REPORT,
    RUN_VERSION,
    portable_name,
    without_paths,
)
from recipemgr.tasks.images.training.ema import trained_tensors
from recipemgr.tasks.images.training.trainer import Trainer


def prepare_folder(trainer: Trainer, outputs: Outputs) -> None:
    flags, resumed = trainer.flags, trainer.request.resumed
    if resumed is None or not trainer.request.continues_in(outputs.folder):
        sources = (flags.checkpoint_path, flags.distill_teacher, flags.recipe, flags.resume)
        paths = (os.path.expanduser(source) for source in sources if source)  # noqa: PTH111
        files = [Path(path) for path in paths if os.path.exists(path)]  # noqa: PTH110 (a recipe may be any text)
        outputs.begin(files, flags.overwrite)
    else:
        outputs.sweep()
        if not trainer.progress.finalized:  # a report says that the run has finished
            (outputs.folder / REPORT).unlink(missing_ok=True)
    if resumed is not None and trainer.progress.finalized:  # no epoch is left to write one
        outputs.adopt(resumed.path)
    known_by = {"data_fingerprint": trainer.images.fingerprint}  # to the run's checkpoints
    outputs.write_json(ARGS, _args(trainer, outputs) | known_by)
    if trainer.schedule.original is not None:
        outputs.write_text(ORIGINAL_RECIPE, trainer.schedule.original)
        outputs.write_text(FINAL_RECIPE, trainer.schedule.final)


def _args(trainer: Trainer, outputs: Outputs) -> dict[str, Any]:
    """The flags. A resumed run reads its teacher again, which may have been in this folder."""
    args = trainer.request.args
    teacher = args["distill_teacher"]
    return args | {"distill_teacher": teacher and outputs.lasting_path(teacher)}


def check_finite(trainer: Trainer, losses: Iterable[float] = (), weights: bool = False) -> None:
    """Stop a run that has diverged, before it replaces a good checkpoint."""
    tensors = trained_tensors(trainer.model).values() if weights else ()
    finite = all(tensor.isfinite().all() for tensor in tensors)
    if not (all(map(math.isfinite, losses)) and all(trainer.ranks.gather(finite))):
        raise UserError(
            f"the run has diverged: its {'loss is' if finite else 'weights are'} no longer finite "
            f"at step {trainer.step}. Nothing was saved since the last good checkpoint, if any: "
            "lower the learning rate, or give `clip_grad_norm`"
        )


def phase(trainer: Trainer) -> str | None:
    """The phase in which the last step ran, or at the end the one that was reached."""
    name = trainer.manager.phase(trainer.epoch - 1e-6)
    if name is None and trainer.progress.finalized:
        name = trainer.manager.phase(math.inf)
    quantized = quantization.is_quantized(trainer.model)  # perhaps by an earlier recipe
    if name is None or quantized == ("quantized" in name):
        return name
    return ("pruned" if "pruned" in name else "dense") + "_quantized" * quantized


def save(trainer: Trainer, outputs: Outputs | None, row: Mapping[str, Any] | None = None) -> None:
    """Save the run as it stands: after an epoch with its scores in ``row``, or in mid-epoch."""
    best = _best_names(trainer, row) if row else []
    random = trainer.ranks.gather(trainer.ranks.random_state())
    if outputs is None:
        return
    contents = checkpoint.contents(trainer.model, trainer.manager, trainer.optimizer)
    contents |= {**_metadata(trainer, row), "args": without_paths(trainer.request.args)}
    if trainer.scaler is not None:
        contents["scaler"] = trainer.scaler.state_dict()
    if trainer.average is not None:
        with trainer.average.applied(trainer.model):
            averaged = {key: value.clone() for key, value in trainer.model.state_dict().items()}
        contents["model_ema"] = averaged
    contents["run"] = {
        "format_version": RUN_VERSION,
        "schedule": vars(trainer.schedule),
        "structure": trainer.structure,
        "progress": vars(trainer.progress),
        "random": random,
        "seen_before": trainer.images.seen_before,
        "average": trainer.average and vars(trainer.average),
    }
    if trainer.average is not None and row:
        ema = {key: value for key, value in contents.items() if key not in ("run", "model_ema")}
        ema |= {"state_dict": averaged, "top1": row["ema_top1"], "optimizer": None, "manager": None}
        outputs.write_checkpoint(["checkpoint-ema.pth"], ema, None)
    # The latest comes last: a kill before that repeats the epoch, and so all of these.
    outputs.write_checkpoint([*best, LATEST], contents, row)


def _best_names(trainer: Trainer, row: Mapping[str, Any]) -> list[str]:
    """Name the best checkpoints that this epoch replaces.

    An epoch is compared only with those of its own phase that are compressed as far. Choosing by
    the test set would make its score too good, so there the latest counts as the best.
    """
    name, progress = row["phase"], trainer.progress
    assert trainer.manager.run is not None
    if not progress.is_compressed and (
        progress.finalized or trainer.manager.run.is_fully_compressed
    ):
        progress.is_compressed = True
        progress.best.pop(name, None)
    if row["epoch"] < trainer.flags.save_best_after:
        return []
    if name is None:
        return [BEST]
    if row["top1"] <= progress.best.get(name, -1) and not trainer.splits.val_is_test:
        return []
    progress.best[name] = row["top1"]
    return [f"checkpoint-best-{name}.pth", BEST]


def _metadata(trainer: Trainer, row: Mapping[str, Any] | None) -> dict[str, Any]:
    progress, earlier = trainer.progress, trainer.schedule.earlier_epochs
    return {
        "recipe": trainer.schedule.history,
        "clock": {"epoch": earlier + trainer.epoch},
        "phase": phase(trainer),
        "arch_key": portable_name(trainer.arch_key),
        "class_names": trainer.data.class_names,
        "preprocessing": dataclasses.asdict(trainer.data.preprocessing),
        "data_fingerprint": trainer.images.fingerprint,
        "seen_images": trainer.images.seen,
        "epoch": -1 if progress.finalized else earlier + progress.epoch - 1,
        "top1": row and row["top1"],
    }
