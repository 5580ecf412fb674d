"""How much faster than dense INT8 does `compress` get within a point, and what does it lose?

    python -m benchmarks.compress DATA --models flowers sst2 imagenet
    python -m benchmarks.compress DATA --models flowers --minutes 15
    python -m benchmarks.compress DATA --models flowers --without channels zeros

Each result is exported anew, scored in the engine on data that the search never saw, and timed in
turns with ONNX Runtime's and OpenVINO's INT8. `--without` searches once more for each lever that it
names, with that one left out. `--folder` keeps the files, and `--again` only times those.

benchmarks/pretrained.py describes DATA. It also needs photos/unlabelled/, with more photographs,
and flowers/train/ and flowers/val/: TensorFlow's flower_photos (CC BY 2.0), in class folders.
"""

from __future__ import annotations

import argparse
import functools
import json
import random
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import timm
import torch
import transformers
from torch import Tensor, nn
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2

from benchmarks import measure, peers, pretrained
from recipemgr import compress, export_onnx
from recipemgr.adapters.torchvision import load_classifier, train
from recipemgr.compression import api
from recipemgr.compression.levers import LEVERS
from recipemgr.engine import Engine
from recipemgr.model.precision import has_fast_bfloat16
from recipemgr.utils.timing import clock_for, in_turns

MAX_DROP, TOKENS, MOST_SECONDS = 1, 32, 300
# Times as fast as dense INT8, without training and with it.
TARGETS = {"flowers": (3, 4.5), "flowers-train": (3, 4.5), "sst2": (2.5, 3), "imagenet": (1.5, 1.5)}
Batches = list[pretrained.Batch]


class Case(NamedTuple):
    """A model, what it is compressed with, and how its test data is read at a resolution."""

    model: nn.Module
    batches: list[Any]
    example: Any
    test: Callable[[int | None], Batches]
    resolutions: tuple[int, ...] = ()


def batched(files: list[Path], side: int, model: Any) -> list[Tensor]:
    fit = v2.Compose([v2.Resize(side, v2.InterpolationMode.BICUBIC), v2.CenterCrop(side)])
    pixels = torch.stack([fit(decode_image(str(file), "RGB")) for file in files])
    normalize = v2.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    return [normalize(part / 255) for part in pixels.split(16)]


def imagenet(name: str, lower: tuple[int, ...], data: Path, folder: Path) -> Case:
    parts = [sorted((data / "photos" / p).glob("*.jpg")) for p in ("calibration", "unlabelled")]
    files, test = [*parts[0], *parts[1]], sorted((data / "photos/test").glob("*.jpg"))
    model = timm.create_model(name, pretrained=True).eval()

    def tested(resolution: int | None) -> Batches:
        labels = torch.tensor([int(file.stem) for file in test])
        return list(zip(batched(test, resolution or 224, model), labels.split(16), strict=True))

    batches = batched(random.Random(0).sample(files, len(files)), 224, model)
    return Case(model, batches, batches[0][:1], tested, lower)


