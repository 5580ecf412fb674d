"""Finds the images of a run, and keeps every copy of a training image out of validation."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from recipemgr.errors import UserError
from recipemgr.storage.saved import SavedModel
from recipemgr.tasks.images.data import folders
from recipemgr.tasks.images.data.datasets import load_dataset
from recipemgr.tasks.images.data.folders import Files
from recipemgr.tasks.images.data.images import Splits, fingerprint
from recipemgr.tasks.images.launch import Ranks
from recipemgr.tasks.images.request import Request
from recipemgr.tasks.images.training import survey


class RunImages(NamedTuple):
    """The images of a run, and what its checkpoints keep to know them again.

    Attributes:
        request: With a ``val_fraction``, if the folder for validation holds only copies.
        fingerprint: Of the splits before any copy was left out.
        seen: The digests of the files that the model will have trained on, and of their copies.
        seen_before: The part of those that the starting weights were trained on.
    """

    request: Request
    splits: Splits
    fingerprint: str
    seen: Tensor | None
    seen_before: Tensor | None
    white_level: int | None = None


def find_images(request: Request, source: SavedModel | None, ranks: Ranks) -> RunImages:
    """Load and check the data. The ranks share the work, so all must call."""
    if request.resumed is not None:
        return _find_again(request, request.resumed)
    before = source.extra.get("seen_images") if source else None
    splits = _load(request, before)
    paths = [path for part in (splits.train, splits.val) for path in getattr(part, "paths", ())]
    if not isinstance(splits.train, Files) or not isinstance(splits.val, Files):
        return RunImages(request, splits, _fingerprint(splits), before, before)
    images = survey.survey_images(paths, ranks)

    def seen_with(splits: Splits) -> Tensor:
        own = survey.seen_in_training(images, getattr(splits.train, "paths", ()))
        return own if before is None else torch.cat([own, before]).unique()

    if not splits.train.is_part and torch.isin(splits.val.digests(), seen_with(splits)).all():
        ranks.warn(
            f"{splits.val.root} holds only copies of training images, so validation takes a part "
            "of those, which is not trained on"
        )
        request = request.with_flags({"val_fraction": folders.VAL_FRACTION})
        splits = _load(request, before)
    seen, level = seen_with(splits), survey.white_level(images)
    return RunImages(request, _without(splits, seen), _fingerprint(splits), seen, before, level)


def _find_again(request: Request, resumed: SavedModel) -> RunImages:
    run, seen = resumed.extra["run"], resumed.extra.get("seen_images")
    before = run.get("seen_before")
    # Version 1 could split the copies of an image, and its runs go on with that split.
    for by_contents in (True, False):
        splits = _load(request, before, by_contents)
        found = _fingerprint(splits)
        if found == resumed.extra["data_fingerprint"] and folders.all_seen(splits.train, seen):
            return RunImages(request, _without(splits, seen), found, seen, before)
    raise UserError(
        f"the images or their classes have changed since {resumed.path} was saved: "
        "start a new run from it with `checkpoint_path`"
    )


def _load(request: Request, seen: Tensor | None, by_contents: bool = True) -> Splits:
    flags, data = request.flags, request.data
    if data is None and flags.dataset is None and flags.dataset_path is not None:
        root, out = (
            flags.dataset_path.expanduser(),
            flags.output_dir and flags.output_dir.expanduser(),
        )
        return folders.read_folders(root, flags.seed, flags.val_fraction, seen, out, by_contents)
    data = data or load_dataset(flags.dataset, flags.dataset_path)
    fraction = flags.val_fraction
    return data.holding_out(fraction, flags.seed, by_contents) if fraction else data


def _fingerprint(splits: Splits) -> str:
    return fingerprint([str(name) for name in splits.class_names], splits.train, splits.val)


def _without(splits: Splits, seen: Tensor | None) -> Splits:
    if not isinstance(splits.val, Files):
        return splits
    return replace(splits, val=folders.unseen(splits.val, seen))
