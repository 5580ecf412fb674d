"""Short real runs, in this process or in one of their own."""

import json
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from recipemgr.adapters.torchvision import Splits, load_dataset, train
from recipemgr.cli import main

DIGITS = ("--dataset", "digits", "--arch-key", "small_cnn", "-b", 128)
PRUNE_QUANTIZE = ("--recipe", "prune-quantize", "--rescale-epochs", 6)

needs_fashion_mnist = pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="needs dataset-fashion-mnist"
)


@cache
def few_digits():
    digits = load_dataset("digits")
    train, val = (
        part.subset(torch.arange(n)) for part, n in ((digits.train, 96), (digits.val, 40))
    )
    return Splits(train, val, digits.class_names, digits.mean, digits.std)


def short(**settings):
    """Six steps of small_cnn, unless the settings say otherwise."""
    usual = {"arch_key": "small_cnn", "quiet": True}
    if not settings.keys() & {"dataset", "dataset_path"}:
        usual["dataset"] = few_digits()
    if not settings.keys() & {"recipe", "resume"}:
        usual["epochs"] = 2
    return train(**usual | settings)


def command(*args):
    out, err, status = StringIO(), StringIO(), 0
    try:
        with redirect_stdout(out), redirect_stderr(err):
            main([str(arg) for arg in args])
    except SystemExit as exit:
        status = exit.code
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


def metrics(folder, kind=None):
    path = folder / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [row for row in map(json.loads, lines) if kind in (None, row["kind"])]


def saved(path):
    return torch.load(path / "checkpoint.pth" if path.is_dir() else path, weights_only=True)


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def photograph(path, shade, mode="RGB", size=(20, 14), **options):
    """Noise around one shade of grey."""
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng([*"/".join(path.parts[-3:]).encode()]).integers(
        -20, 20, (*size[::-1], 3)
    )
    Image.fromarray((shade + noise).astype(np.uint8)).convert(mode).save(path, **options)


def album(root, names=("dark", "light"), count=8):
    for place, name in enumerate(names):
        for number in range(count):
            photograph(root / name / f"{number}.png", 30 + 190 * place // max(1, len(names) - 1))
    return root