def flowers(data: Path, folder: Path) -> Case:
    """The model is timm's ResNet-18, fine-tuned for 350 steps at 160 px."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=5)
    seen, test = (ImageFolder(data / "flowers" / part) for part in ("train", "val"))
    files = [Path(file) for file, _ in seen.samples]
    if not (weights := folder / "weights.pt").exists():
        fine_tune(model, torch.cat(batched(files, 160, model)), torch.tensor(seen.targets))
        torch.save(model.state_dict(), weights)
    model.load_state_dict(torch.load(weights))

    def tested(resolution: int | None) -> Batches:
        images = batched([Path(file) for file, _ in test.samples], resolution or 160, model)
        return list(zip(images, torch.tensor(test.targets).split(16), strict=True))

    batches = batched(random.Random(0).sample(files, len(files)), 160, model)
    return Case(model.eval(), batches, batches[0][:1], tested, (144, 128, 112))


def fine_tune(model: Any, images: Tensor, labels: Tensor, steps: int = 350) -> None:
    torch.manual_seed(0)
    model.fc.reset_parameters()
    body = [param for name, param in model.named_parameters() if not name.startswith("fc.")]
    optimizer = torch.optim.AdamW([{"params": body}, {"params": [*model.fc.parameters()]}])
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, [4e-3, 1e-2], steps)
    vary = v2.Compose([v2.RandomResizedCrop(160, (0.3, 1)), v2.RandomHorizontalFlip()])
    model.train().to(memory_format=torch.channels_last)
    for drawn in torch.randint(len(images), (steps, 32)):
        with torch.autocast("cpu", torch.bfloat16, enabled=has_fast_bfloat16(images.device)):
            logits = model(torch.stack([*map(vary, images[drawn])]))
        nn.functional.cross_entropy(logits.float(), labels[drawn]).backward()
        optimizer.step()
        optimizer.zero_grad()
        rates.step()
    model.to(memory_format=torch.contiguous_format)


def flowers_by_train(data: Path, folder: Path) -> Case:
    """The model is what `recipemgr train --pretrained` makes of torchvision's weights."""
    if not (checkpoint := folder / "run/checkpoint.pth").exists():
        model = {"arch_key": "timm/resnet18.tv_in1k", "pretrained": True, "val_crop_size": 160}
        train(dataset_path=data / "flowers", output_dir=checkpoint.parent, amp=True, **model)
    found = load_classifier(checkpoint)

    def tested(resolution: int | None) -> Batches:
        usual, side = found.preprocessing, resolution or 160
        sizes = {
            "val_crop_size": side,
            "val_resize_size": round(usual.val_resize_size * side / 160),
        }
        resized = replace(found, preprocessing=replace(usual, **sizes))
        return list(resized.loader(data / "flowers", "val", 16))

    batches = [images for images, _ in found.loader(data / "flowers", "train", 16)]
    return Case(found.model, batches, batches[0][:1], tested, (144, 128, 112))


def sst2(data: Path, folder: Path) -> Case:
    """The lines are those of ten words or more: the test has sentences, and the rest fragments."""
    task = pretrained.distilbert(data, count=8000, least_words=10)
    batches = [inputs for inputs, _ in task.calibration]
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained.DISTILBERT)
    text = ["a charming and often affecting journey . " * TOKENS]
    example = pretrained.encoded(tokenizer, text, truncation=True, max_length=TOKENS)
    return Case(
        task.model, random.Random(0).sample(batches, len(batches)), example, lambda _: task.test
    )


CASES: dict[str, Callable[[Path, Path], Case]] = {
    "flowers": flowers,
    "flowers-train": flowers_by_train,
    "sst2": sst2,
    "imagenet": functools.partial(imagenet, "resnet18.a1_in1k", (208, 192)),
    "resnet50": functools.partial(imagenet, "resnet50.a1_in1k", (208, 192)),
    "mobilenetv3": functools.partial(imagenet, "mobilenetv3_large_100.ra_in1k", (208, 192)),
    "vit": functools.partial(imagenet, "vit_tiny_patch16_224.augreg_in21k_ft_in1k", ()),
}


def feeds_of(inputs: Any) -> dict[str, Any]:
    named = {"input": inputs} if isinstance(inputs, Tensor) else inputs
    return {name: tensor.numpy() for name, tensor in named.items()}


def accuracy(run: Callable[[Any], Any], batches: Batches) -> float:
    hits = [run(feeds_of(inputs))[0].argmax(1) == labels.numpy() for inputs, labels in batches]
    return 100 * float(np.concatenate(hits).mean())


