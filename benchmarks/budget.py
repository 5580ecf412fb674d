"""Does `max_drop` hold on data that the search never saw?

    python -m benchmarks.budget --seeds 12 --processes 2

Each seed trains a small classifier on Fashion-MNIST (Xiao et al., arXiv:1708.07747), compresses it
from a few hundred images without labels, and scores it on the 10,000 test images. Half the seeds
draw those images from the model's own training set, as most users will. Every third model is
trained with much label smoothing, so that it is right more often than it claims.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks import measure
from recipemgr import compress
from recipemgr.tasks.images.data.datasets import load_dataset

TRAINED, SPARE, STEPS = 15_000, 3_000, 700
MODELS = ("perceptron", "convolutional")


def trained(name: str, images: Tensor, labels: Tensor, smoothing: float) -> nn.Module:
    layers = [nn.Flatten(), nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256)]
    if name == "convolutional":
        layers = [nn.Conv2d(1, 32, 4, 2), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.BatchNorm2d(64)]
        layers += [nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 256)]
    model = nn.Sequential(*layers, nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS)
    for chosen in torch.randint(TRAINED, (STEPS, 64)):
        optimizer.zero_grad()
        logits = model(images[chosen])
        nn.functional.cross_entropy(logits, labels[chosen], label_smoothing=smoothing).backward()
        optimizer.step()
        rates.step()
    return model.eval()


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    found = torch.cat([model(batch).argmax(1) for batch in images.split(250)])
    return 100 * float((found == labels).double().mean())


def search(name: str, seed: int, args: argparse.Namespace) -> tuple[float, float]:
    """Return the drop on the test set, and the speed over ONNX Runtime's dense INT8."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    train, test = (data := load_dataset("fashion-mnist", args.data)).train, data.val
    images = train.pixels[: TRAINED + SPARE] / 255
    model = trained(name, images, train.labels, 0.3 * (seed % 3 == 2))
    pool = images[TRAINED:] if seed % 2 else images[:TRAINED]
    batches = pool[torch.randperm(len(pool))[: args.samples]].split(25)
    options = {"max_drop": args.max_drop, "output_kind": "logits", "quiet": True}
    result = compress(model, batches, batches[0], **options)
    dense, small = (accuracy(m, test.pixels / 255, test.labels) for m in (model, result.model))
    (low, high), speedup = result.interval, result.speedup_over_int8
    figure = f"{small:.2f} of {dense:.2f} at {speedup:.2f} times; foreseen {low:.2f} to {high:.2f}"
    measure.report(f"{name}, seed {seed}", figure, "", None)
    return dense - small, speedup


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--data", type=Path, help="The folder of Fashion-MNIST's four archives.")
    flags.add_argument("--seeds", type=int, default=12, help="For each of the two models.")
    flags.add_argument("--samples", type=int, default=500)
    flags.add_argument("--max-drop", type=float, default=1)
    flags.add_argument("--processes", type=int, default=1)
    args = flags.parse_args()
    print("| What | Result | Target | |\n|---|---|---|---|", flush=True)
    searches = zip(*itertools.product(MODELS, range(args.seeds)), strict=True)
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:
        drops, speedups = zip(*pool.map(partial(search, args=args), *searches), strict=True)
    held = sum(drop <= args.max_drop for drop in drops)
    figure = (
        f"{held} of {len(drops)}; mean drop {statistics.fmean(drops):.2f}, worst {max(drops):.2f}; "
        f"median {statistics.median(speedups):.2f} times dense INT8"
    )
    measure.report("Within the budget", figure, "9 in 10", held >= 0.9 * len(drops))


if __name__ == "__main__":
    main()
