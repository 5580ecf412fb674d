"""Does distributing the sparsity by sensitivity beat giving every layer the same?

A trained model is pruned by the recipe that `recipemgr init` writes, with the same layers left
dense and the same number of zeros each way. Global magnitude is what it writes when it has
no data. Top-1 is on Fashion-MNIST's 10,000 test images,
straight after pruning and after training by the recipe. It takes about 5 minutes of one core.
"""

from __future__ import annotations

import copy
import dataclasses
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator

import torch

from benchmarks import measure
from recipemgr import ScheduledModifierManager, sparsity_report
from recipemgr.adapters.torchvision import (
    Images,
    Splits,
    evaluate,
    load_classifier,
    load_dataset,
    train,
)
from recipemgr.model.names import Targets
from recipemgr.search.draft import draft
from recipemgr.search.eligibility import sort_layers
from recipemgr.search.gradual import share_out
from recipemgr.search.progress import Progress

# Dense epochs, and sparsities. The recipe takes one more epoch.
SETTINGS = {"lenet_300_100": (4, (0.9, 0.98)), "small_cnn": (3, (0.95,))}
DENSE = """
- !LearningRateFunctionModifier
  {{lr_func: cosine, init_lr: 0.05, final_lr: 0, start_epoch: 0, end_epoch: {}}}
"""


def reduced(data: Splits) -> Splits:
    """A quarter of the training images, and all at half size, so that a CNN is affordable."""

    def halved(images: Images, count: int) -> Images:
        pixels = torch.nn.functional.avg_pool2d(images.pixels[:count].float(), 2)
        return Images(pixels.round().byte(), images.labels[:count])

    return dataclasses.replace(data, train=halved(data.train, 15_000), val=halved(data.val, 10_000))


def trials(arch_key: str, data: Splits, seed: int, device: str) -> Iterator[tuple]:
    dense_epochs, sparsities = SETTINGS[arch_key]
    data = reduced(data) if arch_key == "small_cnn" else data
    flags = {"dataset": data, "batch_size": 128, "seed": seed, "device": device, "quiet": True}
    with tempfile.TemporaryDirectory() as folder:
        run = train(
            recipe=DENSE.format(dense_epochs), arch_key=arch_key, output_dir=folder, **flags
        )
        yield 0.0, "dense", run.top1, run.top1
        dense = load_classifier(run.checkpoint)
        batches = [batch for batch, _ in dense.loader(data, "train", limit=256)]
        targets = Targets(dense.model)
        for sparsity in sparsities:
            layers = sort_layers(targets, sparsity)
            even = sparsity * layers.size(layers.sizes) / layers.size(layers.pruned)
            for method, shares in {
                "uniform": dict.fromkeys(layers.pruned, even),
                "global magnitude": None,
                "sensitivity": share_out(
                    dense.model, layers, sparsity, batches, Progress(quiet=True)
                ),
            }.items():
                recipe = draft(targets, layers, sparsity, 1, trained=True, shares=shares)
                pruned = copy.deepcopy(dense.model)
                ScheduledModifierManager.from_yaml(recipe).apply(pruned)
                assert abs(sparsity_report(pruned).sparsity - sparsity) < 1e-3
                at_once = evaluate(pruned, dense.loader(data, batch_size=250)).top1
                tuned = train(recipe=recipe, checkpoint_path=run.checkpoint, **flags).top1
                yield sparsity, method, at_once, tuned


def main() -> None:
    flags = measure.parser(__doc__)
    flags.add_argument("--seeds", type=int, default=3)
    args = flags.parse_args()
    data = load_dataset("fashion-mnist")
    print("| Model | Sparsity | Share | One-shot top-1 | Trained top-1 |\n|---|---|---|---|---|")
    for arch_key in SETTINGS:
        scores = defaultdict(list)
        for seed in range(1, args.seeds + 1):
            for sparsity, method, *top1 in trials(arch_key, data, seed, str(args.device)):
                scores[sparsity, method].append(top1)
        for (sparsity, method), runs in scores.items():
            cells = (
                f"{statistics.mean(top1):.2f} ({min(top1):.2f} to {max(top1):.2f})"
                for top1 in zip(*runs, strict=True)
            )
            print(f"| {arch_key} | {sparsity:.0%} | {method} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
