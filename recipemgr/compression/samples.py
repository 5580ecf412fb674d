"""The user's samples, in three parts: those that fit weights, that choose and that confirm."""

from __future__ import annotations

import bisect
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.augmentation import is_known_by_heart, variation
from recipemgr.model.calibration import (
    DEFAULT_BATCHES,
    Calibration,
    draw_batches,
    inputs_of,
    slice_batch,
)
from recipemgr.model.calling import batches_from, tensors_in
from recipemgr.model.multiplications import count_multiplications
from recipemgr.model.names import Targets
from recipemgr.model.outputs import Kind, Reference
from recipemgr.model.repeats import fingerprints, without_repeats
from recipemgr.utils.progress import Reporter

# The samples to fit and to hold out: as many as take so many multiplications, within these bounds.
_FITTING, _HELD_OUT = (500e9, 48, 512), (2500e9, 384, 2048)
_HELD_OUT_VECTORS = (300e9, 96, 768)  # an embedding tells far more than a class does
_AN_OUTPUT = 400  # costs at least so many multiplications, as a MobileNet waits for memory
_LEAST_VALIDATION, _MOST_VIEWS = 128, 4
_MOST_TRAINED, _MOST_BYTES = 20_000, 2**31
_CHOOSING = 192  # samples at most, as they only steer
_PIECE = 16  # the most samples in a held-out batch


