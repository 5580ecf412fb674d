"""Does `compress` reach the speed-up that is asked for, and lose less than simpler choices?

    python -m benchmarks.compress DATA --models resnet18 --speedups 2 3 4 5 --plot compress.png

Each model is compressed without training, for each goal. Speed and accuracy are then measured anew,
on a fresh export in the engine. The peers give every layer the same sparsity, or the sparsities of
one ranking by magnitude. They get the same INT8 and the same refitting, and the sparsity at which
they are as fast. benchmarks/pretrained.py describes DATA.
"""

from __future__ import annotations

import argparse
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from matplotlib.figure import Figure
from torch import Tensor, nn

from benchmarks import measure, pretrained
from recipemgr import ScheduledModifierManager, compress, export_onnx
from recipemgr.compression.candidates import Workshop
from recipemgr.compression.latency import Run
from recipemgr.compression.plan import UNSTRUCTURED, Allocation, Cut
from recipemgr.compression.progress import Progress
from recipemgr.compression.samples import Samples
from recipemgr.engine import Engine
from recipemgr.layerwise.layers import body_of
from recipemgr.utils.timing import clock_for, in_turns

TOKENS = 128  # of the sentence that is timed
CLEARLY = 1.0  # points
Weights = dict[str, Tensor]


class Point(NamedTuple):
    label: str
    speedup: float
    accuracy: float

    def __str__(self) -> str:
        return f"{self.accuracy:.2f} at {self.speedup:.2f} times ({self.label})"


def resnet(name: str, data: Path) -> tuple[pretrained.Task, Any]:
    return pretrained.resnet(data, name), None


def distilbert(data: Path) -> tuple[pretrained.Task, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained.DISTILBERT)
    padding = {"padding": "max_length", "max_length": TOKENS}
    example = pretrained.encoded(tokenizer, ["a charming journey ."], **padding)
    return pretrained.distilbert(data, least_words=13), example


TASKS = {
    "resnet18": functools.partial(resnet, "resnet18"),
    "resnet50": functools.partial(resnet, "resnet50"),
    "distilbert": distilbert,
}


def file_accuracy(path: Path, batches: list[pretrained.Batch]) -> float:
    engine, hits = Engine(path), []
    for inputs, labels in batches:
        if isinstance(inputs, Tensor):
            feeds = {"input": inputs}
        else:  # the file takes sentences of one length
            feeds = {k: nn.functional.pad(v, (0, TOKENS - v.shape[1])) for k, v in inputs.items()}
        logits, *_ = engine.run(None, {key: value.numpy() for key, value in feeds.items()})
        hits.append(logits.argmax(1) == labels.numpy())
    return 100 * float(np.concatenate(hits).mean())


def uniform(weights: Weights, sparsity: float) -> dict[str, float]:
    return dict.fromkeys(weights, sparsity)


def global_magnitude(weights: Weights, sparsity: float) -> dict[str, float]:
    sample = torch.cat([weight.flatten()[::97] for weight in weights.values()])
    threshold = np.quantile(sample.abs(), sparsity)
    return {name: float((w.abs() < threshold).float().mean()) for name, w in weights.items()}


PEERS = {"uniform": uniform, "global magnitude": global_magnitude}


def as_fast_as(
    run: Run, workshop: Workshop, base: Allocation, share: Callable[..., dict[str, float]]
) -> Allocation:
    """The lightest allocation of one kind that keeps up with ``run``, by bisection."""
    weights = {name: layer.read() for name, layer in body_of(workshop.targets).items()}

    def at(sparsity: float) -> Allocation:
        shares = share(weights, sparsity).items()
        cuts = {name: Cut(UNSTRUCTURED, round(min(s, 0.99), 3)) for name, s in shares}
        return Allocation(base.quantized, base.in_float, cuts)

    low, high = 0.4, 0.98
    for _ in range(6):
        middle = (low + high) / 2
        rehearsal = workshop.timer(base).run_with(at(middle).cuts)
        ours, theirs = in_turns([run, rehearsal], 2, clock_for(1))
        low, high = (low, middle) if theirs <= ours else (middle, high)
    return at((low + high) / 2)


def base_of(manager: ScheduledModifierManager) -> Allocation:
    """The same INT8 as a recipe's, without its pruning."""
    for modifier in manager.quantization_modifiers:
        return Allocation(True, tuple(modifier.ignore or ()))
    return Allocation()


