"""``recipemgr compress`` for an image classifier, as a function."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from recipemgr.compression.result import Compressed, Interrupted
from recipemgr.tasks.base import Source
from recipemgr.tasks.compressing import compress_to_folder
from recipemgr.utils.files import StrPath


def compress_classifier(
    *,
    output_dir: StrPath,
    speedup: float | None = None,
    max_drop: float | None = None,
    checkpoint_path: StrPath | None = None,
    arch_key: str | None = None,
    pretrained: bool = False,
    dataset: str | None = None,
    dataset_path: StrPath | None = None,
    minutes: float | None = None,
    num_samples: int | None = None,
    val_crop_size: int | None = None,
    val_resize_size: int | None = None,
    rgb_mean: Sequence[float] | None = None,
    rgb_std: Sequence[float] | None = None,
    runtime: Literal["engine", "onnxruntime"] = "engine",
    threads: int = 1,
    overwrite: bool = False,
    cache_dir: StrPath | None = None,
    quiet: bool = False,
) -> Compressed:
    """Make a classifier meet a goal, as ``recipemgr compress`` does.

    The score uses the images' labels if the model knows them, and else compares with the dense
    model.

    Args:
        output_dir: Gets recipe.yaml, checkpoint.pth, model.onnx, report.json and tradeoff.png.
        speedup: How many times as fast as the dense float model in ONNX Runtime it must be.
        max_drop: How many points of the score it may lose.
        checkpoint_path: The trained model: a checkpoint, a run's folder or a state dict.
        arch_key: The architecture, if no checkpoint names it, or your ``module:factory``.
        pretrained: Whether to take the published weights of ``arch_key``.
        dataset: A dataset's name. By default the data is what the checkpoint was trained on.
        dataset_path: Class folders, or a folder of images without labels.
        minutes: How long the search may take, which allows it to train.
        num_samples: The most images to use. By default 2,000, or 20,000 with ``minutes``.
        val_crop_size: The side of the images, if not the model's own. If it is given, no lower
            resolution is tried.
        val_resize_size: The short side of an image before its crop.
        rgb_mean: What is subtracted from pixels of 0 to 1, for weights that do not say so.
        rgb_std: What they are then divided by.
        runtime: Where the file will run: ``"engine"`` or ``"onnxruntime"``.
        threads: How many threads it will run on.
        overwrite: Whether to replace an earlier result in ``output_dir``.
        cache_dir: A folder in which to keep the measurements for another goal.
        quiet: Whether to show no progress.

    Returns:
        What ``recipemgr.compress`` returns.

    Raises:
        UserError: The model or the data cannot be used, ``output_dir`` is taken, or the goal
            cannot be met.

    Example:
        >>> compress_classifier(checkpoint_path="run", speedup=3, output_dir="a")  # doctest: +SKIP
    """
    weights, data = (Path(p).expanduser() if p else None for p in (checkpoint_path, dataset_path))
    sizes = {"val_crop_size": val_crop_size, "val_resize_size": val_resize_size}
    flags = sizes | {"rgb_mean": rgb_mean, "rgb_std": rgb_std}
    goal = {"speedup": speedup, "max_drop": max_drop, "minutes": minutes}
    written = compress_to_folder(
        "image-classification",
        Source(arch_key, pretrained, weights, dataset, data, preprocessing=flags),
        output_dir,
        goal | {"runtime": runtime, "threads": threads},
        num_samples=num_samples,
        overwrite=overwrite,
        cache_dir=cache_dir,
        quiet=quiet,
    )
    if written.was_stopped:  # the files are written, and the caller's program must stop too
        raise Interrupted(written.result)
    return written.result
