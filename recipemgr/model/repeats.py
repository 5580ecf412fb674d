"""Finding the samples that occur twice, since a copy of one that was fitted on tests nothing."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from recipemgr.model.augmentation import is_text
from recipemgr.model.calibration import Calibration, inputs_of, slice_batch
from recipemgr.model.calling import leaves_in, tensors_in


def fingerprints(data: Calibration) -> list[str]:
    """Hash the inputs of each sample. A text is the same however far it is padded."""
    found = []
    for batch, size in zip(data.batches, data.sizes, strict=True):
        for place in range(size):
            sample = inputs_of(data.model, slice_batch(data.model, batch, slice(place, place + 1)))
            tensors = list(tensors_in(sample))
            if is_text(sample):
                tensors = [tensor[sample["attention_mask"].bool()] for tensor in tensors]
            found.append(digest(tensors))
    return found


def without_repeats(data: Calibration, known: Iterable[str]) -> Calibration:
    """Keep the first copy of each sample, unless its fingerprint is among the ``known`` ones."""
    seen, is_new = set(known), []
    for fingerprint in fingerprints(data):
        is_new.append(fingerprint not in seen)
        seen.add(fingerprint)
    batches, marks = list[Any](), iter(is_new)
    for batch, size in zip(data.batches, data.sizes, strict=True):
        start = 0
        for stays, run in itertools.groupby(itertools.islice(marks, size)):
            stop = start + len(list(run))
            if stays:
                batches += replace(data, batches=[batch]).samples(start, stop).batches
            start = stop
    return replace(data, batches=batches)


def digest(value: Any) -> str:
    """Hash nested containers, with the contents of their tensors."""
    hasher = hashlib.sha256()
    for place, leaf in leaves_in(value):
        if isinstance(leaf, Tensor):
            contents = leaf.detach().cpu().flatten().contiguous().view(torch.uint8)
            hasher.update(contents.numpy().data)
            leaf = (leaf.dtype, leaf.shape)
        hasher.update(repr((place, leaf)).encode())
    return hasher.hexdigest()[:32]
