"""The model that a run starts with: new, pretrained, transferred or resumed."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from recipemgr import quantization
from recipemgr.errors import UserError
from recipemgr.storage.saved import SavedModel
from recipemgr.storage.structure import Structure
from recipemgr.tasks.images import models
from recipemgr.tasks.images.classifier import architecture_of
from recipemgr.tasks.images.data.images import Splits
from recipemgr.tasks.images.flags import Flags
from recipemgr.tasks.images.loading import open_classifier
from recipemgr.tasks.images.preprocessing import Preprocessing, default_preprocessing


class Start(NamedTuple):
    """A model, and what it expects. ``has_new_head`` is true only if the rest is trained."""

    model: nn.Module
    arch_key: str
    preprocessing: Preprocessing
    has_new_head: bool = False


def build_model(flags: Flags, data: Splits) -> Start:
    arch_key = models.known(flags.arch_key or "")
    preprocessing = default_preprocessing(arch_key, data, flags.pretrained).overridden(vars(flags))
    model = models.build_model(
        arch_key, len(data.class_names), pretrained=flags.pretrained, shape=preprocessing.shape
    )
    return Start(model, arch_key, preprocessing, has_new_head=flags.pretrained)


def transfer_model(source: SavedModel, flags: Flags, data: Splits) -> Start:
    """The weights and preprocessing of ``source``, with a new head if the classes are new."""
    found = open_classifier(source, flags.arch_key, data=data, preprocessing=vars(flags))
    has_new_head = False
    try:
        found.check_classes(data.class_names)
    except UserError:
        models.replace_head(found.model, len(data.class_names))
        has_new_head = True
    if quantization.is_quantized(found.model):
        quantization.adapt(found.model)
    else:  # drop quantizers that the earlier recipe installed but never turned on
        quantization.remove_quantizers(found.model)
    return Start(found.model, found.arch_key, found.preprocessing, has_new_head)


def rebuild_model(checkpoint: SavedModel, flags: Flags, data: Splits) -> Start:
    """The model as it was before its recipe attached. The weights come later."""
    preprocessing = Preprocessing.stored(checkpoint.preprocessing or {}, checkpoint.path)
    arch_key = architecture_of(checkpoint, flags.arch_key)
    structure = checkpoint.extra["run"]["structure"]
    model = models.build_model(arch_key, len(data.class_names), shape=preprocessing.shape)
    Structure.from_dict(structure).apply(model)
    return Start(model, arch_key, preprocessing)
