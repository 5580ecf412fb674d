"""Classifiers by name: torchvision's, timm's, two small ones, and the user's own."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError, nearest, require
from recipemgr.model.calling import copy_model, evaluating
from recipemgr.model.factories import build_from_factory, is_factory
from recipemgr.tasks.images import timm_models

_zoo = require("torchvision.models", "vision")


class SmallCNN(nn.Module):
    """Three convolutions, for images of 4 pixels or more."""

    def __init__(self, num_classes: int, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, 20, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(20)
        self.conv2 = nn.Conv2d(20, 40, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(40)
        self.conv3 = nn.Conv2d(40, 120, 3, padding=1, bias=False)
        self.bn3 = nn.BatchNorm2d(120)
        self.relu = nn.ReLU()
        self.pool = nn.MaxPool2d(2)
        self.average = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(120, num_classes)

    def forward(self, x: Tensor) -> Any:
        x = self.relu(self.bn1(self.conv1(x)))
        x = self.pool(self.relu(self.bn2(self.conv2(x))))
        x = self.average(self.relu(self.bn3(self.conv3(x))))
        return self.fc(x.flatten(1))


class LeNet300100(nn.Module):
    """Two hidden layers, for grey images of 28 by 28."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(784, 300)
        self.fc2 = nn.Linear(300, 100)
        self.fc3 = nn.Linear(100, num_classes)

    def forward(self, x: Tensor) -> Any:
        return self.fc3(torch.relu(self.fc2(torch.relu(self.fc1(x.flatten(1))))))


SMALL = ("small_cnn", "lenet_300_100")

# Their pretrained weights expect transform_input, and their extra heads are left out.
_INCEPTIONS = ("googlenet", "inception_v3")
_EXTRA_HEADS = ("aux1.", "aux2.", "AuxLogits.")
_HEAD = "_class_scores_from"  # an attribute that names the head, where it is not the last layer


def known(arch_key: str) -> str:
    """``arch_key`` as it is registered, or an error with the nearest one."""
    valid = [*SMALL, *_zoo.list_models(_zoo)]
    if is_factory(arch_key):
        return arch_key
    if arch_key.lower() not in valid:
        if arch_key.startswith(timm_models.PREFIX) or timm_models.has(arch_key):
            return timm_models.known(arch_key)
        problem = f"no classifier is called {arch_key!r}"
        raise UserError(
            problem, suggestion=nearest(arch_key, valid) or "resnet18", setting="arch_key"
        )
    return arch_key.lower()


def default_weights(arch_key: str) -> Any:
    """torchvision's record of the best weights. Nothing is downloaded."""
    if arch_key in SMALL or is_factory(arch_key):
        raise UserError(f"{arch_key} has no pretrained weights", setting="pretrained")
    return _zoo.get_model_weights(arch_key).DEFAULT


def is_timm(arch_key: str) -> bool:
    return arch_key.startswith(timm_models.PREFIX) and not is_factory(arch_key)


def pretrained_class_names(arch_key: str) -> list[str] | None:
    if is_timm(arch_key):
        return timm_models.class_names(arch_key)
    return list(default_weights(arch_key).meta["categories"])


def least_size(arch_key: str) -> int:
    if is_factory(arch_key):
        return 1
    if is_timm(arch_key):
        own = timm_models.config(arch_key)
        least = own["input_size"] if own["fixed_input_size"] else own.get("min_input_size")
        return int(least[1]) if least else 32
    if arch_key in SMALL:
        return 4 if arch_key == "small_cnn" else 28
    return min(min(weights.meta["min_size"]) for weights in _zoo.get_model_weights(arch_key))  # type: ignore[no-any-return]


def input_shape(arch_key: str) -> tuple[int, int, int]:
    """Channels, height and width of the images that ``build_model(arch_key)`` is made for."""
    if known(arch_key) in SMALL:
        return 1, 28, 28
    if is_timm(known(arch_key)):
        _, size, _ = timm_models.config(known(arch_key))["input_size"]
        return 3, size, size
    size = 299 if known(arch_key) == "inception_v3" else 224
    return 3, size, size