@dataclass(frozen=True)
class Samples:
    """The parts of a model's data. No held-out sample is a copy of another, held out or not.

    Attributes:
        training: The loader's leading batches, so that a recipe can name them by their number.
        fitting: The first of those, which the methods without training use.
        choosing: Up to a third of the held-out samples. They rank the layers and steer the search.
        confirming: The other held-out samples, which only accept or reject a candidate.
        count: How many distinct samples there are in all.
        is_cut: Whether ``training`` ends within one of the loader's batches.
        spare: Training samples that are not fitted on. They confirm too, until training begins.
        views: How many times over the held-out samples could be run in the time that they may take.
        variations: Of the confirming samples, to judge by in their place, if these are too easy.
    """

    training: Calibration
    fitting: Calibration
    choosing: Calibration
    confirming: Calibration
    count: int
    is_cut: bool
    spare: Calibration
    views: int = 1
    variations: Sequence[Calibration] = ()

    @classmethod
    def draw(
        cls,
        model: nn.Module,
        loader: Iterable[Any],
        validation: Iterable[Any] | None = None,
        trains: bool = False,
        kind: Kind | None = None,
    ) -> Samples:
        """Hold out the samples of ``validation``, and if those are few the loader's last ones."""
        batches = _batches_of(loader, "calibration_dataloader")
        first = draw_batches(model, batches, 1)
        to_fit, to_hold, to_train = _counts(model, first[0], kind)
        to_keep, batches = max(to_fit, to_train * trains), chain(first, batches)
        drawn = draw_batches(model, batches, None, to_keep)
        every = Calibration(model, drawn, reporter=Reporter(quiet=True))
        known, held_out = fingerprints(every), replace(every, batches=[])
        if validation is not None:
            given = _batches_of(validation, "validation_dataloader")
            held_out = replace(every, batches=draw_batches(model, given, None, to_hold))
            held_out = without_repeats(held_out, known)
        to_hold *= sum(held_out.sizes) < min(to_hold, _LEAST_VALIDATION)
        if (missing := to_keep + to_hold - len(known)) > 0 and (more := [*islice(batches, 1)]):
            more = draw_batches(model, chain(more, batches), None, missing)
            known += fingerprints(replace(every, batches=more))
            every = replace(every, batches=[*drawn, *more])

        stop = len(known)
        if to_hold and (total := len(set(known))) > 1:
            # Few samples are split evenly. Of many, fitting needs only some, and training all.
            kept = max(total - to_hold, total * 2 // 3 if trains else min(total // 2, to_fit))
            stop = _boundary(every, known, kept)
            last = every.samples(stop, len(known)).batches
            held_out = replace(every, batches=[*held_out.batches, *last])
            held_out = without_repeats(held_out, known[:stop])
        training, is_cut = every.samples(0, stop), stop not in accumulate(every.sizes)
        fitting = training.batches[: min(_leading(training, to_fit), DEFAULT_BATCHES)]
        choosing, confirming = _divided(held_out if held_out.batches else every)
        count = len(set(known[:stop])) + sum(held_out.sizes)
        views = min(max(round(to_hold / sum(confirming.sizes)), 1), _MOST_VIEWS)
        fitted = replace(every, batches=fitting)
        start, room = sum(fitted.sizes), max(to_hold - sum(held_out.sizes), 0) * trains
        spare = without_repeats(training.samples(start, start + room), known[:start])
        return cls(training, fitted, choosing, confirming, count, is_cut, _shuffled(spare), views)

    @property
    def held_out(self) -> Calibration:
        return replace(self.choosing, batches=[*self.choosing.batches, *self.confirming.batches])

    def like_new(self, reference: Reference) -> Samples:
        """Vary the held-out texts or images, if a classifier knows them by heart."""
        if not is_known_by_heart(reference):
            return self
        generator = torch.Generator().manual_seed(0)
        choosing = variation(self.choosing, generator)
        variations = [variation(self.confirming, generator) for _ in range(self.views)]
        spare = variation(self.spare, generator)
        return replace(self, choosing=choosing, variations=variations, spare=spare)

    def first_input(self) -> Any:
        """Return the first sample, as a batch of one."""
        model = self.fitting.model
        return inputs_of(model, slice_batch(model, self.fitting.batches[0], slice(1)))


def _batches_of(loader: Iterable[Any], name: str) -> Iterable[Any]:
    if isinstance(loader, (Tensor, dict, str)) or hasattr(loader, "keys"):
        kind = type(loader).__name__
        raise UserError(f"{name} must give batches, but is a {kind}: for one batch, pass [batch]")
    return batches_from(lambda: loader, name, endless=False)


def _counts(model: nn.Module, batch: Any, kind: Kind | None) -> tuple[int, int, int]:
    """Decide how many samples to fit, to hold out and to train on, from the cost of one."""
    sample = inputs_of(model, slice_batch(model, batch, slice(1)))
    weights = Targets(model).prunable
    counts = count_multiplications(model, sample, weights)
    work = sum(max(n, _AN_OUTPUT * n // weights[name][0].numel()) for name, n in counts.items())
    bounds = _FITTING, _HELD_OUT_VECTORS if kind == "embeddings" else _HELD_OUT
    to_fit, to_hold = (min(max(int(w / (work or 1)), low), high) for w, low, high in bounds)
    fit_in_memory = _MOST_BYTES // max(sum(tensor.nbytes for tensor in tensors_in(sample)), 1)
    return to_fit, to_hold, min(_MOST_TRAINED, fit_in_memory)


def _leading(calibration: Calibration, samples: int) -> int:
    """Count the leading batches that hold at most so many samples, and at least one batch."""
    return max(bisect.bisect(list(accumulate(calibration.sizes)), samples), 1)


def _boundary(every: Calibration, known: Sequence[str], kept: int) -> int:
    """Find where ``kept`` distinct samples end: with a batch, unless too few would be left."""
    distinct = list(dict.fromkeys(known))
    exact = known.index(distinct[kept])
    whole = sum(every.sizes[: _leading(every, exact)])
    left = len(distinct) - len(set(known[:whole]))
    return whole if 2 * left >= len(distinct) - kept else exact


def _shuffled(data: Calibration) -> Calibration:
    """Shuffle small pieces, as data is often sorted."""
    pieces = list(data.in_batches_of(min(max(sum(data.sizes) // 12, 1), _PIECE)).batches)
    random.Random(0).shuffle(pieces)
    return replace(data, batches=pieces)


def _divided(held_out: Calibration) -> Sequence[Calibration]:
    """Give a third of the samples to the choice."""
    pieces = _shuffled(held_out).batches
    third = min(max(len(pieces) // 3, 1), _leading(replace(held_out, batches=pieces), _CHOOSING))
    return [replace(held_out, batches=part or pieces) for part in (pieces[:third], pieces[third:])]
