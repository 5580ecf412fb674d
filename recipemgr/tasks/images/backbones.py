"""A model of Transformers, timm or torchvision that gives one vector for each image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.tasks.base import Source
from recipemgr.tasks.images import models
from recipemgr.tasks.images.loading import trained_classifier
from recipemgr.tasks.images.normalization import is_guessed
from recipemgr.tasks.images.pixels import ImagePreprocessor
from recipemgr.tasks.images.processors import preprocessor_of
from recipemgr.tasks.pretrained import load_model


class Pooled(nn.Module):
    """The pooled output of a Transformers model, or its class token if it has no pooler."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = getattr(model, "vision_model", model)  # CLIP's other tower is for texts
        self.projection = getattr(model, "visual_projection", nn.Identity())

    def forward(self, pixel_values: Tensor) -> Any:
        output = self.model(pixel_values=pixel_values)
        if output.get("pooler_output") is not None:
            return self.projection(output.pooler_output.flatten(1))
        states = output.last_hidden_state
        return states[:, 0] if states.dim() == 3 else states.mean((2, 3))


def load_backbone(source: Source) -> tuple[nn.Module, ImagePreprocessor]:
    """Load the model without the layer that scores classes, if it has one."""
    if source.files is not None:
        preprocessor = preprocessor_of(source.files, source.preprocessing)
        return Pooled(load_model(source.files, "AutoModel", False)).eval(), preprocessor
    found = trained_classifier(source, None)
    if is_guessed(found, source.pretrained, source.preprocessing):
        raise UserError(
            "the weights do not say how images are normalized: give `rgb_mean` and `rgb_std`"
        )
    if callable(reset := getattr(found.model, "reset_classifier", None)):
        reset(0)
    else:
        found.model.set_submodule(models.head(found.model)[0], nn.Identity())
    return found.model.eval(), ImagePreprocessor.of(vars(found.preprocessing))


@torch.no_grad()
def embed(model: nn.Module, preprocessor: ImagePreprocessor, images: Sequence[Any]) -> np.ndarray:
    return np.concatenate([model(torch.from_numpy(preprocessor([image]))) for image in images])
