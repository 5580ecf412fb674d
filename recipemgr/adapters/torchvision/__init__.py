"""Image classification with torchvision: training, transfer, compression and prediction."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from recipemgr.errors import require

if TYPE_CHECKING:
    from recipemgr.tasks.images.classifier import Classifier, load_classifier
    from recipemgr.tasks.images.compressing import compress_classifier
    from recipemgr.tasks.images.data.datasets import load_dataset
    from recipemgr.tasks.images.data.images import Images, Splits
    from recipemgr.tasks.images.evaluation import Scores, evaluate
    from recipemgr.tasks.images.models import build_model
    from recipemgr.tasks.images.prediction import Prediction, predict
    from recipemgr.tasks.images.training.train import Result, train

__all__ = [
    "Classifier",
    "Images",
    "Prediction",
    "Result",
    "Scores",
    "Splits",
    "build_model",
    "compress_classifier",
    "evaluate",
    "load_classifier",
    "load_dataset",
    "predict",
    "train",
]

_MODULES = (
    "models",
    "evaluation",
    "data.images",
    "data.datasets",
    "classifier",
    "prediction",
    "training.train",
    "compressing",
)


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line can read the flags without torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("torchvision", "vision")
    modules = (importlib.import_module(f"recipemgr.tasks.images.{module}") for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