def searched(case: Case, path: Path, minutes: float | None, without: str | None) -> None:
    """Search, and write the file with what is known of it."""
    levers = [lever for lever in LEVERS if lever.name != without]
    start, cpu = time.monotonic(), time.process_time()
    with mock.patch.object(api, "Profiler", functools.partial(api.Profiler, levers=levers)):
        options = {"minutes": minutes, "resolutions": case.resolutions, "output_kind": "logits"}
        result = compress(case.model, case.batches, case.example, max_drop=MAX_DROP, **options)
    seconds = {"seconds": time.monotonic() - start, "cpu": time.process_time() - cpu}
    print(result, flush=True)
    test = case.test(result.resolution)
    example = test[0][0][:1] if result.resolution else case.example
    export_onnx(result.model, example, path)
    np.savez(path.with_suffix(".npz"), **feeds_of(example))
    path.with_suffix(".yaml").write_text(result.recipe, encoding="utf-8")
    name = next(each.name for each in result.candidates if each.recipe == result.recipe)
    found = {"name": name, "foreseen": result.interval, **seconds}
    found["accuracy"] = accuracy(functools.partial(Engine(path).run, None), test)
    path.with_suffix(".json").write_text(json.dumps(found), encoding="utf-8")


def prepared(case: Case, folder: Path) -> None:
    """Write the float file, each peer's, and the dense model's accuracy."""
    if not (folder / "dense.json").exists():
        dense = export_onnx(case.model, case.example, folder / "float.onnx").path
        peers.quantized_by_peers(dense, [feeds_of(case.example)], folder, only_timed=True)
        np.savez(folder / "float.npz", **feeds_of(case.example))
        score = pretrained.accuracy(case.model, case.test(None))
        (folder / "dense.json").write_text(json.dumps(score), encoding="utf-8")


def report(model: str, folder: Path, path: Path, is_trained: bool) -> None:
    feeds, own = (dict(np.load(file.with_suffix(".npz"))) for file in (folder / "float", path))
    files = peers.quantized_by_peers(folder / "float.onnx", [feeds], folder, only_timed=True)
    runners = peers.open_peers({**files, "float": folder / "float.onnx"}, like=feeds)
    runs = [functools.partial(Engine(path).run, None, own)]
    runs += [functools.partial(runner, feeds) for runner in runners.values()]
    ours, *others = in_turns(runs, 4, clock_for(1))
    speedups = {name: seconds / ours for name, seconds in zip(runners, others, strict=True)}
    found = json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))
    dense = json.loads((folder / "dense.json").read_text(encoding="utf-8"))

    title, over_int8 = f"{model}, {path.stem}", min(speedups[name] for name in files)
    target = TARGETS.get(model, (1, 1))[is_trained]
    each = "; ".join(f"{name} {speedup:.2f}" for name, speedup in speedups.items())
    figure = f"{over_int8:.2f} times dense INT8 ({each}) with {found['name']}"
    measure.report(title, figure, f"{target:g}", over_int8 >= target)
    low, high = found["foreseen"]
    figure = f"{found['accuracy']:.2f} of {dense:.2f}; foreseen drop {low:.2f} to {high:.2f}"
    measure.report(f"{title}, top-1", figure, "within 1", dense - found["accuracy"] <= MAX_DROP)
    figure = f"{found['seconds']:.0f} s, {found['cpu']:.0f} s of CPU"
    is_quick = None if is_trained else min(found["seconds"], found["cpu"]) <= MOST_SECONDS
    measure.report(f"{title}, search", figure, "" if is_trained else "5 minutes", is_quick)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("data", type=Path, metavar="DATA")
    flags.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    flags.add_argument("--minutes", type=float)
    flags.add_argument("--without", nargs="+", choices=[lever.name for lever in LEVERS], default=[])
    flags.add_argument("--device", default="cpu", help="Where the search computes.")
    flags.add_argument("--folder", type=Path)
    flags.add_argument("--again", action="store_true")
    args = flags.parse_args()
    print("| What | Result | Target | |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        for model in args.models:
            (folder := (args.folder or Path(temporary)) / model).mkdir(parents=True, exist_ok=True)
            if not args.again:
                prepared(case := CASES[model](args.data, folder), folder)
                case.model.to(args.device)
            for without in [None, *args.without]:
                name = f"{args.minutes:g} minutes" if args.minutes else "no training"
                path = folder / f"{name}{f', no {without}' if without else ''}.onnx"
                if not args.again:
                    searched(case, path, args.minutes, without)
                report(model, folder, path, bool(args.minutes))


if __name__ == "__main__":
    main()
