"""``test_only``: scoring saved or pretrained weights, with no training."""

from __future__ import annotations

import torch

from recipemgr.errors import UserError
from recipemgr.tasks.images.classifier import (
    Classifier,
)
from recipemgr.tasks.images.data.batches import BatchBuilder, sample_batches
from recipemgr.tasks.images.data.datasets import load_dataset
from recipemgr.tasks.images.data.images import Labelled
from recipemgr.tasks.images.evaluation import Scores, totals
from recipemgr.tasks.images.flags import TEST, flags_with
from recipemgr.tasks.images.launch import Ranks
from recipemgr.tasks.images.loading import may_be_trained, open_classifier
from recipemgr.tasks.images.normalization import check_guess, is_guessed
from recipemgr.tasks.images.request import Request
from recipemgr.tasks.images.training.data import validation_loader


def score_weights(request: Request, ranks: Ranks) -> tuple[Classifier, Labelled, Scores]:
    flags, data = request.flags, request.data
    for name in sorted(request.given - flags_with(TEST)):
        ranks.warn(f"`{name}`: no effect with `test_only`")
    folder = flags.dataset_path if "dataset_path" in request.given else None
    if "dataset" in request.given:
        data = load_dataset(flags.dataset, folder)
    weights = request.resumed or flags.checkpoint_path
    if not may_be_trained(weights, flags.arch_key, flags.pretrained) or not (
        weights or flags.arch_key
    ):
        raise UserError("`test_only` needs `checkpoint_path`, or `arch_key` with `pretrained`")
    pretrained = flags.pretrained and weights is None  # a resumed run may have started from those
    classifier = open_classifier(weights, flags.arch_key, pretrained, data, vars(flags))
    images = classifier.images(data or folder)
    if weights and not (flags.rgb_mean or flags.rgb_std) and is_guessed(classifier, False, {}):
        builder = BatchBuilder(images, classifier.preprocessing)
        check_guess(classifier, *next(iter(sample_batches(builder, torch.device("cpu"), 0, 64, 1))))
    loader = validation_loader(images, classifier.preprocessing, flags, ranks)
    model = classifier.model.to(ranks.device)
    return classifier, images, Scores.of(ranks.total(totals(model, loader)))
