"""How images become a model's input. A checkpoint stores this, so it is plain data."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms import v2

from recipemgr.errors import UserError
from recipemgr.model.factories import build_from_factory, is_factory
from recipemgr.tasks.images import models, timm_models
from recipemgr.tasks.images.data.images import Images, Splits
from recipemgr.tasks.images.flags import Augmentation, Interpolation, Policy
from recipemgr.tasks.images.pixels import CropMode, resized_shape
from recipemgr.utils.files import StrPath

_SIZES = ("val_crop_size", "train_crop_size", "val_resize_size")


@dataclass(frozen=True)
class Preprocessing:
    """The defaults are ImageNet's. The model takes as many channels as there are means."""

    train_crop_size: int = 224
    val_resize_size: int = 256
    val_crop_size: int = 224
    interpolation: Interpolation = "bilinear"
    rgb_mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    rgb_std: tuple[float, ...] = (0.229, 0.224, 0.225)
    augment: Augmentation = "crop"
    auto_augment: Policy | None = None
    ra_magnitude: int = 9
    augmix_severity: int = 3
    random_erase: float = 0.0
    mixup_alpha: float = 0.0
    cutmix_alpha: float = 0.0
    white_level: int | None = None  # of grey images over 8 bits; None is 65,535
    crop_scale: float = 0.08  # the least part of an image's area that a random crop takes
    crop_mode: CropMode = "center"

    @classmethod
    def stored(cls, fields: Mapping[str, Any], file: StrPath) -> Preprocessing:
        fields = {**fields, **fields.get("assumed", {})}  # see normalization.py
        try:
            return cls(**{k: v for k, v in fields.items() if k not in ("assumed", "calibrated")})
        except TypeError as error:
            raise UserError(f"{file}: cannot use its preprocessing: {error}") from error

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.rgb_mean), self.val_crop_size, self.val_crop_size

    def is_random(self, training: bool) -> bool:
        return training and bool(self.augment != "none" or self.auto_augment or self.random_erase)

    def fit(self, images: Tensor, training: bool = False) -> Tensor:
        """Resize and crop the centre of an image, or of a batch."""
        size = self.train_crop_size if training else self.val_crop_size
        side = round(size * self.val_resize_size / self.val_crop_size)
        shape = resized_shape(images.shape[-2:], side, self.crop_mode)
        resized = v2.functional.resize(images, shape, self._mode)
        if min(shape) < size:  # the border has the mean colour
            down, across = (max(size - each, 0) for each in shape)
            margins = [across // 2, down // 2, (across + 1) // 2, (down + 1) // 2]
            fill = [round(255 * mean) for mean in self.rgb_mean]
            resized = v2.functional.pad(resized, margins, fill)
        return v2.functional.center_crop(resized, [size])  # type: ignore[no-any-return]

    def augmenter(self) -> Callable[[Tensor], Tensor]:
        """The random transform that replaces ``fit`` in training. It takes one image."""
        size = self.train_crop_size
        steps: list[Any] = [lambda image: self.fit(image, training=True)]
        if self.augment == "shift":
            steps += [v2.RandomCrop(size, padding=size // 8), v2.RandomHorizontalFlip()]
        elif self.augment == "crop":
            crop = v2.RandomResizedCrop(size, (self.crop_scale, 1), interpolation=self._mode)
            steps = [crop, v2.RandomHorizontalFlip()]
        if self.auto_augment:
            steps.append(self._policy())
        return v2.Compose(steps)  # type: ignore[no-any-return]

    def normalize(self, images: Tensor) -> Tensor:
        if images.is_floating_point():  # float images are normalized already
            return images.float()
        white, mean, std = _constants(tuple(self.rgb_mean), tuple(self.rgb_std))
        floats = images.to(torch.float32, memory_format=torch.contiguous_format)
        return floats.div_(white).sub_(mean).div_(std)

    def with_channels(self, images: Tensor) -> Tensor:
        if images.shape[-3] == self.shape[0]:
            return images
        to_grey, to_rgb = v2.functional.rgb_to_grayscale, v2.functional.grayscale_to_rgb
        return to_grey(images) if self.shape[0] == 1 else to_rgb(images)  # type: ignore[no-any-return]

    def mixer(self, classes: int) -> Any:
        """MixUp or CutMix for a batch, or None."""
        kinds = ((v2.MixUp, self.mixup_alpha), (v2.CutMix, self.cutmix_alpha))
        mixers = [kind(alpha=alpha, num_classes=classes) for kind, alpha in kinds if alpha]
        return v2.RandomChoice(mixers) if mixers else None

    def overridden(self, flags: Mapping[str, Any]) -> Preprocessing:
        """With the flags that were given. Sizes that were not given follow those that were."""
        changes = {name: flags[name] for name in vars(self) if flags.get(name) is not None}
        if lead := next((name for name in _SIZES if name in changes), None):
            scale = changes[lead] / getattr(self, lead)
            changes = {name: round(getattr(self, name) * scale) for name in _SIZES} | changes
        for name in ("rgb_mean", "rgb_std"):
            if name in changes and self.shape[0] == 1:
                if len(set(changes[name])) > 1:
                    raise UserError("for grey images the three values must be equal", setting=name)
                changes[name] = changes[name][:1]
        result = dataclasses.replace(self, **changes)
        if min(result.rgb_std) <= 0:
            raise UserError("must be above 0", setting="rgb_std")
        if result.val_resize_size < result.val_crop_size:
            problem = f"{result.val_resize_size} is less than the crop size, {result.val_crop_size}"
            raise UserError(problem, setting="val_resize_size")
        return result

    @property
    def _mode(self) -> Any:
        return v2.InterpolationMode(self.interpolation)

    def _policy(self) -> Any:
        if self.auto_augment == "ra":
            return v2.RandAugment(magnitude=self.ra_magnitude, interpolation=self._warp_mode)
        if self.auto_augment == "ta_wide":
            return v2.TrivialAugmentWide(interpolation=self._warp_mode)
        if self.auto_augment == "augmix":
            return v2.AugMix(severity=self.augmix_severity, interpolation=self._warp_mode)
        return v2.AutoAugment(v2.AutoAugmentPolicy(self.auto_augment), self._warp_mode)

    @property
    def _warp_mode(self) -> Any:
        """torchvision rotates and shears tensors only with nearest or bilinear interpolation."""
        return v2.InterpolationMode("nearest" if "nearest" in self.interpolation else "bilinear")


@functools.cache
def _constants(mean: tuple[float, ...], std: tuple[float, ...]) -> tuple[Tensor, ...]:
    """For a small batch, making these anew would cost more than normalizing it."""
    return tuple(torch.tensor(v, dtype=torch.float32).view(-1, 1, 1) for v in (255, mean, std))


def default_preprocessing(
    arch_key: str, data: Splits | None, pretrained: bool = False, channels: int | None = None
) -> Preprocessing:
    """The preprocessing for a model that brings none of its own."""
    small = arch_key in models.SMALL
    size = 32 if small else models.input_shape(arch_key)[1]
    usual = Preprocessing(size, size if small else round(size * 8 / 7), size)
    config = timm_models.config(arch_key) if models.is_timm(arch_key) else None
    if is_factory(arch_key):
        with torch.random.fork_rng(devices=[]):
            model = build_from_factory(arch_key)
        config = getattr(model, "pretrained_cfg", None)  # it may be one of timm's
        stem = next((m for m in model.modules() if isinstance(m, (nn.Conv2d, nn.Linear))), None)
        channels = getattr(stem, "in_channels", 0) or None  # a lazy layer says 0
    if config:
        size, mean, std = config["input_size"][1], tuple(config["mean"]), tuple(config["std"])
        short_side = max(int(size / config["crop_pct"]), size)
        usual = Preprocessing(size, short_side, size, config["interpolation"], mean, std)
        usual = dataclasses.replace(usual, crop_mode=config.get("crop_mode") or "center")
    elif pretrained:
        own = models.default_weights(arch_key).transforms()
        size, mean, std = own.crop_size[0], tuple(own.mean), tuple(own.std)
        usual = Preprocessing(size, own.resize_size[0], size, own.interpolation.value, mean, std)

    sample = None if data is None else data.train[0][0]
    ready = isinstance(sample, Tensor) and sample.is_floating_point()
    native = sample.shape if sample is not None and (ready or _in_memory(data)) else None
    if not small and not is_factory(arch_key):
        channels = 3
    elif channels is None:
        channels = 1 if arch_key == "lenet_300_100" else native[0] if native else 3

    mean, std = usual.rgb_mean, usual.rgb_std
    if ready:
        mean, std = (0.0,), (1.0,)
    elif data is not None and data.mean and data.std and not pretrained:
        mean, std = data.mean, data.std
    if len(mean) != channels:
        mean, std = ((sum(values) / len(values),) * channels for values in (mean, std))
    usual = dataclasses.replace(usual, rgb_mean=mean, rgb_std=std)

    if arch_key == "lenet_300_100":
        return _with_size(usual, 28, "none")
    # Small photographs are enlarged for pretrained weights. Grey sets always keep their size.
    if native and (ready or native[0] == 1 or not pretrained):
        size = max(min(native[1:]), models.least_size(arch_key))
        return _with_size(usual, size, "shift" if native[0] == 3 and not ready else "none")
    return _with_size(usual, size, "none") if small else usual


def _in_memory(data: Splits | None) -> bool:
    return data is not None and isinstance(data.train, Images)


def _with_size(usual: Preprocessing, size: int, augment: Augmentation) -> Preprocessing:
    return dataclasses.replace(usual, augment=augment, **dict.fromkeys(_SIZES, size))  # type: ignore[arg-type]
