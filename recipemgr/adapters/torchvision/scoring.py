"""``--test-only``: scoring saved or pretrained weights, with no training."""

from __future__ import annotations

from pathlib import Path

from recipemgr.adapters.torchvision import models
from recipemgr.adapters.torchvision.classifier import Classifier, read_model, rebuild_classifier
from recipemgr.adapters.torchvision.data.datasets import load_dataset
from recipemgr.adapters.torchvision.data.images import Splits
from recipemgr.adapters.torchvision.evaluation import Scores, totals
from recipemgr.adapters.torchvision.flags import Flags, spelled
from recipemgr.adapters.torchvision.preprocessing import default_preprocessing
from recipemgr.adapters.torchvision.request import Request
from recipemgr.adapters.torchvision.training.data import validation
from recipemgr.adapters.torchvision.training.launch import Ranks
from recipemgr.errors import UserError, warn
from recipemgr.storage.checkpoint import Checkpoint

_APPLICABLE = {
    *("test_only", "checkpoint_path", "resume", "pretrained", "arch_key", "output_dir", "quiet"),
    *("dataset", "dataset_path", "batch_size", "workers", "device", "cache_dataset"),
    *("val_resize_size", "val_crop_size", "interpolation", "rgb_mean", "rgb_std"),
    "use_deterministic_algorithms",
}


def scored(request: Request, ranks: Ranks) -> tuple[Classifier, Scores]:
    flags, data = request.flags, request.data
    if (idle := sorted(request.given - _APPLICABLE)) and ranks.leads:
        warn(f"{', '.join(map(spelled, idle))}: no effect with --test-only")
    folder = flags.dataset_path if "dataset_path" in request.given else None
    if "dataset" in request.given:
        data = load_dataset(flags.dataset, folder)
    found = _classifier(flags, request.resumed, data)
    preprocessing = found.preprocessing.overridden(vars(flags))
    model = found.model.to(ranks.device)
    loader = validation(found.images(data or folder), preprocessing, flags, ranks)
    example = found.example_input.new_zeros(1, *preprocessing.shape, device=ranks.device)
    models.check_input(model, example, found.arch_key)
    return found, Scores.of(ranks.total(totals(model, loader)))


def _classifier(flags: Flags, resumed: Checkpoint | None, data: Splits | None) -> Classifier:
    if resumed is not None:
        return rebuild_classifier(resumed, flags.arch_key)
    if flags.checkpoint_path is not None:
        return rebuild_classifier(read_model(flags.checkpoint_path), flags.arch_key, data)
    if not (flags.pretrained and flags.arch_key):
        raise UserError("--test-only needs --checkpoint-path, or --arch-key with --pretrained")
    arch_key = models.known(flags.arch_key)
    model = models.build_model(arch_key, pretrained=True).eval()
    preprocessing = default_preprocessing(arch_key, data, pretrained=True)
    return Classifier(model, arch_key, None, preprocessing, Checkpoint(Path(), {}))
