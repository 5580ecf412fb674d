"""Fine-tuning on a folder of photographs: its accuracy, the speed of its result, and its own speed.

DATA has train/ and val/, each with a folder for each class. The targets are for TensorFlow's
flower_photos (CC BY 2.0) at 160 px, with 1,836 photographs to train on and 917 to score.
Finished runs are kept in --folder, and are not repeated.
"""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from benchmarks.measure import interleaved, parser, ratio, report
from benchmarks.peers import fastest, open_peers, quantized_by_peers
from benchmarks.workloads import layers_of, managed, pruning
from recipemgr import export_onnx
from recipemgr.adapters.torchvision import (
    Result,
    Splits,
    evaluate,
    load_classifier,
    load_dataset,
    train,
)
from recipemgr.engine import Engine
from recipemgr.model.precision import has_fast_bfloat16
from recipemgr.tasks.images.loading import open_classifier

TIMM, TORCHVISION = "timm/resnet18.a1_in1k", "timm/resnet18.tv_in1k"
SIZE = 160
CPU = torch.device("cpu")


def run(args: argparse.Namespace, name: str, arch_key: str = TIMM, **settings: object) -> Result:
    """Train, or return the run that is there."""
    data = {"dataset_path": args.data, "val_crop_size": SIZE, "device": str(args.device)}
    model = {"arch_key": arch_key, "pretrained": True, "amp": True}
    folder = args.folder / name
    return train(output_dir=folder, resume=True, quiet=True, **data, **model, **settings)


def pretrained(arch_key: str = TIMM):
    return open_classifier(None, arch_key, True, preprocessing={"val_crop_size": SIZE})


@torch.no_grad()
def frozen_features(args: argparse.Namespace, arch_key: str) -> float:
    """Score a logistic regression on what the pretrained model gives its head."""
    classifier, parts = pretrained(arch_key), []
    classifier.model.reset_classifier(len(load_dataset(path=args.data).class_names))
    model = classifier.model.to(args.device)
    for split in ("train", "val"):
        rows = [
            (model.forward_head(model.forward_features(images), pre_logits=True), labels)
            for images, labels in classifier.loader(args.data, split)
        ]
        parts.append([torch.cat(column).cpu() for column in zip(*rows, strict=True)])
    return 100 * LogisticRegression(max_iter=2000).fit(*parts[0]).score(*parts[1])


def dense(args: argparse.Namespace, recipe: str | None = None) -> None:
    for name, arch_key in (("timm", TIMM), ("torchvision", TORCHVISION)):
        frozen = frozen_features(args, arch_key)
        top1 = run(args, f"{name}-{recipe or 'default'}", arch_key, recipe=recipe).top1
        what = f"Top-1 from {name}'s weights, by {recipe or 'default'}"
        report(what, f"{top1:.2f}", f"91, and above frozen: {frozen:.2f}", top1 >= max(91, frozen))


def transfer(args: argparse.Namespace) -> None:
    dense(args, "transfer")


def sparse(args: argparse.Namespace) -> None:
    least = max(90, run(args, "timm-default").top1 - 1)
    result = run(args, "sparse", recipe="fine-tune-sparse")
    found = load_classifier(result.checkpoint)
    file = export_onnx(found.model, found.example_input, args.folder / "sparse.onnx").path
    top1 = evaluate(Engine(file), found.loader(batch_size=8)).top1
    report("Top-1 of fine-tune-sparse, in the engine", f"{top1:.2f}", f"{least:.2f}", top1 >= least)
    minutes = sum(row["seconds"] for row in result.history) / 60
    met = minutes <= 30 if args.device == CPU else None
    report("Minutes of its epochs", f"{minutes:.1f}", "30 on 2 cores", met)


def speed(args: argparse.Namespace) -> None:
    """Time the file that ``sparse`` has left. The weights do not change a dense model's speed."""
    classifier, data = pretrained(), load_dataset(path=args.data)
    classifier.model.reset_classifier(len(data.class_names))
    feeds = [{"input": x.numpy()} for x, _ in classifier.loader(args.data, "train", 1, limit=8)]
    if not (dense_file := args.folder / "dense.onnx").exists():
        export_onnx(classifier.model.eval(), classifier.example_input, dense_file)
    files = quantized_by_peers(dense_file, feeds, args.folder / "peers", only_timed=True)
    peers = open_peers(files, threads=1, like=feeds[0])
    peer, engine = fastest(peers, feeds), Engine(args.folder / "sparse.onnx", threads=1)
    runners = {"peer": peers[peer], "engine": partial(engine.run, None)}
    calls = {name: lambda each=each: [*map(each, feeds)] for name, each in runners.items()}
    seconds = interleaved(calls, 41, CPU)
    found = ratio(seconds["peer"], seconds["engine"])
    report(f"Speed of fine-tune-sparse over dense INT8 ({peer})", found, "3.5", found.median >= 3.5)


def epoch(args: argparse.Namespace) -> None:
    """Time epochs on a 14th of the JPEG files, with their decoding and validation."""
    data = load_dataset(path=args.data)
    parts = (part.subset(torch.arange(0, len(part), 14)[:128]) for part in (data.train, data.val))
    settings = {"arch_key": TIMM, "pretrained": True, "val_crop_size": SIZE, "lr": 0.01}
    settings |= {"dataset": Splits(*parts, data.class_names), "device": str(args.device)}
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for amp in (False, True, True, False):
        # Starting workers would weigh too much in so short an epoch.
        history = train(amp=amp, epochs=2, workers=0, quiet=True, **settings).history
        seconds[amp].append(sum(row["seconds"] for row in history))
    found = ratio(seconds[False], seconds[True])
    is_judged = args.device == CPU and has_fast_bfloat16(CPU)
    report("Speed of an epoch with --amp", found, "2", found.median >= 2 if is_judged else None)


def masks(args: argparse.Namespace) -> None:
    """Time what masks add to a step, with an optimizer that is known to keep zeros and without."""

    class Unknown(torch.optim.SGD):
        """Might move a zero, for all that the masks know, so they take a second pass."""

    def stepper(kind: type[torch.optim.SGD], is_masked: bool):
        model = pretrained().model.to(args.device)
        optimizer = kind(model.parameters(), lr=1e-6)
        if is_masked:
            managed(model, pruning(0.9, params=[], end_epoch=0), optimizer)
        weights = [layer.weight for layer in layers_of(model)]
        gradients = [torch.randn_like(weight) for weight in weights]

        def step() -> None:
            optimizer.zero_grad()
            torch.autograd.backward(weights, gradients)
            optimizer.step()

        return step

    kinds = {"plain": (Unknown, False), "one": (torch.optim.SGD, True), "two": (Unknown, True)}
    seconds = interleaved({name: stepper(*kind) for name, kind in kinds.items()}, 41, args.device)
    one, two = (np.subtract(seconds[name], seconds["plain"]).tolist() for name in ("one", "two"))
    found = ratio(one, two)
    met = found.median < 1 if args.device == CPU else None
    report("Time of the masks in one pass, over two", found, "below 1, aiming for 0.5", met)


def main() -> None:
    parts = {part.__name__: part for part in (dense, transfer, sparse, speed, epoch, masks)}
    flags = parser(__doc__)
    flags.add_argument("data", type=Path, metavar="DATA")
    flags.add_argument("--folder", type=Path, default=Path("runs/fine-tuning"))
    flags.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = flags.parse_args()
    for name in args.only:
        parts[name](args)


if __name__ == "__main__":
    main()
