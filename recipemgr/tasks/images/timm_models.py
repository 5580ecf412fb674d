"""timm's classifiers, which go by the names of its hub: ``timm/resnet18.a1_in1k``."""

from __future__ import annotations

import importlib.util
from typing import Any

from torch import nn

from recipemgr.errors import UserError, nearest, require

PREFIX = "timm/"


def _timm() -> Any:
    return require("timm", "timm")


def has(name: str) -> bool:
    """Whether timm is installed and knows the architecture."""
    return importlib.util.find_spec("timm") is not None and bool(_timm().is_model(name))


def known(arch_key: str) -> str:
    name, timm = arch_key.removeprefix(PREFIX), _timm()
    valid = timm.list_pretrained() if "." in name else timm.list_models()
    if name not in valid:
        guess = nearest(name, valid)
        problem = f"timm has no model called {name!r}"
        raise UserError(problem, suggestion=guess and PREFIX + guess, setting="arch_key")
    return PREFIX + name


def config(arch_key: str) -> dict[str, Any]:
    """What timm notes of a model's weights and inputs. Nothing is downloaded."""
    found = _timm().models.get_pretrained_cfg(arch_key.removeprefix(PREFIX))
    return dict((found or _timm().models.PretrainedCfg()).to_dict())


def build(
    arch_key: str, num_classes: int | None, pretrained: bool, size: int | None = None
) -> nn.Module:
    own = config(arch_key)
    options = {"img_size": size} if own["fixed_input_size"] and size else {}
    try:
        model: nn.Module = _timm().create_model(
            arch_key.removeprefix(PREFIX), pretrained, num_classes=num_classes, **options
        )
    except Exception as error:  # the hub's client has many kinds
        if not pretrained:
            raise UserError(f"timm cannot build it: {error}", setting="arch_key") from error
        problem = f"cannot get timm's weights ({error}); give a file of them as `checkpoint_path`"
        raise UserError(problem, setting="pretrained") from error
    return model


def class_names(arch_key: str) -> list[str] | None:
    """Those of the pretrained weights, if they are ImageNet's."""
    data = require("timm.data", "timm")
    if (subset := data.infer_imagenet_subset(config(arch_key))) is None:
        return None
    return [text.partition(",")[0] for text in data.ImageNetInfo(subset).label_descriptions()]