def contest(name: str, data: Path, goals: list[float], cache: Path) -> dict[str, list[Point]]:
    """Print each goal's rows, and return the points of each method."""
    task, example = TASKS[name](data)
    samples = Samples.draw(task.model, task.calibration)
    place = {"runtime": "engine", "threads": 1, "cache": cache, "progress": Progress()}
    workshop = Workshop(task.model, samples, example, holds_out=True, **place)
    dense = Point("dense float", 1, pretrained.accuracy(task.model, task.test))
    print(f"| {name} | {dense} | | |", flush=True)
    points: dict[str, list[Point]] = {"compress": [dense]} | {peer: [] for peer in PEERS}

    def exported(model: nn.Module, title: str) -> Path:
        return export_onnx(model, workshop.example, cache / f"{name} {title}.onnx").path

    files: dict[str, Path] = {}
    accuracy = functools.cache(lambda path: file_accuracy(path, task.test))
    for goal in goals:
        start = time.process_time()
        result = compress(task.model, task.calibration, example, speedup=goal, cache_dir=cache)
        minutes, title = (time.process_time() - start) / 60, f"{name} at {goal:g} times"
        (cache / f"{title}.yaml").write_text(result.recipe, encoding="utf-8")
        manager = ScheduledModifierManager.from_yaml(result.recipe)
        if str(manager) not in files:  # several goals may have one answer
            files[str(manager)] = exported(result.model, f"{goal:g}")
        label = next(each.name for each in result.candidates if each.recipe == result.recipe)
        entries = {"compress": (label, files[str(manager)])}

        run = workshop.stopwatch.run_of(files[str(manager)])
        for peer, share in PEERS.items() if manager.pruning_modifiers else ():
            allocation = as_fast_as(run, workshop, base_of(manager), share)
            path = exported(workshop.built(allocation)[0], f"{goal:g} {peer}")
            entries[peer] = workshop.label(allocation), path
        runs = [workshop.stopwatch.run_of(path) for _, path in entries.values()]
        speedups = np.median([workshop.stopwatch.speedups(*runs) for _ in range(3)], axis=0)
        found = {
            method: Point(label, speedup, accuracy(path))
            for (method, (label, path)), speedup in zip(entries.items(), speedups, strict=True)
        }
        report(title, goal, dense, found, minutes)
        for method, point in found.items():
            points[method].append(point)
    return points


def report(title: str, goal: float, dense: Point, found: dict[str, Point], minutes: float) -> None:
    ours = found["compress"]
    figure = f"{ours}, found in {minutes:.1f} core-minutes"
    measure.report(title, figure, "95% of the speed-up", ours.speedup >= 0.95 * goal)
    if title == "resnet18 at 3 times":
        lost = dense.accuracy - ours.accuracy
        measure.report(f"{title}, points lost", f"{lost:.2f}", "at most 4, aim for 1", lost <= 4)
    lead = CLEARLY if goal >= 4 else 0
    for peer in PEERS:
        theirs = found.get(peer, ours)  # if nothing is pruned, the peers prune nothing either
        figure = theirs if peer in found else "the same model"
        met = ours.accuracy >= theirs.accuracy + lead
        measure.report(f"{title}, {peer}", figure, f"compress leads by {lead:g} or more", met)


def plot(name: str, points: dict[str, list[Point]], path: Path) -> None:
    picture = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = picture.subplots()
    # All methods share the models that are not pruned, so the peers start from the last of those.
    shared = points["compress"][: len(points["compress"]) - len(points["uniform"])]
    for method, own in reversed(points.items()):
        line = own if method == "compress" else [shared[-1], *own]
        style = {"color": "C0", "linewidth": 2} if method == "compress" else {"linestyle": "--"}
        style.setdefault("color", "C1" if method == "uniform" else "C7")
        speedups, accuracies = [p.speedup for p in line], [p.accuracy for p in line]
        axes.plot(speedups, accuracies, marker="o", label=method, **style)
    for point in (shared[0], shared[-1]):
        place = (point.speedup, point.accuracy)
        axes.annotate(point.label, place, (-12, 8), textcoords="offset points", fontsize="small")
    axes.set_xlabel("speed-up over the dense float model in ONNX Runtime")
    axes.set(ylabel="top-1 (%)", title=f"Pretrained {name}, compressed without training")
    axes.margins(y=0.12)
    axes.grid(color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower left", reverse=True)
    picture.savefig(path, dpi=130)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("data", type=Path, metavar="DATA")
    flags.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    flags.add_argument("--speedups", nargs="+", type=float, default=[2, 3, 4])
    flags.add_argument("--cache-dir", type=Path, help="Keeps measurements, recipes and files.")
    flags.add_argument("--plot", type=Path, help="Of the first model's accuracy against speed.")
    args = flags.parse_args()
    print("| What | Result | Target | |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in args.models:
            points = contest(name, args.data, sorted(args.speedups), args.cache_dir or Path(folder))
            if args.plot and name == args.models[0]:
                plot(name.replace("resnet", "ResNet-"), points, args.plot)


if __name__ == "__main__":
    main()
