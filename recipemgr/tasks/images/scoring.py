"""``test_only``: scoring saved or pretrained weights, with no training."""

from __future__ import annotations

from recipemgr.errors import UserError
from recipemgr.model.factories import is_factory
from recipemgr.storage.saved import SavedModel
from recipemgr.tasks.images import models
from recipemgr.tasks.images.classifier import (
    Classifier,
    named_classifier,
    read_model,
    rebuild_classifier,
)
from recipemgr.tasks.images.data.datasets import load_dataset
from recipemgr.tasks.images.data.images import Labelled, Splits
from recipemgr.tasks.images.evaluation import Scores, totals
from recipemgr.tasks.images.flags import TEST, Flags, flags_with
from recipemgr.tasks.images.launch import Ranks
from recipemgr.tasks.images.request import Request
from recipemgr.tasks.images.training.data import validation_loader


def score_weights(request: Request, ranks: Ranks) -> tuple[Classifier, Labelled, Scores]:
    flags, data = request.flags, request.data
    for name in sorted(request.given - flags_with(TEST)):
        ranks.warn(f"`{name}`: no effect with `test_only`")
    folder = flags.dataset_path if "dataset_path" in request.given else None
    if "dataset" in request.given:
        data = load_dataset(flags.dataset, folder)
    classifier = _load(flags, request.resumed, data)
    preprocessing = classifier.preprocessing.overridden(vars(flags))
    model = classifier.model.to(ranks.device)
    images = classifier.images(data or folder)
    loader = validation_loader(images, preprocessing, flags, ranks)
    example = classifier.example_input.new_zeros(1, *preprocessing.shape, device=ranks.device)
    models.check_input(model, example, classifier.arch_key)
    return classifier, images, Scores.of(ranks.total(totals(model, loader)))


def _load(flags: Flags, resumed: SavedModel | None, data: Splits | None) -> Classifier:
    if resumed is not None:
        return rebuild_classifier(resumed, flags.arch_key)
    if flags.checkpoint_path is not None:
        return rebuild_classifier(read_model(flags.checkpoint_path), flags.arch_key, data)
    if not flags.arch_key or not (flags.pretrained or is_factory(flags.arch_key)):
        raise UserError("`test_only` needs `checkpoint_path`, or `arch_key` with `pretrained`")
    return named_classifier(flags.arch_key, flags.pretrained, data)
