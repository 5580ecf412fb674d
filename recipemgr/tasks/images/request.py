"""From the keywords that were given to checked flags, with those of a resumed run filled in."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from recipemgr.errors import UserError, nearest
from recipemgr.model.factories import check_factory, refuse_stored_factory
from recipemgr.recipe.manager import ScheduledModifierManager
from recipemgr.storage.reading import read
from recipemgr.storage.saved import SavedModel
from recipemgr.tasks.images.data.images import Splits
from recipemgr.tasks.images.flags import FREE, ONCE, RULES, Flags, choices, flags_with
from recipemgr.tasks.images.run_files import (
    ARGS,
    BEST,
    LATEST,
    RUN_VERSION,
    UNKNOWN_PATH,
    holds_run,
    read_args,
    stored_args,
    without_paths,
)
from recipemgr.utils.version import check_version


@dataclass(frozen=True)
class Request:
    """What a call of ``train`` asks for."""

    flags: Flags
    given: frozenset[str]  # the flags that were given in this call
    data: Splits | None  # a dataset that was given as an object
    resumed: SavedModel | None
    has_stored_flags: bool = False  # a run that left no checkpoint has still left those

    def with_flags(self, changes: Mapping[str, Any]) -> Request:
        """Return the request with other values for some flags, which do not count as given."""
        return replace(self, flags=_validate({**vars(self.flags), **changes}))

    def continues_in(self, folder: Path) -> bool:
        """Whether this resumes the very run that ``folder`` holds."""
        resume = self.flags.resume
        return resume is not None and resume.parent.resolve() == folder.resolve()

    @property
    def args(self) -> dict[str, Any]:
        """The flags as plain data, with paths that hold from any folder."""
        args = _as_data(self.flags)
        for name, exists in (("recipe", os.path.isfile), ("distill_teacher", os.path.exists)):
            if args[name] not in (None, "self", "disable") and exists(args[name]):
                args[name] = str(Path(args[name]).absolute())
        return args


def check_request(keywords: Mapping[str, Any]) -> Request:
    """Check the keywords of ``train``. One that is None counts as not given."""
    given = {name: value for name, value in keywords.items() if value is not None}
    data = given.pop("dataset") if isinstance(given.get("dataset"), Splits) else None
    if data is not None and "dataset_path" in given:
        raise UserError("give either your own `dataset` or `dataset_path`, not both")
    for name in ("recipe", "distill_teacher"):
        if isinstance(given.get(name), (os.PathLike, ScheduledModifierManager)):
            given[name] = str(given[name])
    if isinstance(given.get("recipe_args"), Mapping):
        given["recipe_args"] = json.dumps(dict(given["recipe_args"]))
    if "model" in given:  # from here on, a factory is one more name of an architecture
        if "arch_key" in given:
            raise UserError("give either `arch_key` or `model`, not both")
        given["arch_key"] = check_factory(given.pop("model"))
    if given.get("resume") is False:
        del given["resume"]
    elif given.get("resume") is True:
        given["resume"] = given.get("output_dir", ".")

    flags = _validate(given)
    _check_combination(flags)
    if flags.resume is None:
        return Request(flags, frozenset(given), data, None)
    return _resume(flags.resume, flags, given, data)


def _validate(given: Mapping[str, Any]) -> Flags:
    values = dict(given)
    for name, value in given.items():
        if name not in RULES:
            raise UserError(f"train has no setting {name!r}", suggestion=nearest(name, RULES))
        if isinstance(value, float) and not math.isfinite(value):
            raise UserError(f"must be a finite number, not {value}", setting=name)
        if isinstance(value, str) and choices(name):
            values[name] = value.lower()
    try:
        return TypeAdapter(Flags).validate_python(values)
    except ValidationError as error:
        (name, problem), *others = (
            (
                str(e["loc"][0]),
                f"{e['msg'].replace('Input should', 'must')}, not {e['input']!r:.80}",
            )
            for e in error.errors()
        )
        more = "".join(f"\n`{other}`: {text}" for other, text in others)
        raise UserError(problem + more, setting=name) from None


def _check_combination(flags: Flags) -> None:
    for name, rules in RULES.items():
        if "excludes" in rules and getattr(flags, name) and getattr(flags, rules["excludes"]):
            raise UserError(f"give either `{name}` or `{rules['excludes']}`, not both")
    if flags.track_flops:
        raise UserError("`track_flops` is not supported: `recipemgr export` measures latency")
    launch = "start the processes with `torchrun --nproc-per-node N -m recipemgr train ...`"
    if flags.dist_url not in (None, "env://"):
        raise UserError(f"`dist_url` is not supported: {launch}")
    if flags.world_size not in (None, int(os.environ.get("WORLD_SIZE", 1))):
        raise UserError(f"`world_size` is not the number of processes: {launch}")


def _resume(place: Path, flags: Flags, given: Mapping[str, Any], data: Splits | None) -> Request:
    """The flags of the run that is resumed, with the changes that are allowed."""
    is_folder = place.expanduser().is_dir() or place == flags.output_dir
    path = place.expanduser() / LATEST if is_folder else place.expanduser()
    folder = flags.output_dir or path.parent
    in_place = path.parent.resolve() == folder.expanduser().resolve()
    if flags.overwrite and in_place:
        raise UserError(f"give either `resume` or `overwrite` for the run in {folder}")

    # A run that was killed before its first checkpoint starts again.
    checkpoint, stored = None, {}
    if path.exists() or not (in_place and path.name == LATEST):
        checkpoint = _read_run(path)
        stored = stored_args(checkpoint)
        if in_place and path.name != LATEST:
            _check_same_run(path, stored)
    elif holds_run(path.parent):
        stored = read_args(path.parent)
    elif not (data or flags.dataset or flags.dataset_path):
        raise UserError(f"there is no {path}", setting="resume")

    kept = {name: stored[name] for name in (stored.keys() & RULES.keys()) - flags_with(ONCE)}
    before, now = _as_data(_validate(kept)), _as_data(flags)
    if checkpoint is not None:  # what it stores may have been a default
        before |= {"arch_key": checkpoint.arch_key}
    for name, flag in (("arch_key", "model"), ("teacher_arch_key", "teacher_arch_key")):
        if name not in given:
            for named in (before[name], kept.get(name)):
                refuse_stored_factory(named, path, flag)
    for name in sorted(given.keys() - flags_with(FREE, ONCE)):
        was, wanted = (without_paths(args)[name] for args in (before, now))
        if stored and was != wanted and not flags.test_only:
            raise UserError(
                f"`{name}` is {now[name]}, but the run in {path.parent} has {before[name]}: "
                "leave it out to resume, or start a new run with `checkpoint_path`"
            )
    needed = ["dataset_path"] * (not data) + ["distill_teacher"] * (not flags.test_only)
    for name in kept.keys() - given.keys():
        if kept[name] == UNKNOWN_PATH and name in needed:
            raise UserError(
                f"needed, as {path} holds no paths, and its run's {ARGS} is not beside it",
                setting=name,
            )
    flags = _validate({**kept, **given, "resume": path, "output_dir": folder})
    return Request(flags, frozenset(given), data, checkpoint, bool(stored))


def _check_same_run(path: Path, stored: Mapping[str, Any]) -> None:
    """Refuse a checkpoint that merely lies in the folder of a run, whose files it would replace."""
    own = without_paths(read_args(path.parent)) if holds_run(path.parent) else {}
    stored = without_paths(stored)
    fixed = (stored.keys() & own.keys()) - flags_with(FREE, ONCE) - {"arch_key"}
    if any(json.dumps(stored[name]) != json.dumps(own[name]) for name in fixed):
        raise UserError(f"{path} is not of the run in that folder: give another `output_dir`")


def _read_run(path: Path) -> SavedModel:
    try:
        checkpoint = read(path, "checkpoint")
    except UserError as error:
        best = path.with_name(BEST)
        if path.name == LATEST and best.exists():
            raise UserError(f"{error}; to go on from another, give `resume={best}`") from error
        raise
    if "run" not in checkpoint.extra:
        raise UserError(f"{path} holds no run to resume: start from it with `checkpoint_path`")
    version = checkpoint.extra["run"].get("format_version", 1)
    check_version(f"the run in {path}", version, RUN_VERSION)
    return checkpoint


def _as_data(flags: Flags) -> dict[str, Any]:
    return {
        name: str(value.expanduser().absolute()) if isinstance(value, Path) else value
        for name, value in vars(flags).items()
    }
