"""Image classification with torchvision: training, sparse transfer and evaluation."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from recipemgr.errors import require

if TYPE_CHECKING:
    from recipemgr.adapters.torchvision.classifier import Classifier, load_classifier
    from recipemgr.adapters.torchvision.data.datasets import load_dataset
    from recipemgr.adapters.torchvision.data.images import Images, Splits
    from recipemgr.adapters.torchvision.evaluation import Scores, evaluate
    from recipemgr.adapters.torchvision.models import build_model
    from recipemgr.adapters.torchvision.training.train import Result, train

__all__ = [
    "Classifier",
    "Images",
    "Result",
    "Scores",
    "Splits",
    "build_model",
    "evaluate",
    "load_classifier",
    "load_dataset",
    "train",
]

# Imported on first use, so that the command line can read the flags without torch.
_HOMES = {
    "Classifier": "classifier",
    "Images": "data.images",
    "Result": "training.train",
    "Scores": "evaluation",
    "Splits": "data.images",
    "build_model": "models",
    "evaluate": "evaluation",
    "load_classifier": "classifier",
    "load_dataset": "data.datasets",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("torchvision", "vision")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