def build_model(
    arch_key: str,
    num_classes: int | None = None,
    *,
    pretrained: bool = False,
    shape: tuple[int, int, int] | None = None,
) -> nn.Module:
    """Build a classifier by name.

    Args:
        arch_key: A torchvision classifier, ``timm/NAME``, ``small_cnn``, ``lenet_300_100``, or
            ``module:factory`` for a function of your own that takes no arguments.
        num_classes: By default 1000 for torchvision's models, and 10 for the two small ones.
        pretrained: Download torchvision's or timm's weights. For another number of classes the
            last layer is replaced.
        shape: Channels, height and width of an image. Only small_cnn and transformers depend on it.

    Returns:
        The model, on the CPU.

    Raises:
        UserError: The name is unknown, the weights cannot be had, or ViT's patch size does not
            divide the image.

    Example:
        >>> build_model("resnet18", num_classes=5).fc.out_features
        5
    """
    arch_key = known(arch_key)
    if is_timm(arch_key):
        return timm_models.build(arch_key, num_classes, pretrained, shape[1] if shape else None)
    if is_factory(arch_key) and not pretrained:
        return _build_own(arch_key, num_classes, shape or input_shape(arch_key))
    if pretrained:
        size = default_weights(arch_key).transforms().crop_size[0]
        model = build_model(arch_key, shape=shape or (3, size, size))
        model.load_state_dict(pretrained_state(arch_key))
        if num_classes not in (None, class_count(model)):
            replace_head(model, num_classes)
        return model
    channels, size, _ = shape or input_shape(arch_key)
    if arch_key == "small_cnn":
        return SmallCNN(num_classes or 10, channels)
    if arch_key == "lenet_300_100":
        return LeNet300100(num_classes or 10)
    options: dict[str, Any] = {"num_classes": num_classes or 1000}
    if arch_key in _INCEPTIONS:
        options |= {"aux_logits": False, "transform_input": True, "init_weights": True}
    elif arch_key.startswith("vit_"):
        patch = int(arch_key.rpartition("_")[2])
        if size % patch:
            raise UserError(f"{arch_key} needs a crop size that {patch} divides, not {size}")
        options["image_size"] = size
    return _zoo.get_model(arch_key, **options)  # type: ignore[no-any-return]


def _build_own(factory: str, num_classes: int | None, shape: tuple[int, int, int]) -> nn.Module:
    model = build_from_factory(factory)
    if not (layers := _layers(model)):
        raise UserError(f"{factory} has no Linear or Conv2d to give class scores", setting="model")
    called: list[nn.Module] = []
    # If it cannot take such images, `check_input` will say so.
    with contextlib.ExitStack() as stack, evaluating(model), contextlib.suppress(Exception):
        for layer in layers.values():
            stack.enter_context(layer.register_forward_hook(lambda m, *_: called.append(m)))
        model(torch.zeros(1, *shape))
        if called[-1] is not head(model)[1]:
            vars(model)[_HEAD] = next(name for name, m in layers.items() if m is called[-1])
    if num_classes not in (None, class_count(model)):
        replace_head(model, num_classes)
    return model


def _layers(model: nn.Module) -> dict[str, nn.Linear | nn.Conv2d]:
    return {n: m for n, m in model.named_modules() if isinstance(m, (nn.Linear, nn.Conv2d))}


def pretrained_state(arch_key: str) -> dict[str, Tensor]:
    weights = default_weights(arch_key)
    try:
        return without_extra_heads(_zoo.get_model(arch_key, weights=weights).state_dict())
    except OSError as error:
        raise UserError(
            f"cannot download {weights.url} ({error}); give a file of weights as `checkpoint_path`",
            setting="pretrained",
        ) from error


def without_extra_heads(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: value for key, value in state.items() if not key.startswith(_EXTRA_HEADS)}


def head(model: nn.Module) -> tuple[str, nn.Linear | nn.Conv2d]:
    """The layer that gives the class scores, and its name."""
    layers = _layers(model)
    name = vars(model).get(_HEAD, next(reversed(layers)))
    return name, layers[name]


def class_count(model: nn.Module) -> int:
    return head(model)[1].weight.shape[0]


def replace_head(model: nn.Module, num_classes: int) -> None:
    if callable(reset := getattr(model, "reset_classifier", None)):  # timm's may have two heads
        reset(num_classes)
        return
    name, old = head(model)
    inputs, bias = old.weight.shape[1], old.bias is not None
    if isinstance(old, nn.Linear):
        model.set_submodule(name, nn.Linear(inputs, num_classes, bias=bias))
    else:
        model.set_submodule(name, nn.Conv2d(inputs, num_classes, 1, bias=bias))


def check_input(model: nn.Module, images: Tensor, who: str) -> None:
    """Refuse images that ``model`` cannot take. It is left in eval mode."""
    try:
        with torch.no_grad():
            scores = model.eval()(images)
    except (RuntimeError, AssertionError) as error:
        shape = " x ".join(map(str, images.shape[1:]))
        raise UserError(f"{who} cannot take images of {shape}: {error}") from error
    if not isinstance(scores, Tensor) or scores.dim() != 2:
        found = list(scores.shape) if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
        raise UserError(f"{who} must give a tensor of [images, classes], not {found}")


def check_trains_alone(model: nn.Module, image: Tensor) -> None:
    """Refuse a batch of one image where batch norm would see a single value per channel."""
    trial = copy_model(model, "training on single images")
    try:
        with torch.no_grad():
            trial.train()(image)
    except ValueError as error:
        raise UserError(
            "must be above 1 for batch norm at this size", setting="batch_size"
        ) from error
