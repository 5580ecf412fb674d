"""Image classification with torchvision: training, transfer, compression and prediction."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from recipemgr.errors import require

if TYPE_CHECKING:
    from recipemgr.adapters.torchvision.classifier import Classifier, load_classifier
    from recipemgr.adapters.torchvision.compressing import compress_classifier
    from recipemgr.adapters.torchvision.data.datasets import load_dataset
    from recipemgr.adapters.torchvision.data.images import Images, Splits
    from recipemgr.adapters.torchvision.evaluation import Scores, evaluate
    from recipemgr.adapters.torchvision.models import build_model
    from recipemgr.adapters.torchvision.prediction import Prediction, predict
    from recipemgr.adapters.torchvision.training.train import Result, train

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
    modules = (importlib.import_module(f"{__name__}.{module}") for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
