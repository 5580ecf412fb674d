"""The settings of a run: the keywords of ``train``, and so the flags of the command."""

# ruff: noqa: RUF009 (_flag makes a dataclass field)

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Augmentation = Literal["none", "shift", "crop"]
Interpolation = Literal["nearest", "nearest-exact", "bilinear", "bicubic"]
Policy = Literal["ra", "ta_wide", "augmix", "imagenet", "cifar10", "svhn"]


def _flag(default: Any, description: str, short: str = "", **bounds: float) -> Any:
    """pydantic reads the bounds from the metadata, and the command line reads the rest."""
    return field(default=default, metadata={"description": description, "short": short, **bounds})


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Flags:
    """None stands for a value that the checkpoint, the weights or the machine decide."""

    recipe: str | None = _flag(None, "A recipe file, or the name of a bundled recipe.")
    recipe_args: str | None = _flag(None, "Values for its variables: a=1,b=2 or a JSON object.")
    rescale_epochs: float | None = _flag(None, "Fit the recipe into this many epochs.", gt=0)
    arch_key: str | None = _flag(None, "A torchvision classifier, small_cnn or lenet_300_100.")
    pretrained: bool = _flag(False, "Start from torchvision's weights, which it downloads.")
    checkpoint_path: Path | None = _flag(None, "Start from a checkpoint or a state dict.")
    resume: Path | None = _flag(None, "Continue a run; with no path, the one in --output-dir.")
    start_epoch: int = _flag(0, "Begin at this epoch of the schedule.", ge=0)
    distill_teacher: str | None = _flag(None, "A checkpoint, self or disable.")
    teacher_arch_key: str | None = _flag(None, "For a teacher whose file does not say.")

    dataset: str | None = _flag(None, "digits, fashion-mnist, mnist or cifar10.")
    dataset_path: Path | None = _flag(None, "Class folders, or where --dataset keeps its files.")
    val_fraction: float | None = _flag(
        None, "Validate on this part of the training images.", gt=0, lt=1
    )
    cache_dataset: bool = _flag(False, "Decode each image once, and keep it in memory.")
    workers: int | None = _flag(None, "Processes that load images.", "-j", ge=0)

    output_dir: Path | None = _flag(None, "Where checkpoints and logs go. [default: .]")
    overwrite: bool = _flag(False, "Replace the run that the output folder holds.")
    test_only: bool = _flag(False, "Evaluate, and do not train.")
    seed: int = _flag(0, "Of the weights, the split, the order and augmentation.", ge=0, lt=2**32)
    device: str | None = _flag(None, "cuda, mps or cpu. [default: the first there is]")
    batch_size: int = _flag(32, "Images in a batch, for each process.", "-b", ge=1)
    epochs: int = _flag(10, "The length of the run, if no recipe sets it.", ge=1)
    gradient_accum_steps: int = _flag(1, "Batches for each optimizer step.", ge=1)
    clip_grad_norm: float | None = _flag(None, "The greatest norm of the gradient.", gt=0)
    amp: bool = _flag(False, "Mixed precision: float16 on CUDA, else bfloat16.")
    use_deterministic_algorithms: bool = _flag(False, "Needed on a GPU to repeat a run exactly.")
    sync_bn: bool = _flag(False, "Share batch statistics between the GPUs of a torchrun.")
    model_ema: bool = _flag(False, "Also keep a moving average of the weights.")
    model_ema_steps: int = _flag(32, "Steps between updates of the average.", ge=1)
    model_ema_decay: float = _flag(0.99998, "Its decay, as in torchvision.", ge=0, le=1)
    logging_steps: int = _flag(100, "Log loss, accuracy and rate every so many steps.", ge=1)
    eval_steps: int | None = _flag(None, "Also validate every so many steps.", ge=1)
    save_best_after: int = _flag(1, "Epochs to finish before one can count as best.", ge=0)
    quiet: bool = _flag(False, "Show no progress.")

    opt: Literal["sgd", "sgd_nesterov", "rmsprop", "adam", "adamw"] = _flag("sgd", "Optimizer.")
    lr: float | None = _flag(None, "Learning rate. [default: 0.1 for SGD, else 0.001]", ge=0)
    momentum: float = _flag(0.9, "Of SGD and RMSprop.", ge=0, lt=1)
    weight_decay: float = _flag(1e-4, "Weight decay.", "-w", ge=0)
    norm_weight_decay: float | None = _flag(None, "Weight decay of normalization layers.", ge=0)
    bias_weight_decay: float | None = _flag(None, "Weight decay of biases.", ge=0)
    transformer_embedding_decay: float | None = _flag(
        None, "Weight decay of class tokens and position embeddings.", ge=0
    )
    label_smoothing: float = _flag(0.0, "Label smoothing.", ge=0, le=1)
    lr_scheduler: Literal["steplr", "cosineannealinglr", "exponentiallr"] = _flag(
        "steplr", "The rate's schedule, if no recipe sets it."
    )
    lr_step_size: int = _flag(30, "Epochs between the decays of steplr.", ge=1)
    lr_gamma: float = _flag(0.1, "The factor of each decay.", gt=0)
    lr_min: float = _flag(0.0, "Where cosineannealinglr ends.", ge=0)
    lr_warmup_epochs: int = _flag(0, "Epochs of warm-up.", ge=0)
    lr_warmup_decay: float = _flag(0.01, "The part of the rate that warm-up starts at.", ge=0, le=1)
    lr_warmup_method: Literal["constant", "linear"] = _flag("constant", "The shape of warm-up.")

    train_crop_size: int | None = _flag(None, "Side of the training images.", ge=1)
    val_resize_size: int | None = _flag(None, "Short side of an image, before its crop.", ge=1)
    val_crop_size: int | None = _flag(None, "Side of the validation images.", ge=1)
    interpolation: Interpolation | None = _flag(None, "For resizing.")
    rgb_mean: tuple[float, float, float] | None = _flag(None, "Subtracted from pixels of 0 to 1.")
    rgb_std: tuple[float, float, float] | None = _flag(None, "Then they are divided by this.")
    augment: Augmentation | None = _flag(None, "A random shift or resized crop, and a flip.")
    auto_augment: Policy | None = _flag(None, "An augmentation policy of torchvision.")
    ra_magnitude: int | None = _flag(None, "For --auto-augment ra. [default: 9]", ge=0, le=30)
    augmix_severity: int | None = _flag(None, "For augmix. [default: 3]", ge=1, le=10)
    random_erase: float | None = _flag(None, "The chance of erasing a patch.", ge=0, le=1)
    mixup_alpha: float | None = _flag(None, "Mix pairs of images by MixUp.", ge=0)
    cutmix_alpha: float | None = _flag(None, "Mix pairs of images by CutMix.", ge=0)
    ra_sampler: bool = _flag(False, "Repeat each image with different augmentations.")
    ra_reps: int = _flag(3, "How often.", ge=1)

    # SparseML's flags that have nothing to do here: each gets a warning or an error.
    world_size: int | None = _flag(None, "")
    dist_url: str | None = _flag(None, "")
    track_flops: bool = _flag(False, "")
    print_freq: int | None = _flag(None, "")
    pretrained_dataset: str | None = _flag(None, "")
    pretrained_teacher_dataset: str | None = _flag(None, "")
