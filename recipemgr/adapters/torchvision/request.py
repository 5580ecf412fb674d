"""From the keywords that were given to checked flags, with those of a resumed run filled in."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from recipemgr.adapters.torchvision.data.images import Splits
from recipemgr.adapters.torchvision.flags import Flags, spelled
from recipemgr.adapters.torchvision.training.outputs import ARGS, BEST, LATEST
from recipemgr.errors import UserError, nearest
from recipemgr.manager import ScheduledModifierManager
from recipemgr.storage.checkpoint import Checkpoint, read_checkpoint

# Flags of one invocation, which a resumed run does not inherit.
_PASSING = (
    "resume",
    "output_dir",
    "overwrite",
    "test_only",
    "quiet",
    "device",
    "workers",
    "world_size",
)
# The recipe is compared as a whole, and the data by its fingerprint.
_MAY_CHANGE = {
    *_PASSING,
    *("recipe", "dataset_path", "distill_teacher", "epochs", "cache_dataset", "sync_bn"),
    *("batch_size", "gradient_accum_steps", "amp", "use_deterministic_algorithms"),
    *("logging_steps", "eval_steps", "save_best_after"),
}


@dataclass(frozen=True)
class Request:
    flags: Flags
    given: frozenset[str]  # the flags that were spelled out this time
    data: Splits | None  # the caller's own
    resumed: Checkpoint | None

    def continues_in(self, folder: Path) -> bool:
        """Whether this resumes the very run that ``folder`` holds."""
        resume = self.flags.resume
        return resume is not None and resume.parent.resolve() == folder.resolve()

    @property
    def args(self) -> dict[str, Any]:
        """The flags as plain data, with paths that hold from any folder."""
        args = _plain(self.flags)
        for name in ("recipe", "distill_teacher"):
            if args[name] and os.path.isfile(args[name]):  # noqa: PTH113 (it may be any text)
                args[name] = str(Path(args[name]).absolute())
        return args


def check_request(keywords: Mapping[str, Any]) -> Request:
    given = {name: value for name, value in keywords.items() if value is not None}
    data = given.pop("dataset") if isinstance(given.get("dataset"), Splits) else None
    if data is not None and "dataset_path" in given:
        raise UserError("give either your own dataset or dataset_path, not both")
    for name in ("recipe", "distill_teacher"):
        if isinstance(given.get(name), (os.PathLike, ScheduledModifierManager)):
            given[name] = str(given[name])
    for name in ("opt", "lr_scheduler", "lr_warmup_method", "interpolation", "auto_augment"):
        if isinstance(given.get(name), str):
            given[name] = given[name].lower()
    if isinstance(given.get("recipe_args"), Mapping):
        given["recipe_args"] = json.dumps(dict(given["recipe_args"]))
    if given.get("resume") is False:
        del given["resume"]
    elif given.get("resume") is True:
        given["resume"] = given.get("output_dir", ".")

    flags = _validated(given)
    _refuse_senseless(flags)
    if flags.resume is None:
        return Request(flags, frozenset(given), data, None)
    return _resuming(flags.resume, flags, given, data)


def _validated(given: Mapping[str, Any]) -> Flags:
    valid = [field.name for field in dataclasses.fields(Flags)]
    for name in given.keys() - valid:
        guess = nearest(name, valid)
        raise UserError(
            f"train has no setting {name!r}" + f" (did you mean {guess!r}?)" * bool(guess)
        )
    for name, value in given.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise UserError(f"{spelled(name)}: must be a finite number, not {value}")
    try:
        return TypeAdapter(Flags).validate_python(given)
    except ValidationError as error:
        raise UserError(
            "\n".join(
                f"{spelled(str(fault['loc'][0]))}: "
                f"{fault['msg'].replace('Input should', 'must')}, not {fault['input']!r:.80}"
                for fault in error.errors()
            )
        ) from None


def _refuse_senseless(flags: Flags) -> None:
    for one, other, advice in (
        ("resume", "checkpoint_path", "a run continues from its own checkpoint"),
        ("pretrained", "checkpoint_path", "each names the weights to start from"),
        ("test_only", "overwrite", "an evaluation replaces no run"),
    ):
        if getattr(flags, one) and getattr(flags, other):
            raise UserError(f"give either {spelled(one)} or {spelled(other)}: {advice}")
    if flags.track_flops:
        raise UserError("--track-flops is not supported: `recipemgr export` measures latency")
    launch = "start the processes with `torchrun --nproc-per-node N -m recipemgr train ...`"
    if flags.dist_url not in (None, "env://"):
        raise UserError(f"--dist-url is not supported: {launch}")
    if flags.world_size not in (None, int(os.environ.get("WORLD_SIZE", 1))):
        raise UserError(f"--world-size is not the number of processes: {launch}")


def _resuming(place: Path, flags: Flags, given: Mapping[str, Any], data: Splits | None) -> Request:
    is_folder = place.is_dir() or place == flags.output_dir
    path = place.expanduser() / LATEST if is_folder else place.expanduser()
    folder = flags.output_dir or path.parent
    in_place = path.parent.resolve() == folder.expanduser().resolve()
    if flags.overwrite and in_place:
        raise UserError(f"give either --resume or --overwrite for the run in {folder}")

    # A run that was killed before its first checkpoint starts again.
    checkpoint, stored = None, {}
    if path.exists() or not (in_place and path.name == LATEST):
        checkpoint = _run_in(path)
        stored = checkpoint.extra["args"]
    elif (path.parent / ARGS).exists():
        stored = json.loads((path.parent / ARGS).read_text(encoding="utf-8"))
    elif not (data or flags.dataset or flags.dataset_path):
        raise UserError(f"--resume: there is no {path}")

    kept = {name: value for name, value in stored.items() if name not in _PASSING}
    before, now = _plain(_validated(kept)), _plain(flags)
    if checkpoint is not None:  # what it stores may have been a default
        before |= {"arch_key": checkpoint.arch_key}
    for name in sorted(given.keys() - _MAY_CHANGE - {"recipe_args"}):
        if stored and before[name] != now[name] and not flags.test_only:
            raise UserError(
                f"{spelled(name)} is {now[name]}, but the run in {path.parent} has {before[name]}: "
                "leave it out to resume, or start a new run with --checkpoint-path"
            )
    flags = _validated({**kept, **given, "resume": path, "output_dir": folder})
    return Request(flags, frozenset(given), data, checkpoint)


def _run_in(path: Path) -> Checkpoint:
    try:
        checkpoint = read_checkpoint(path)
    except UserError as error:
        best = path.with_name(BEST)
        if path.name == LATEST and best.exists():
            raise UserError(f"{error}; to go on from another, give --resume {best}") from error
        raise
    if "run" not in checkpoint.extra:
        raise UserError(f"{path} holds no run to resume: start from it with --checkpoint-path")
    return checkpoint


def _plain(flags: Flags) -> dict[str, Any]:
    return {
        name: str(value.expanduser().absolute()) if isinstance(value, Path) else value
        for name, value in vars(flags).items()
    }
