"""Does `compress` reach the speed-up that is asked for, and lose less than simpler choices?

Each model is compressed without training, for each goal. The speed-up is then measured anew, on a
fresh export in the engine. The peers give every layer the same sparsity, or the sparsities of one
ranking by magnitude. They get the same INT8, the same refitting, and the least sparsity that meets
the same goal.

DATA holds photos/calibration and photos/test, with ImageNet photographs of 224 px that are named
by their class index, and sst2/train.tsv and sst2/dev.tsv from GLUE. The models are downloaded.
"""

from __future__ import annotations

import argparse
import csv
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from benchmarks import measure
from recipemgr import compress, export_onnx
from recipemgr.layerwise.layers import body_of
from recipemgr.model.calling import call_model, tensors_in
from recipemgr.search.allocation import UNSTRUCTURED, Allocation, Cut
from recipemgr.search.progress import Progress
from recipemgr.search.samples import Samples
from recipemgr.search.workshop import INT8, Workshop

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TOKENS = 128  # of the sentence that is timed


class Task(NamedTuple):
    model: nn.Module
    calibration: list[Any]
    test: list[tuple[Any, torch.Tensor]]
    example: Any = None


def resnet(name: str, data: Path) -> Task:
    import timm
    from torchvision.io import decode_image
    from torchvision.transforms.v2.functional import normalize

    def batches(split: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
        files = sorted((data / "photos" / split).iterdir())
        pixels = torch.stack([decode_image(file, "RGB") for file in files]) / 255
        images = normalize(pixels, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        labels = torch.tensor([int(file.stem) for file in files])
        return list(zip(images.split(10), labels.split(10), strict=True))

    model = timm.create_model(f"{name}.a1_in1k", pretrained=True).eval()
    return Task(model, batches("calibration"), batches("test"))


def distilbert(data: Path) -> Task:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(DISTILBERT)

    def encoded(texts: list[str], **options: Any) -> dict[str, torch.Tensor]:
        tokens = tokenizer(texts, return_tensors="pt", **{"padding": True} | options)
        return {name: tokens[name] for name in ("input_ids", "attention_mask")}

    def batches(split: str, count: int | None = None) -> list[tuple[Any, torch.Tensor]]:
        with (data / "sst2" / f"{split}.tsv").open(encoding="utf-8") as file:
            _, *rows = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        if count:  # most lines of the training set are fragments of a few words
            rows = [row for row in rows if len(row[0].split()) > 12][:count]
        else:
            rows.sort(key=lambda row: len(row[0]))  # for less padding
        parts = (zip(*rows[at : at + 16], strict=True) for at in range(0, len(rows), 16))
        return [(encoded(list(texts)), torch.tensor(list(map(int, y)))) for texts, y in parts]

    model = AutoModelForSequenceClassification.from_pretrained(DISTILBERT).eval()
    example = encoded(["a charming journey ."], padding="max_length", max_length=TOKENS)
    return Task(model, batches("train", 256), batches("dev"), example)


TASKS: dict[str, Callable[[Path], Task]] = {
    "resnet18": functools.partial(resnet, "resnet18"),
    "resnet50": functools.partial(resnet, "resnet50"),
    "distilbert": distilbert,
}


@torch.no_grad()
def accuracy(task: Task, model: nn.Module) -> float:
    hits = [next(tensors_in(call_model(model, x))).argmax(1) == y for x, y in task.test]
    return 100 * torch.cat(hits).double().mean().item()


def uniform(weights: dict[str, torch.Tensor], sparsity: float) -> dict[str, float]:
    return dict.fromkeys(weights, sparsity)


def global_magnitude(weights: dict[str, torch.Tensor], sparsity: float) -> dict[str, float]:
    sample = torch.cat([weight.flatten()[::97] for weight in weights.values()])
    threshold = np.quantile(sample.abs(), sparsity)
    return {name: float((w.abs() < threshold).float().mean()) for name, w in weights.items()}


def peer(workshop: Workshop, base: Allocation, share: Callable, speedup: float) -> Allocation:
    """The lightest allocation of one kind that meets the goal, by bisection."""
    weights = {name: layer.read() for name, layer in body_of(workshop.targets).items()}

    def at(sparsity: float) -> Allocation:
        shares = share(weights, sparsity).items()
        cuts = {name: Cut(UNSTRUCTURED, round(min(s, 0.99), 3)) for name, s in shares}
        return Allocation(base.quantized, base.in_float, cuts)

    low, high = 0.5, 0.98
    for _ in range(6):
        middle = (low + high) / 2
        is_enough = workshop.rehearsed_time(at(middle)) <= 1 / speedup
        low, high = (low, middle) if is_enough else (middle, high)
    return at(high)


def run(name: str, data: Path, speedups: list[float], cache: Path) -> None:
    task = TASKS[name](data)
    workshop = Workshop(
        task.model,
        Samples.draw(task.model, task.calibration),
        task.example,
        holds_out=True,
        runtime="engine",
        threads=1,
        cache=cache,
        progress=Progress(),
    )
    dense, scores = accuracy(task, task.model), {}
    print(f"| {name}, dense | {dense:.2f} | | |")

    def score(recipe: str, model: nn.Module) -> float:
        key = tuple(line for line in recipe.splitlines() if not line.startswith("#"))
        if key not in scores:
            scores[key] = accuracy(task, model)
        return scores[key]

    for speedup in speedups:
        start = time.process_time()
        result = compress(
            task.model, task.calibration, task.example, speedup=speedup, cache_dir=cache
        )
        minutes, ours = (time.process_time() - start) / 60, score(result.recipe, result.model)
        (cache / f"{name}-{speedup:g}.yaml").write_text(result.recipe, encoding="utf-8")
        file = export_onnx(result.model, workshop.example, cache / "result.onnx").path
        measured, title = workshop.stopwatch.speedup(file), f"{name} at {speedup:g} times"
        label = next(c.name for c in result.candidates if c.recipe == result.recipe)
        figure = f"{measured:.2f} ({label}; {minutes:.1f} core-minutes)"
        measure.report(f"{title}: speed-up", figure, "95% of it", measured >= 0.95 * speedup)
        if (name, speedup) == ("resnet18", 3):
            lost = dense - ours
            measure.report(f"{title}: points lost", f"{lost:.2f}", "at most 4", lost <= 4)

        int8 = next(route for route in workshop.bases if route.base == INT8)
        for share in (uniform, global_magnitude):
            fast = int8.time <= 1 / speedup
            allocation = INT8 if fast else peer(workshop, INT8, share, speedup)
            theirs = score(workshop.recipe(allocation), workshop.built(allocation)[0])
            speed = 1 / (int8.time if fast else workshop.measured_time(allocation))
            figure = f"{ours:.2f} to {theirs:.2f} ({workshop.label(allocation)}; {speed:.2f} times)"
            target, met = (
                ("higher", ours > theirs) if speedup >= 4 else ("no lower", ours >= theirs)
            )
            measure.report(f"{title}: accuracy against {share.__name__}", figure, target, met)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("data", type=Path, metavar="DATA")
    flags.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    flags.add_argument("--speedups", nargs="+", type=float, default=[2, 3, 4])
    flags.add_argument("--cache-dir", type=Path, help="Keeps the measurements and the recipes.")
    args = flags.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in args.models:
            run(name, args.data, args.speedups, args.cache_dir or Path(folder))


if __name__ == "__main__":
    main()
